decoder_block: llama2
base_num_decoder_layers: 40
base_emb_dim: 5120
base_num_query_heads: 40
base_num_kv_heads: 40
head_dim: 128
base_mlp_dim: 13824
vocab_size: 32000
