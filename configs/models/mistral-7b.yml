# Version 0.2, which has no sliding window.
decoder_block: mistral
base_num_decoder_layers: 32
base_emb_dim: 4096
base_num_query_heads: 32
base_num_kv_heads: 8
head_dim: 128
base_mlp_dim: 14336
vocab_size: 32000
rope_max_timescale: 1_000_000
