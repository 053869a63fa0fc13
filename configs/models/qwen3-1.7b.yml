base_config: qwen3-0.6b.yml
base_emb_dim: 2048
base_mlp_dim: 6144
