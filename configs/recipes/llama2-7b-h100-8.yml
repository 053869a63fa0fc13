# Not timed on this hardware; check the fit with train_compile. compile_topology_num_slices counts the hosts.
model_name: llama2-7b
hardware: gpu
compile_topology: h100-8
per_device_batch_size: 2
max_target_length: 4096
scan_layers: false
remat_policy: minimal
compiler_flags:  # One collective for about each layer's weights.
  - --xla_gpu_all_gather_combine_threshold_bytes=536870912
  - --xla_gpu_reduce_scatter_combine_threshold_bytes=67108864
  - --xla_gpu_all_reduce_combine_threshold_bytes=536870912
checkpoint_period_seconds: 1800
max_rollbacks: 5
