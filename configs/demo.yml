# Laid over base.yml when no data, preset or weights are named: a small model on text that every machine has.
# The tokenizer: maxloom train_tokenizer grain_train_files='{stdlib}/*.py' vocab_size=4096 tokenizer_path=...
grain_train_files: "{stdlib}/*.py"
grain_eval_files: "{stdlib}/json/*.py"
tokenizer_path: assets/tokenizer.demo
vocab_size: 4096
base_emb_dim: 128
base_num_query_heads: 4
base_num_kv_heads: 4
head_dim: 32
base_mlp_dim: 384
base_num_decoder_layers: 4
max_target_length: 256
per_device_batch_size: 8
steps: 300
learning_rate: 3.0e-3
eval_interval: 100
checkpoint_period: 100
prompt: "class Reader:"
