# The text model.
base_config: gemma4-e4b.yml
base_num_decoder_layers: 35
base_emb_dim: 1536
base_num_kv_heads: 1
base_mlp_dim: 6144
attention_pattern: [local_sliding, local_sliding, local_sliding, local_sliding, global]
num_kv_shared_layers: 20
use_double_wide_mlp: true
