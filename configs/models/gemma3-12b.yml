base_config: gemma3-4b.yml
base_num_decoder_layers: 48
base_emb_dim: 3840
base_num_query_heads: 16
base_num_kv_heads: 8
base_mlp_dim: 15360
