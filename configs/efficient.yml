# Pretrains from scratch to a given loss in fewer steps than AdamW. Add run_name, a shape, data and steps.
# docs/reference/performance.md says what each part gains.
opt_type: muon
adam_b1: 0.8
adam_b2: 0.99
param_groups:
  - {match: embedding, learning_rate_scale: 25, weight_decay: 0}
  - {match: vector, weight_decay: 0}

# The rate holds at the reference size, and is carried from there to the run's.
learning_rate: 2.0e-2
lr_reference_width: 64
lr_reference_layers: 4
lr_reference_batch_tokens: 2048
lr_reference_steps: 400
lr_schedule_type: wsd
warmup_steps_fraction: 0.02
wsd_decay_steps_fraction: 0.5
learning_rate_final_fraction: 0.0

# With these, the model exports as Qwen3; with use_qk_norm=false, as Llama.
use_qk_norm: true
fold_query_scale: false
zero_init_output_projections: true
