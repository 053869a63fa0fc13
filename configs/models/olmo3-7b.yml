# As released, with YaRN on the global layers.
decoder_block: olmo3
base_num_decoder_layers: 32
base_emb_dim: 4096
base_num_query_heads: 32
base_num_kv_heads: 32
base_mlp_dim: 11008
head_dim: 128
vocab_size: 100_278
normalization_layer_epsilon: 1.0e-6
sliding_window_size: 4096
local_rope_max_timescale: 500_000
rope_type: yarn
rope_theta: 500_000
rope_factor: 8
original_seq_len: 8192
rope_interleave: false
