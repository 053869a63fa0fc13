# The rotary base is that of Qwen3-30B-A3B and Qwen3-235B-A22B. Their later -2507 versions have other bases.
decoder_block: qwen3_moe
base_num_decoder_layers: 48
base_emb_dim: 2048
base_num_query_heads: 32
base_num_kv_heads: 4
head_dim: 128
vocab_size: 151_936
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 1_000_000
num_experts: 128
num_experts_per_tok: 8
base_moe_mlp_dim: 768
