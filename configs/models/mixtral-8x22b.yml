base_config: mixtral-8x7b.yml
base_num_decoder_layers: 56
base_emb_dim: 6144
base_num_query_heads: 48
base_num_kv_heads: 8
head_dim: 128
base_mlp_dim: 16384
vocab_size: 32768
