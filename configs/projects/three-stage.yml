# A pretraining project in small: a stable phase, an anneal on a new mixture, and a longer context.
# docs/tutorials/project.md follows it. It trains on Python's own library, in a few minutes on a CPU.
run_name: project
tokenizer_path: assets/tokenizer.demo
vocab_size: 4096
base_emb_dim: 128
base_num_query_heads: 4
base_num_kv_heads: 4
head_dim: 32
base_mlp_dim: 384
base_num_decoder_layers: 4

# The stable phase.
data_mixture:
  - {name: general, files: "{stdlib}/*.py", weight: 0.9}
  - {name: network, files: "{stdlib}/asyncio/*.py", weight: 0.1}
max_target_length: 128
per_device_batch_size: 16

phases:
  # The anneal. Both sources go on from their places, and a third joins them.
  - start_step: 300
    data_mixture:
      - {name: general, weight: 0.4}
      - {name: network, weight: 0.3}
      - {name: mail, files: "{stdlib}/email/*.py", weight: 0.3}
  # The longer context, with as many tokens in a step as before.
  - start_step: 400
    max_target_length: 256
    per_device_batch_size: 8
    rope_max_timescale: 40_000

steps: 500
learning_rate: 3.0e-3
lr_schedule_type: wsd
warmup_steps: 30
wsd_decay_steps: 200
wsd_decay_style: sqrt
ema_decay: 0.95
checkpoint_period: 50

eval_interval: 100
max_eval_tokens: 16_384
eval_sets:
  - {name: json, files: "{stdlib}/json/*.py"}
  - {name: http, files: "{stdlib}/http/*.py"}
eval_prompts: ["class Reader:"]
