base_config: gpt3-6b.yml
base_num_decoder_layers: 48
base_emb_dim: 6144
base_num_query_heads: 24
base_num_kv_heads: 24
head_dim: 256
base_mlp_dim: 24576
