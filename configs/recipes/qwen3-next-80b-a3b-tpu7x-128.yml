# A starting point. It has not been compiled for this hardware: run train_compile first.
model_name: qwen3-next-80b-a3b
compile_topology: tpu7x-128
per_device_batch_size: 4
max_target_length: 8192
remat_policy: full
shard_exp_on_fsdp: true
checkpoint_period_seconds: 1800
max_rollbacks: 5
