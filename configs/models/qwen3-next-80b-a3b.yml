# Without the multi-token prediction module. The gdn_* keys' defaults are this model's.
decoder_block: qwen3_next
base_num_decoder_layers: 48
base_emb_dim: 2048
base_num_query_heads: 16
base_num_kv_heads: 2
head_dim: 256
vocab_size: 151_936
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 10_000_000
partial_rotary_factor: 0.25
num_experts: 512
num_experts_per_tok: 10
base_moe_mlp_dim: 512
