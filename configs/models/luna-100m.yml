# LUNA's config gives only the sizes. The block is assumed to be Pythia's, with a tied head (which makes it
# 110 million parameters, not 148) and sequential residuals; parallel_residual=true gives Pythia's own.
decoder_block: gpt_neox
base_num_decoder_layers: 10
base_emb_dim: 768
base_num_query_heads: 12
base_num_kv_heads: 12
head_dim: 64
base_mlp_dim: 3072
vocab_size: 50304
max_target_length: 1024
mlp_activations: [gelu_exact]
partial_rotary_factor: 0.25
parallel_residual: false
logits_via_embedding: true
normalize_embedding_logits: false
init_method_std: 0.02
