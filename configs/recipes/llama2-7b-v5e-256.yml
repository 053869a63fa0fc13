# The settings of Google's published MaxText job. Compiled for this hardware, not timed on it.
model_name: llama2-7b
compile_topology: v5e-256
per_device_batch_size: 4
max_target_length: 2048
remat_policy: save_qkv_proj
use_iota_embed: true
compiler_flags:
  - --xla_tpu_enable_data_parallel_all_reduce_opt=true
  - --xla_tpu_data_parallel_opt_different_sized_ops=true
  - --xla_tpu_enable_async_collective_fusion=true
  - --xla_tpu_enable_async_collective_fusion_fuse_all_gather=true
  - --xla_tpu_enable_async_collective_fusion_multiple_steps=true
  - --xla_tpu_overlap_compute_collective_tc=true
  - --xla_enable_async_all_gather=true
checkpoint_period_seconds: 1800
max_rollbacks: 5
