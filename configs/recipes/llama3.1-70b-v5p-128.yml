# Compiled for this hardware, not timed on it.
model_name: llama3.1-70b
compile_topology: v5p-128
per_device_batch_size: 2
max_target_length: 8192
remat_policy: full
sa_block_q: 1024
sa_block_kv: 1024
sa_block_kv_compute: 1024
compiler_flags:  # More fast memory for the larger attention blocks, and gathers that overlap with compute.
  - --xla_tpu_scoped_vmem_limit_kib=49152
  - --xla_tpu_overlap_compute_collective_tc=true
checkpoint_period_seconds: 1800
max_rollbacks: 5
