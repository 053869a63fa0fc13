decoder_block: gemma3
base_num_decoder_layers: 26
base_emb_dim: 1152
base_num_query_heads: 4
base_num_kv_heads: 1
base_mlp_dim: 6912
head_dim: 256
vocab_size: 262_144
mlp_activations: [gelu, linear]
normalization_layer_epsilon: 1.0e-6
use_post_attn_norm: true
use_post_ffw_norm: true
sliding_window_size: 512
rope_max_timescale: 1_000_000
local_rope_max_timescale: 10000
logits_via_embedding: true
normalize_embedding_logits: false
