# The settings of Google's published MaxText job. Compiled for this hardware, not timed on it.
model_name: mixtral-8x7b
compile_topology: v6e-256
per_device_batch_size: 12
max_target_length: 4096
remat_policy: custom
decoder_layer_input: offload
out_proj: offload
query_proj: offload
key_proj: offload
value_proj: offload
use_iota_embed: true
sparse_matmul: false
capacity_factor: 1.25
attention: flash
sa_block_q: 2048
sa_block_q_dkv: 2048
sa_block_q_dq: 2048
compiler_flags:
  - --xla_tpu_scoped_vmem_limit_kib=81920
  - --xla_tpu_overlap_compute_collective_tc=true
  - --xla_tpu_enable_data_parallel_all_reduce_opt=true
  - --xla_tpu_data_parallel_opt_different_sized_ops=true
checkpoint_period_seconds: 1800
max_rollbacks: 5
