# The corpus and the small model of docs/tutorials/decide.md. A run takes seconds on a CPU.
base_config: ../efficient.yml
grain_train_files: "{stdlib}/*.py,{stdlib}/[a-d]*/*.py,{stdlib}/email/*.py,{stdlib}/[h-m]*/*.py,{stdlib}/tk*/*.py,{stdlib}/[u-x]*/*.py"
vocab_size: 512
eval_holdout_fraction: 0.05
eval_interval: 1_000_000  # The last step is always evaluated.
max_eval_tokens: 65_536
eval_per_device_batch_size: 64
base_emb_dim: 32
base_num_decoder_layers: 2
base_num_query_heads: 2
base_num_kv_heads: 2
head_dim: 16
base_mlp_dim: 96
dtype: float32
attention: dot_product
max_target_length: 64
per_device_batch_size: 16
steps: 200
