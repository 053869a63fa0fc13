# Maverick's text model.
decoder_block: llama4
base_num_decoder_layers: 48
base_emb_dim: 5120
base_num_query_heads: 40
base_num_kv_heads: 8
base_mlp_dim: 16384
head_dim: 128
vocab_size: 202_048
rope_max_timescale: 500_000
nope_layer_interval: 4
chunk_attn_window_size: 8192
temperature_tuning: true
base_moe_mlp_dim: 8192
num_experts: 128
interleave_moe_layer_step: 2
