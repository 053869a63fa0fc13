base_config: qwen3-0.6b.yml
base_num_decoder_layers: 36
base_emb_dim: 2560
base_num_query_heads: 32
base_num_kv_heads: 8
base_mlp_dim: 9728
