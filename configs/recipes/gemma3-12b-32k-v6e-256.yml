# The settings of Google's published MaxText job. It has not been compiled for this hardware: run train_compile first.
model_name: gemma3-12b
compile_topology: v6e-256
per_device_batch_size: 1
remat_policy: custom
max_target_length: 32768
attention: flash
use_iota_embed: true
sa_block_q: 1024
sa_block_kv: 1024
sa_block_kv_compute: 1024
sa_block_kv_dkv: 2048
sa_block_q_dq: 1024
sa_block_kv_dq: 1024
compiler_flags:
  - --xla_tpu_scoped_vmem_limit_kib=122880
checkpoint_period_seconds: 1800
max_rollbacks: 5
