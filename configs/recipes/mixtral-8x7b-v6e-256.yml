# Compiled for this hardware, not timed on it.
model_name: mixtral-8x7b
compile_topology: v6e-256
ici_expert_parallelism: 4
allow_split_physical_axes: true
per_device_batch_size: 2
max_target_length: 4096
remat_policy: full
compiler_flags:  # More fast memory for the grouped matmuls, and gathers that overlap with compute.
  - --xla_tpu_scoped_vmem_limit_kib=81920
  - --xla_tpu_overlap_compute_collective_tc=true
checkpoint_period_seconds: 1800
max_rollbacks: 5
