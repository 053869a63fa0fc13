base_config: qwen3-8b.yml
base_num_decoder_layers: 40
base_emb_dim: 5120
base_num_query_heads: 40
base_num_kv_heads: 8
base_mlp_dim: 17408
