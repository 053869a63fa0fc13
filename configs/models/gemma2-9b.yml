# The depth counts pairs of a local and a global layer.
base_config: gemma2-2b.yml
base_num_decoder_layers: 21
base_emb_dim: 3584
base_num_query_heads: 16
base_num_kv_heads: 8
head_dim: 256
base_mlp_dim: 14336
