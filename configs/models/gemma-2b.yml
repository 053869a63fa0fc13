# The published vocabulary. A checkpoint converted for MaxText has vocab_size=256128.
decoder_block: gemma
base_num_decoder_layers: 18
base_emb_dim: 2048
base_num_query_heads: 8
base_num_kv_heads: 1
head_dim: 256
base_mlp_dim: 16384
vocab_size: 256_000
mlp_activations: [gelu, linear]
normalization_layer_epsilon: 1.0e-6
logits_via_embedding: true
