# The base model of docs/tutorials/text-to-chat.md: small enough to train in a minute on a CPU.
grain_train_files: "{stdlib}/[a-d]*.py"
grain_eval_files: "{stdlib}/json/*.py"
vocab_size: 1024
base_emb_dim: 64
base_num_query_heads: 2
base_num_kv_heads: 2
head_dim: 32
base_mlp_dim: 192
base_num_decoder_layers: 2
decoder_block: llama2
dtype: float32
max_target_length: 128
per_device_batch_size: 4
steps: 100
learning_rate: 5.0e-3
eval_interval: 100
eval_steps: 8
