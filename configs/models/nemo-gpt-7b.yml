# As NeMo builds it: with an ungated feed-forward layer, this has 5.2 billion parameters.
base_config: nemo-gpt-126m.yml
base_num_decoder_layers: 32
base_emb_dim: 4096
base_num_query_heads: 32
base_num_kv_heads: 32
head_dim: 128
base_mlp_dim: 10880
