# The defaults of the kda_* keys and of MLA's sizes are this model's.
decoder_block: kimi_linear
attention_type: mla
base_num_decoder_layers: 27
base_emb_dim: 2304
base_num_query_heads: 32
base_num_kv_heads: 32
base_mlp_dim: 9216
vocab_size: 163_840
first_num_dense_layers: 1
num_experts: 256
num_experts_per_tok: 8
base_moe_mlp_dim: 1024
routed_scaling_factor: 2.446
routed_bias: true
token_mixers: [
  kda, kda, kda, attention,
  kda, kda, kda, attention,
  kda, kda, kda, attention,
  kda, kda, kda, attention,
  kda, kda, kda, attention,
  kda, kda, kda, attention,
  kda, kda, attention,
]
