# The text model of 26B-A4B.
decoder_block: gemma4
head_dim: 256
global_head_dim: 512
vocab_size: 262_144
mlp_activations: [gelu, linear]
normalization_layer_epsilon: 1.0e-6
logits_via_embedding: true
normalize_embedding_logits: false
final_logits_soft_cap: 30.0
use_post_attn_norm: true
use_post_ffw_norm: true
query_pre_attn_scalar: 1
rope_max_timescale: 1_000_000
local_rope_max_timescale: 10_000
base_num_decoder_layers: 30
base_emb_dim: 2816
base_num_query_heads: 16
base_num_kv_heads: 8
global_num_kv_heads: 2
share_kv_projections: true
sliding_window_size: 1024
num_experts: 128
num_experts_per_tok: 8
base_moe_mlp_dim: 704
base_shared_mlp_dim: 2112
