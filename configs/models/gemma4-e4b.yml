# The text model.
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
base_num_decoder_layers: 42
base_emb_dim: 2560
base_num_query_heads: 8
base_num_kv_heads: 2
base_mlp_dim: 10240
sliding_window_size: 512
hidden_size_per_layer_input: 256
num_kv_shared_layers: 18
