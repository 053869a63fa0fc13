run_name: run
base_output_directory: .
model_name: default
steps: 8
max_train_tokens: 0
init_weights_seed: 0
enable_dropout: true
eval_interval: -1
eval_steps: -1
target_eval_loss: 0.0
reuse_example_batch: false
log_config: true
per_device_batch_size: 2.0
eval_per_device_batch_size: 0.0
gradient_accumulation_steps: 1
global_batch_size: 0
max_target_length: 16
decoder_block: llama2
global_parameter_scale: 1
base_emb_dim: 8
base_num_query_heads: 1
base_num_kv_heads: 1
base_mlp_dim: 8
base_num_decoder_layers: 1
head_dim: 4
vocab_size: 258
make_vocab_size_divisible_by: 1
mlp_activations: [silu, linear]
normalization_layer_epsilon: 1.0e-05
norm_type: auto
zero_centered_gamma: auto
parallel_residual: auto
fold_query_scale: auto
init_method_std: 0.0
dropout_rate: 0.0
attention_dropout_rate: 0.0
logits_via_embedding: true
normalize_embedding_logits: true
fused_qkv: false
fused_mlp: false
param_scan_axis: 1
use_iota_embed: false
attention_type: global
sliding_window_size: 0
attn_logits_soft_cap: 0.0
final_logits_soft_cap: 0.0
use_post_attn_norm: false
use_post_ffw_norm: false
use_qk_norm: auto
attention_bias: auto
mlp_bias: auto
q_lora_rank: 0
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
mtp_num_layers: 0
mtp_loss_scaling_factor: 0.1
use_untrainable_positional_embedding: false
trainable_position_size: -1
use_rope: auto
rope_type: default
rope_min_timescale: 1.0
rope_max_timescale: 10000.0
partial_rotary_factor: 1.0
rope_linear_scaling_factor: 1.0
llama3_rope_factor: 8.0
llama3_rope_low_freq_factor: 1.0
llama3_rope_high_freq_factor: 4.0
llama3_rope_original_seq_len: 8192
original_seq_len: 4096
rope_theta: 10000.0
rope_factor: 40.0
beta_fast: 32.0
beta_slow: 1.0
mscale: 1.0
num_experts: 1
num_experts_per_tok: 1
megablox: true
sparse_matmul: true
capacity_factor: -1.0
load_balance_loss_weight: 0.01
base_moe_mlp_dim: 7168
first_num_dense_layers: 0
shared_experts: 1
routed_scaling_factor: 1.0
routed_score_func: ''
routed_bias: false
routed_bias_update_rate: 0.001
norm_topk_prob: auto
n_routing_groups: -1
topk_routing_group: -1
dtype: float32
weight_dtype: float32
matmul_precision: default
activations_in_float32: false
logits_dot_in_fp32: false
cast_logits_to_fp32: true
float32_qk_product: false
float32_logits: false
quantization: ''
quantization_local_shard_count: -1
replicate_quant_scale: false
quant_cfg_path: ''
checkpoint_is_quantized: false
save_quantized_params_path: ''
model_call_mode: ''
attention: autoselected
sa_block_q: 512
sa_block_kv: 512
sa_block_kv_compute: 512
sa_block_q_dkv: 512
sa_block_kv_dkv: 512
sa_block_kv_dkv_compute: 512
sa_block_q_dq: 512
sa_block_kv_dq: 512
sa_use_fused_bwd_kernel: false
sa_q_layout: HEAD_DIM_MINOR
sa_k_layout: HEAD_DIM_MINOR
sa_v_layout: HEAD_DIM_MINOR
scan_layers: auto
remat_policy: auto
decoder_layer_input: device
context: remat
mlpwi: remat
mlpwi_0: remat
mlpwi_1: remat
mlpwo: remat
query_proj: remat
key_proj: remat
value_proj: remat
qkv_proj: remat
out_proj: remat
optimizer_memory_host_offload: false
opt_type: adamw
learning_rate: 0.03
lr_schedule_type: cosine
cosine_learning_rate_final_fraction: 0.1
warmup_steps_fraction: 0.1
warmup_steps: -1
learning_rate_schedule_steps: -1
gradient_clipping_threshold: 1.0
adam_b1: 0.9
adam_b2: 0.95
adam_eps: 1.0e-08
adam_eps_root: 0.0
adam_weight_decay: 0.1
adamw_mask: []
mu_dtype: ''
z_loss_multiplier: 0.0
use_dpo: false
dpo_beta: 0.1
dpo_label_smoothing: 0.0
tokenizer_path: ''
tokenizer_type: bytes
add_bos: true
add_eos: true
lowercase: false
special_markers: []
tokenizer_dropout: 0.0
superset_tokenizers: []
suitable_tokenizer_probability: 1.0
max_corpus_chars: 10000000
dataset_type: auto
grain_train_files: corpus.txt
grain_eval_files: ''
grain_file_type: auto
grain_worker_count: 1
train_data_columns: [text]
eval_data_columns: [text]
tokenize_train_data: true
tokenize_eval_data: true
dataset_path: ''
dataset_name: c4/en:3.0.1
eval_dataset_name: c4/en:3.0.1
eval_split: validation
hf_path: ''
hf_data_dir: ''
hf_train_files: ''
hf_eval_split: ''
hf_eval_files: ''
enable_data_shuffling: true
data_shuffle_seed: 0
shuffle_buffer_size: 1024
packing: true
mask_across_documents: true
use_truncation: false
num_epoch: 0
max_eval_tokens: 0
eval_holdout_fraction: 0.0
token_cache: auto
token_cache_dir: ''
rebuild_token_cache: false
data_mixture: []
data_mixture_unit: document
data_streams: 0
expansion_factor_real_data: -1
load_lingua_state_path: ''
lingua_data_root: ''
enable_checkpointing: true
async_checkpointing: true
checkpoint_period: 3
max_num_checkpoints_to_keep: 0
load_parameters_path: ''
load_full_state_path: ''
allow_resume_changes: []
checkpoint_storage_target_data_file_size_bytes: 2147483648
checkpoint_storage_use_ocdbt: true
checkpoint_storage_use_zarr3: true
enable_single_replica_ckpt_restoring: false
enable_emergency_checkpoint: false
local_checkpoint_directory: ''
local_checkpoint_period: 0
use_replicator_service: false
replicator_backup_interval_minutes: 0
force_unroll: false
export_path: ''
skip_step_on_spikes: true
max_checkify: false
log_period: 100
metrics_file: ''
enable_tensorboard: false
gcs_metrics: false
save_config_to_gcs: false
record_internal_nn_metrics: false
wandb_project: ''
report_path: ''
report_runs: []
profiler: ''
skip_first_n_steps_for_profiler: 1
profiler_steps: 5
profile_cleanly: true
profile_periodically_period: -1
upload_all_profiler_results: false
collect_stack_trace: false
stack_trace_to_cloud: false
stack_trace_interval_seconds: 600
enable_goodput_recording: true
monitor_goodput: true
goodput_upload_interval_seconds: 30
monitor_step_time_deviation: true
step_deviation_interval_seconds: 30
prometheus_port: 0
report_heartbeat_metric_for_gcp_monitoring: false
heartbeat_reporting_interval_in_seconds: 5
report_performance_metric_for_gcp_monitoring: false
enable_checkpoint_cloud_logger: false
enable_pathways_goodput: false
use_vertex_tensorboard: false
vertex_tensorboard_project: ''
vertex_tensorboard_region: ''
hardware: auto
jax_cache_dir: ''
jax_debug_log_modules: ''
skip_jax_distributed_system: false
jax_distributed_initialization_timeout: 300
enable_single_controller: false
compiler_flags: []
dump_hlo: false
dump_hlo_local_dir: /tmp/xla_dump/
dump_hlo_delete_local_after: true
dump_hlo_gcs_dir: ''
dump_hlo_module_name: jit_train_step
dump_hlo_xla_flags: ''
dump_hlo_upload_all: false
mesh_axes: [data, stage, fsdp, fsdp_transpose, sequence, tensor, tensor_transpose,
  tensor_sequence, expert, autoregressive]
