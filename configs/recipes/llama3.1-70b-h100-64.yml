# Eight hosts. Neither compiled nor timed at this size; check the fit with train_compile.
model_name: llama3.1-70b
hardware: gpu
compile_topology: h100-64
dcn_data_parallelism: 1
dcn_fsdp_parallelism: -1  # The state is too large for one host, so it is sharded across them.
per_device_batch_size: 1
max_target_length: 8192
compiler_flags:  # One collective for about each layer's weights.
  - --xla_gpu_all_gather_combine_threshold_bytes=2147483648
  - --xla_gpu_reduce_scatter_combine_threshold_bytes=67108864
checkpoint_period_seconds: 1800
max_rollbacks: 5
