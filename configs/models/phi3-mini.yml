# The model with a context of 4,096 tokens.
decoder_block: phi3
base_num_decoder_layers: 32
base_emb_dim: 3072
base_num_query_heads: 32
base_num_kv_heads: 32
base_mlp_dim: 8192
head_dim: 96
vocab_size: 32064
attention_type: local_sliding
sliding_window_size: 2047
