base_config: nemo-gpt-126m.yml
base_num_decoder_layers: 44
base_emb_dim: 6144
base_num_query_heads: 48
base_num_kv_heads: 48
head_dim: 128
base_mlp_dim: 24576