ici_data_parallelism: 1
ici_fsdp_parallelism: -1
ici_fsdp_transpose_parallelism: 1
ici_sequence_parallelism: 1
ici_tensor_parallelism: 1
ici_tensor_transpose_parallelism: 1
ici_tensor_sequence_parallelism: 1
ici_expert_parallelism: 1
ici_pipeline_parallelism: 1
ici_autoregressive_parallelism: 1
dcn_data_parallelism: -1
dcn_fsdp_parallelism: 1
dcn_fsdp_transpose_parallelism: 1
dcn_sequence_parallelism: 1
dcn_tensor_parallelism: 1
dcn_tensor_transpose_parallelism: 1
dcn_tensor_sequence_parallelism: 1
dcn_expert_parallelism: 1
dcn_pipeline_parallelism: 1
dcn_autoregressive_parallelism: 1
num_slices: -1
sharding_tolerance: 0.02
allow_split_physical_axes: false
custom_mesh: ''
optimize_mesh_for_tpu_v6e: false
data_sharding:
- [data, stage, fsdp, fsdp_transpose, sequence, tensor, tensor_transpose, tensor_sequence,
  expert, autoregressive]
logical_axis_rules:
- - activation_batch
  - [data, fsdp, fsdp_transpose, expert]
- - activation_batch_no_exp
  - [data, fsdp, fsdp_transpose]
- - activation_embed_and_logits_batch
  - [data, stage, fsdp, fsdp_transpose, expert]
