# Without the multi-token prediction module, which mtp_num_layers=1 adds.
decoder_block: glm4_moe
base_num_decoder_layers: 46
base_emb_dim: 4096
base_num_query_heads: 96
base_num_kv_heads: 8
base_mlp_dim: 10944
head_dim: 128
vocab_size: 151_552
attention_bias: true
rope_max_timescale: 1_000_000
partial_rotary_factor: 0.5
first_num_dense_layers: 1
num_experts: 128
num_experts_per_tok: 8
base_moe_mlp_dim: 1408
routed_bias: true
