base_config: qwen3-30b-a3b.yml
base_num_decoder_layers: 94
base_emb_dim: 4096
base_num_query_heads: 64
base_num_kv_heads: 4
base_moe_mlp_dim: 1536