- - activation_heads
  - [tensor, tensor_transpose, sequence, tensor_sequence]
- - activation_kv_heads
  - [tensor, tensor_transpose, sequence, tensor_sequence]
- - activation_length
  - [sequence]
- - activation_norm_length
  - [tensor_sequence, sequence]
- - activation_embed
  - [tensor, tensor_transpose]
- - activation_mlp
  - [tensor, tensor_transpose, tensor_sequence]
- - activation_kv
  - [tensor, tensor_transpose, tensor_sequence]
- - activation_prefill_kv_batch
  - [data, fsdp, fsdp_transpose, expert]
- - activation_kv_batch
  - [data, fsdp, fsdp_transpose, expert]
- - activation_kv_head_dim
  - [tensor, tensor_transpose, tensor_sequence]
- - activation_vocab
  - [tensor, tensor_transpose, sequence, tensor_sequence]
- - activation_vocab
  - [tensor, tensor_transpose]
- - activation_vocab
  - [tensor_sequence]
- - activation_vocab
  - [sequence]
- - activation_stage
  - [stage]
- - activation_exp
  - [expert]
- - mlp
  - [fsdp_transpose, tensor, tensor_sequence, autoregressive]
- - vocab
  - [tensor, tensor_transpose, tensor_sequence, autoregressive]
- - heads
  - [tensor, tensor_transpose, tensor_sequence, autoregressive]
- - q_heads
  - [tensor, tensor_transpose, tensor_sequence, autoregressive]
- - kv_heads
  - [tensor, tensor_transpose, tensor_sequence, autoregressive]
- - embed
  - [fsdp, fsdp_transpose, sequence, tensor_transpose, expert]
- - embed
  - [fsdp, sequence, tensor_transpose, expert]
- - embed
  - [fsdp, fsdp_transpose, sequence, expert]
- - embed
  - [fsdp, sequence, expert]
- - embed_no_exp
  - [fsdp, fsdp_transpose, sequence, tensor_transpose]
- - embed_no_exp
  - [fsdp, sequence, tensor_transpose]
- - embed_no_exp
  - [fsdp, fsdp_transpose, sequence]
- - embed_no_exp
  - [fsdp, sequence]
- - norm
  - [tensor, tensor_transpose, tensor_sequence]
- - layers
  - [stage]
- - kv
  - []
- - kv_head_dim
  - []
- - cache_batch_prefill
  - []
- - cache_batch
  - []
- - cache_heads
  - [autoregressive, tensor, tensor_transpose, tensor_sequence]
- - cache_heads
  - [autoregressive, tensor, tensor_sequence]
- - cache_kv
  - []
- - cache_sequence
  - []
- - exp
  - [expert]
num_layers_per_pipeline_stage: 1
num_pipeline_repeats: -1
num_pipeline_microbatches: -1
num_layers_in_first_pipeline_stage: -1
num_layers_in_last_pipeline_stage: -1
pipeline_delay_activation_forwarding: false
pipeline_fsdp_ag_once: false
scan_pipeline_iterations: true
set_remat_policy_on_pipeline_iterations: true
set_remat_policy_on_layers_per_stage: false
compile_topology: ''
compile_topology_num_slices: -1
compiled_trainstep_file: ''
auto_config: false
auto_config_memory_fraction: 0.82
auto_config_reference_batch: 0
launch_cluster: ''
launch_image: ''
launch_project: ''
launch_zone: ''
launch_max_restarts: 50
launch_dry_run: false
prompt: I love to
prompts_file: ''
max_prefill_predict_length: 64
decode_sampling_strategy: greedy
decode_sampling_nucleus_p: -1.0
decode_sampling_top_k: 0
decode_sampling_temperature: 1.0
decode_seed: 0
decode_stop_strings: []
decode_stream: false
autoregressive_decode_assert: ''
load_from_prefill_dir: false
prefill_cache_dir: ''
hf_model_path: ''
quantize_kvcache: false
kv_quant_axis: heads_and_dkv
kv_quant_dtype: int8
stack_prefill_result_cache: false
prefill_cache_axis_order: 1,2,0,3
ar_cache_axis_order: 1,2,0,3
compute_axis_order: 0,1,2,3
reshape_q: false
use_ragged_attention: false
ragged_block_size: 256
serve_host: 127.0.0.1
serve_port: 8000
serve_slots: 8
serve_max_queue: 256
serve_max_body_bytes: 1048576
inference_server: MaxtextInterleavedServer
enable_model_warmup: false
enable_jax_profiler: false
jax_profiler_port: 9999
inference_benchmark_test: false
inference_microbenchmark_prefill_lengths: 64,128,256,512,1024
inference_microbenchmark_stages: prefill,generate
inference_microbenchmark_loop_iters: 10
inference_microbenchmark_log_file_path: ''
inference_metadata_file: ''
batches_file: ''
