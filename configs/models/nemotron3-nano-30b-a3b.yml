decoder_block: nemotron_h
base_num_decoder_layers: 52
base_emb_dim: 2688
base_num_query_heads: 32
base_num_kv_heads: 2
mlp_activations: [relu2]
vocab_size: 131_072
mamba_num_heads: 64
num_experts: 128
num_experts_per_tok: 6
base_moe_mlp_dim: 1856
base_shared_mlp_dim: 3712
routed_scaling_factor: 2.5
routed_bias: true
token_mixers: [
  mamba2, none, mamba2, none, mamba2, attention, none,
  mamba2, none, mamba2, none, mamba2, attention, none,
  mamba2, none, mamba2, none, mamba2, attention, none,
  mamba2, none, mamba2, none, mamba2, attention, none,
  mamba2, none, mamba2, none, mamba2, attention, none,
  mamba2, none, mamba2, none, mamba2, none, mamba2, attention, none,
  mamba2, none, mamba2, none, mamba2, none, mamba2, none,
]
