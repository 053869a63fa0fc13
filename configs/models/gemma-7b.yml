base_config: gemma-2b.yml
base_num_decoder_layers: 28
base_emb_dim: 3072
base_num_query_heads: 16
base_num_kv_heads: 16
head_dim: 256
base_mlp_dim: 24576
