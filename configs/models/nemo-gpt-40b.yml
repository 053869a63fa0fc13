base_config: nemo-gpt-126m.yml
base_num_decoder_layers: 48
base_emb_dim: 8192
base_num_query_heads: 64
base_num_kv_heads: 64
head_dim: 128
base_mlp_dim: 32768
