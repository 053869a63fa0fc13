# The text model, with the vocabulary of the Hugging Face files.
base_config: gemma3-1b.yml
base_num_decoder_layers: 34
base_emb_dim: 2560
base_num_query_heads: 8
base_num_kv_heads: 4
base_mlp_dim: 10240
vocab_size: 262_208
sliding_window_size: 1024
rope_linear_scaling_factor: 8.0
