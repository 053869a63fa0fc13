# GPT-2's vocabulary, padded to 50,304 rows.
decoder_block: gpt2
base_num_decoder_layers: 12
base_emb_dim: 768
base_num_query_heads: 12
base_num_kv_heads: 12
head_dim: 64
base_mlp_dim: 3072
vocab_size: 50257
make_vocab_size_divisible_by: 128
trainable_position_size: 2048
mlp_activations: [gelu]
logits_via_embedding: true
normalize_embedding_logits: false
init_method_std: 0.02
dropout_rate: 0.1
attention_dropout_rate: 0.1
