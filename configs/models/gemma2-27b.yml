# The depth counts pairs of a local and a global layer.
base_config: gemma2-2b.yml
base_num_decoder_layers: 23
base_emb_dim: 4608
base_num_query_heads: 32
base_num_kv_heads: 16
head_dim: 128
base_mlp_dim: 36864
