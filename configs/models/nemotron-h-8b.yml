# The mamba_* keys' defaults are this model's.
decoder_block: nemotron_h
base_num_decoder_layers: 52
base_emb_dim: 4096
base_num_query_heads: 32
base_num_kv_heads: 8
base_mlp_dim: 21504
mlp_activations: [relu2]
vocab_size: 131_072
token_mixers: [
  mamba2, none, mamba2, none, mamba2, none, mamba2, attention, none, mamba2, none,
  mamba2, none, mamba2, none, mamba2, none, mamba2, attention, none, mamba2, none,
  mamba2, none, mamba2, none, mamba2, none, mamba2, attention, none, mamba2, none,
  mamba2, none, mamba2, none, mamba2, none, mamba2, attention, none, mamba2, none,
  mamba2, none, mamba2, none, mamba2, none, mamba2, none,
]
