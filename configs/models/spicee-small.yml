# SpiceeChat's default sizes, on an assumed GPT-2 block. The vocabulary is the tokenizer's.
decoder_block: gpt2
base_num_decoder_layers: 4
base_emb_dim: 384
base_num_query_heads: 4
base_num_kv_heads: 4
head_dim: 96
base_mlp_dim: 1536
vocab_size: -1
max_target_length: 512
trainable_position_size: 512
mlp_activations: [gelu]
logits_via_embedding: true
normalize_embedding_logits: false
init_method_std: 0.02
