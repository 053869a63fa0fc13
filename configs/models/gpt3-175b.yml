# The MLPerf training benchmark, with its data and its target.
decoder_block: gpt3
base_num_decoder_layers: 96
base_emb_dim: 12288
base_num_query_heads: 96
base_num_kv_heads: 96
head_dim: 128
base_mlp_dim: 49152
vocab_size: 50304
trainable_position_size: 16384
mlp_activations: [gelu]
logits_via_embedding: true
normalize_embedding_logits: false
use_iota_embed: true
fused_qkv: true
opt_type: adam_pax
dataset_path: gs://mlperf-llm-public2
dataset_name: c4/en:3.0.4
eval_dataset_name: c4/en:3.0.5
target_eval_loss: 2.69
eval_interval: 100  # Without evaluation, the target could never be met.
eval_per_device_batch_size: 1.0
