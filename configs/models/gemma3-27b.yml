base_config: gemma3-4b.yml
base_num_decoder_layers: 62
base_emb_dim: 5376
base_num_query_heads: 32
base_num_kv_heads: 16
base_mlp_dim: 21504
head_dim: 128
query_pre_attn_scalar: 168
