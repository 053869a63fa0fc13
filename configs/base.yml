# Every key, its default and its meaning. Override with another YAML, M_<KEY> variables or key=value arguments.
# docs/configuration.md is generated from this file: keep one comment per key, on the key's first line.

## The keys that matter most
run_name: ""  # Name of the run's folder. If that has checkpoints, the run resumes. Empty: $JOBSET_NAME.
base_output_directory: runs  # Folder, or gs:// or s3:// path, that holds the run folders. Empty also means runs.
load_parameters_path: ""  # Weights to start from: a run, a checkpoint, a Hugging Face folder or hf://owner/name. A restart resumes the run's latest checkpoint instead.
grain_train_files: ""  # Training files: globs or folders, separated by commas. {stdlib} is Python's own library.
data_mixture: []  # Several weighted sources, in place of grain_train_files: a list of {name, files, weight, tokenizer}.
tokenizer_path: ""  # File, folder or hub name; also tried beside the config and in the assets. Empty: one is trained on the corpus.
model_name: default  # Model preset from configs/models/, such as llama3.1-8b. Keys set beside it or above it win over the preset.
base_emb_dim: 2048  # Model width (hidden size).
base_num_decoder_layers: 16  # Number of layers. For gemma2, pairs of a local and a global layer.
base_num_query_heads: 16  # Number of attention heads.
base_num_kv_heads: 16  # Number of KV heads, which must divide the query heads. Fewer gives grouped-query attention (GQA), and 1 gives MQA.
head_dim: 128  # Size of one attention head.
base_mlp_dim: 7168  # Hidden size of the MLP (intermediate size).
vocab_size: 32_000  # Vocabulary size; at least the tokenizer's. -1: exactly the tokenizer's.
steps: 150_001  # Optimizer steps in the whole run. -1: learning_rate_schedule_steps.
max_target_length: 2048  # Sequence length (context length). When decoding, the longest prompt plus completion. Unless it is set, SFT and DPO choose it from the data.
per_device_batch_size: 12.0  # Micro batch size: sequences per device, which may be a fraction. When decoding, prompts that run together.
global_batch_size: 0  # When positive, sequences per optimizer step. Gradient accumulation makes up that number.
opt_type: adamw  # Optimizer: adamw, adam_pax, sgd (no momentum or decay) or muon (with AdamW for all but the layers' matrices).
learning_rate: 3.0e-5  # Peak learning rate.
lr_schedule_type: cosine  # Learning rate schedule after warmup: cosine, linear, constant or wsd (warmup-stable-decay).
warmup_steps: -1  # Steps of learning rate warmup. -1: warmup_steps_fraction of the schedule.
adam_weight_decay: 0.1  # Decoupled weight decay.
gradient_clipping_threshold: 1.0  # Gradient clipping: the largest global gradient norm. 0: no clipping.
dtype: bfloat16  # Mixed precision: the type of activations and matmul operands. bfloat16, float32, or float16 with dynamic loss scaling.
remat_policy: auto  # Activation checkpointing: what the backward pass keeps instead of recomputing, from full (least memory) to none. auto: the fastest that fits.
ici_tensor_parallelism: 1  # Tensor parallelism within a slice: splits the heads, the MLP and the vocabulary. By default, FSDP takes the remaining devices.
eval_interval: -1  # Steps between evaluations. The last step is evaluated too. -1: never.
eval_holdout_fraction: 0.0  # Fraction of the training data that is held out for validation.
checkpoint_period: 10_000  # Steps between checkpoints. The last step is saved too, and so is an evaluation that ends a period. Step 0 is saved only if you set this key.

## Run
max_train_tokens: 0  # When positive, the token budget, padding included. The run ends after the last whole step within it, or at steps if you set that lower.
init_weights_seed: 0  # Seeds the initial weights and dropout.
enable_dropout: true  # false switches off every dropout rate.
eval_steps: -1  # Batches per evaluation and set, drawn evenly from its files. -1: all.
target_eval_loss: 0.0  # Stop once the evaluation loss is at or under this. 0: never.
reuse_example_batch: 0  # 1 repeats the first batch, to time the step without the data loader.
log_config: true  # At start-up, print the keys that you have changed.
plugins: []  # Modules or .py files whose register(plugin) adds keys, formats, mixers, callbacks, an optimizer, a loss or data.

## Batch
eval_per_device_batch_size: 0.0  # Sequences per device in evaluation. 0: as in training.
gradient_accumulation_steps: 1  # Gradient accumulation: micro batches per optimizer step. They multiply the batch size.

## Phases
phases: []  # Entries {start_step: N, KEY: VALUE, ...} that change data_mixture, the batch keys, max_target_length, the RoPE keys or remat_policy from step N on.
restart_data: false  # Read every source from its beginning, once: in a branch by load_full_state_path, on a resume, or in a phase.
enable_rampup_batch_size: false  # Batch size warmup: begin with a smaller batch, and raise it in stages to per_device_batch_size.
per_device_batch_size_start: 4.0  # The first stage's batch.
per_device_batch_size_increment: 2.0  # What each stage adds.
global_rampup_samples: 500  # Sequences that are trained on before the full batch size is reached.

## Evaluation
eval_sets: []  # Entries {name, files}, each logged as eval/NAME/loss and eval/NAME/bits_per_byte.
eval_tasks: []  # Tasks, groups or tags of lm-evaluation-harness, logged as eval/tasks/TASK/METRIC. Needs the eval extra.
eval_tasks_dir: ""  # Folder with your task files.
eval_tasks_interval: -1  # Steps between runs of the tasks. They also run after the last step. -1: eval_interval.
eval_tasks_limit: 0  # When positive, the number of documents that each task is limited to.
eval_tasks_num_fewshot: -1  # Few-shot examples before each question. -1: the task's default.
eval_prompts: []  # Prompts to sample from at each evaluation, with the decode_* keys.
eval_output_file: ""  # eval writes its metrics here, as one JSON object.

## Model
decoder_block: llama2  # Family, which settles this section's auto keys: default, llama2, mistral, mixtral, gemma, gemma2, gpt2, gpt3, gpt_neox, qwen3, deepseek, qwen2, qwen3_moe, qwen3_next, olmo2, olmo3, phi3, smollm3, glm4_moe, gemma3, gemma4, olmoe, minimax_m2, qwen2_moe, seed_oss, ministral3, apertus, gpt_oss, llama4, qwen3_5, olmo_hybrid, nemotron_h, granite, kimi_linear or lfm2.
global_parameter_scale: 1  # Power of two that multiplies the parameter count, by doubling the base_* sizes in turn.
make_vocab_size_divisible_by: 1  # Pads the embedding and the output head to a multiple of this. Padding gets no probability.
mlp_activations: [silu, linear]  # One MLP input projection per entry; their activations are multiplied. The default is SwiGLU, and [relu2] is ungated ReLU squared.
mlp_activations_limit: -1.0  # When positive, the first input projection is clamped from above at this, and the others on both sides.
normalization_layer_epsilon: 1.0e-5  # Added to the variance in every norm.
norm_type: auto  # rms for RMSNorm, or layer for LayerNorm with a bias.
norm_position: auto  # pre normalises each branch's input (pre-norm), and post only its output. post_in_attention: post in attention layers, and pre in the others.
scale_embeddings: auto  # Multiply the embeddings by the square root of the width.
embedding_multiplier: 1.0  # A further factor on the embeddings.
residual_multiplier: 1.0  # Multiplies what each mixer and each MLP adds to the residual stream.
logits_scaling: 1.0  # Divides the output logits.
zero_centered_gamma: auto  # Norms scale by 1 + gamma, and gamma starts at 0.
parallel_residual: auto  # Attention and the MLP both read the block's input.
single_branch_layers: auto  # A layer with a token mixer has no MLP. The MLPs and the experts are the layers with none in token_mixers.
fold_query_scale: auto  # Keep 1/sqrt(head_dim) in the query weights, as MaxText does, instead of applying it at run time.
query_pre_attn_scalar: 0  # When positive, scores are divided by the square root of this, and not of the head's size.
zero_init_output_projections: false  # The last matrix of each mixer and each MLP starts at zero, so a new block passes its input on.
init_method_std: 0.0  # When positive, NeMo's initialisation: this deviation, over sqrt(2 * layers) for a branch's last matrix.
dropout_rate: 0.0  # Dropout on the embeddings and on each residual branch.
attention_dropout_rate: 0.0  # Dropout on the attention weights.
logits_via_embedding: false  # Tied embeddings: the output head shares the embedding's weights.
normalize_embedding_logits: true  # Divide a tied head's logits by the square root of the width.
fused_qkv: false  # Store query, key and value as one projection.
fused_mlp: false  # Store the MLP's input projections as one.
param_scan_axis: 1  # Position of the layer axis in stacked weights: 0 or 1.
use_iota_embed: false  # Look tokens up by a one-hot matmul, which shards well over the vocabulary.
attention_type: global  # global, local_sliding (sliding window), chunk or mla (multi-head latent attention).
attention_pattern: []  # A pattern that repeats through the layers, of global, local_sliding and chunk. Empty: the family's, or attention_type.
token_mixers: []  # A pattern that repeats through the layers, of attention, gated_delta_net, kda, mamba2, gated_conv, none and the mixers that plug-ins add. Empty: the family's.
inhomogeneous_layer_cycle_interval: 1  # Hybrid families: n over 1 gives every n-th layer the last mixer of the family's pattern, such as attention, and the others its first.
nope_layer_interval: -1  # NoPE: a positive n leaves RoPE out of every n-th layer.
nope_layers: []  # Further layers without RoPE, counted from 0.
sliding_window_size: 0  # Keys that a query sees in a local layer, itself included.
chunk_attn_window_size: 0  # Chunked attention: tokens in a chunk. A query sees only its chunk of the document.
attention_sink: false  # Give each head a learned score that joins the softmax and has no value.
attention_output_gate: auto  # Multiply attention's result by the sigmoid of one more projection.
temperature_tuning: false  # In layers without RoPE, multiply queries by 1 + scale * ln(1 + floor((position + 1) / interval)).
temperature_tuning_scale: 0.1  # The scale in that formula.
temperature_tuning_interval: 8192  # The interval in that formula.
temperature_tuning_layers: auto  # unrotated, or all, which also leaves the + 1 out of that formula, as Ministral 3 does.
attn_logits_soft_cap: 0.0  # Bounds attention scores by cap * tanh(score / cap). 0: off.
final_logits_soft_cap: 0.0  # The same bound on the output logits. 0: off.
use_post_attn_norm: false  # Normalise the attention branch before adding it.
use_post_ffw_norm: false  # Normalise the MLP's output before adding it.
use_qk_norm: auto  # QK norm: normalise the queries and the keys.
qk_norm_type: auto  # head: each head alone. all_heads: all together. weightless: each head after its rotation, without a scale, in rotary layers only.
use_value_norm: auto  # Normalise each head's values, without a scale.
clip_qkv: 0.0  # When positive, queries, keys and values are clamped to this on both sides, after any norm.
global_head_dim: 0  # When positive, replaces head_dim in the global layers.
global_num_kv_heads: 0  # When positive, replaces base_num_kv_heads in the global layers.
share_kv_projections: false  # In the global layers, one projection gives both the keys and the values.
num_kv_shared_layers: 0  # KV sharing: this many last layers use the keys and values of the last earlier layer of their kind.
use_double_wide_mlp: false  # Those layers have an MLP of twice the width.
hidden_size_per_layer_input: 0  # When positive, per-layer embeddings: each layer gets a vector of this size for every token.
vocab_size_per_layer_input: 0  # Rows of their table. 0: vocab_size.
attention_bias: auto  # Biases on the attention projections.
attention_output_bias: auto  # A bias on attention's output projection. auto: as attention_bias, except in qwen2 and glm4_moe.
mlp_bias: auto  # Biases on the MLP's projections. For routed experts, see routed_mlp_bias.
q_lora_rank: 0  # MLA: rank of the query bottleneck. 0: a plain projection.
kv_lora_rank: 512  # MLA: rank of the shared key and value latent.
qk_nope_head_dim: 128  # MLA: query and key channels without rotation.
qk_rope_head_dim: 64  # MLA: rotated query and key channels.
v_head_dim: 128  # MLA: size of a value head.
use_indexer: false  # Sparse attention (DSA): an indexer picks the keys that each query reads.
indexer_n_heads: 64  # The indexer's query heads.
indexer_head_dim: 128  # Size of each, and of the indexer's one key.
indexer_topk: 2048  # Keys that a query reads.
indexer_rope_interleave: false  # The indexer rotates neighbouring channels together, as GLM-5's does.
indexer_loss_scaling_factor: 1.0  # Weight of the indexer's KL loss. 0 freezes the indexer, and weights from Hugging Face imply that.
indexer_sparse_training: true  # false: the dense warm-up, in which attention reads every key and only the indexer trains.
use_index_share: false  # Some layers have no indexer, and read the keys that the last one chose.
index_share_pattern: FSSS  # A pattern that repeats through the layers: F has an indexer, and S shares.
gdn_num_key_heads: 16  # Gated DeltaNet: query and key heads; must divide the value heads.
gdn_num_value_heads: 32  # Gated DeltaNet: value heads, each with a state.
gdn_key_head_dim: 128  # Gated DeltaNet: size of a query or key head.
gdn_value_head_dim: 128  # Gated DeltaNet: size of a value head.
gdn_conv_kernel_dim: 4  # Gated DeltaNet: tokens that its convolution spans.
gdn_chunk_size: 64  # Gated DeltaNet: tokens that the kernel takes at a time. It changes results only by rounding.
gdn_negative_eigenvalues: auto  # Gated DeltaNet: the writing strength (beta) goes up to 2 instead of 1.
gdn_norm_epsilon: auto  # Gated DeltaNet: epsilon of its output norm. auto: normalization_layer_epsilon, but 1e-5 in olmo_hybrid.
kda_num_heads: 32  # Kimi Delta Attention (KDA): heads, each with a state.
kda_head_dim: 128  # KDA: size of a query, key or value head, and the rank of the two gates.
kda_conv_kernel_dim: 4  # KDA: tokens that its convolution spans.
mamba_num_heads: 128  # Mamba-2: heads, each with a state.
mamba_head_dim: 64  # Mamba-2: size of a head.
mamba_num_groups: 8  # Mamba-2: groups of heads that share B, C and an output norm; must divide the heads.
mamba_state_dim: 128  # Mamba-2: state size, which is that of B and C.
mamba_conv_kernel_dim: 4  # Mamba-2: tokens that its convolution spans.
mamba_conv_bias: true  # Mamba-2: a bias on the convolution.
mamba_proj_bias: false  # Mamba-2: biases on the projections.
mamba_time_step_limit: []  # Mamba-2: clamps the time step to [least] or [least, most].
gated_conv_kernel_dim: 3  # Gated short convolution: tokens that it spans.
gated_conv_bias: false  # Gated short convolution: biases on it and on its projections.
mtp_num_layers: 0  # Multi-token prediction (MTP): how many further tokens are predicted.
mtp_loss_scaling_factor: 0.1  # Weight of their mean loss.

## Positions
use_untrainable_positional_embedding: false  # Add sinusoidal positions to the embeddings.
trainable_position_size: -1  # When positive, the number of learned position embeddings.
use_rope: auto  # Rotary position embeddings (RoPE). auto: on, except in the gpt2 and gpt3 blocks.
rope_type: default  # RoPE scaling: default, llama3.1, yarn or longrope.
rope_min_timescale: 1  # Timescale of the fastest rotary channel.
rope_max_timescale: 10_000  # RoPE base (theta). YaRN reads rope_theta instead.
local_rope_max_timescale: -1  # When positive, local_sliding layers rotate with this base, and without any scaling.
partial_rotary_factor: 1.0  # Share of each head that is rotated.
global_rope_proportion: 0.25  # gemma4: share of the rotary pairs, the fastest, that turn in a global layer.
local_rope_proportion: 1.0  # gemma4: the same in a local_sliding layer.
rope_linear_scaling_factor: 1.0  # Divides positions before rotation.
llama3_rope_factor: 8.0  # llama3.1: how much the slow channels are slowed.
llama3_rope_low_freq_factor: 1.0  # llama3.1: channels that turn less often than this in the original context are fully slowed.
llama3_rope_high_freq_factor: 4.0  # llama3.1: channels that turn more often than this keep their frequency.
llama3_rope_original_seq_len: 8192  # llama3.1: context length before extension.
original_seq_len: 4096  # YaRN and LongRoPE: context length before extension.
rope_theta: 10000.0  # YaRN: the RoPE base.
rope_factor: 40  # YaRN and LongRoPE: how many times longer the context is.
beta_fast: 32  # YaRN: channels that turn more often than this in the original context keep their frequency.
beta_slow: 1  # YaRN: channels that turn less often than this are fully interpolated.
mscale: 1.0  # YaRN and LongRoPE: strength of the attention temperature correction.
rope_truncate: true  # YaRN: round the ends of the ramp between beta_fast and beta_slow to whole channels.
rope_interleave: true  # YaRN: pair neighbouring channels, and not those half a head apart.
longrope_short_factor: []  # LongRoPE: how much each rotary pair is slowed in a document of up to original_seq_len tokens.
longrope_long_factor: []  # LongRoPE: the same in a longer document.

## Mixture of experts
num_experts: 1  # Mixture of experts (MoE): routed experts per layer. 1: a dense MLP.
num_experts_per_tok: 1  # Experts that each token is routed to (top-k).
megablox: true  # MaxText's switch between its grouped matmuls.
sparse_matmul: true  # Sort tokens by expert, for a grouped matmul. false: use buffers of the capacity, or without one run every expert on every token.
capacity_factor: -1.0  # When positive, an expert takes this multiple of its even share of a sequence and drops the rest. Otherwise routing is dropless.
use_random_routing: false  # For benchmarks: send each token to random experts, which loads them evenly.
load_balance_loss_weight: 0.01  # Weight of the auxiliary load balancing loss. Weights from Hugging Face imply what their config asks for.
base_moe_mlp_dim: 7168  # Hidden width of one expert in deepseek, glm4_moe, gemma4, olmoe, minimax_m2, qwen2_moe, qwen3_moe, qwen3_next, qwen3_5, nemotron_h, kimi_linear, gpt_oss and llama4. Other blocks use base_mlp_dim.
moe_latent_dim: 0  # When positive, routed experts work in this width (LatentMoE), between two projections that they share.
first_num_dense_layers: 0  # Leading layers that stay dense.
interleave_moe_layer_step: 1  # n gives every n-th layer experts; the others stay dense.
mlp_only_layers: []  # Further layers that stay dense, counted from 0.
shared_experts: 1  # Experts that every token visits, in deepseek, glm4_moe, qwen3_next, qwen3_5, nemotron_h, kimi_linear and llama4.
base_shared_mlp_dim: 0  # When positive, the hidden width of the shared experts together, in any block.
shared_expert_gate: auto  # Multiply the shared experts' output by a learned sigmoid of the token.
routed_mlp_bias: auto  # Biases on the routed experts' projections.
routed_weight_on_input: auto  # A routing weight multiplies its expert's input, instead of its output.
router_logit_bias: auto  # A bias on the router's logits, learned by gradient.
routed_scaling_factor: 1.0  # Multiplies the routed experts' weights.
routed_score_func: ""  # softmax or sigmoid over all experts. Empty: softmax over the chosen ones; in llama4, glm4_moe, nemotron_h and kimi_linear, sigmoid.
routed_bias: false  # Auxiliary-loss-free balancing: steer routing with a bias that is adjusted without gradient. In gpt_oss it means router_logit_bias, as in MaxText.
routed_bias_update_rate: 0.001  # Step by which that bias rises for an underused expert and falls for an overused one. SFT, DPO, LoRA and weights from Hugging Face imply 0.
norm_topk_prob: auto  # Make the chosen experts' weights sum to 1. auto: unless routed_score_func is softmax or the block is llama4.
n_routing_groups: -1  # When over 1, experts form this many groups, and a token chooses within its best ones.
topk_routing_group: -1  # How many groups those are.

## Precision
weight_dtype: float32  # Type in which weights are kept.
matmul_precision: default  # default, high or highest: passes that an accelerator spends on a float32 matmul.
activations_in_float32: false  # Apply the MLP's activation function in float32.
logits_dot_in_fp32: false  # Give the output head float32 operands.
cast_logits_to_fp32: true  # Keep logits in float32. false rounds them to dtype.
float32_qk_product: false  # dot_product and blockwise attention: float32 operands for the scores.
float32_logits: false  # dot_product attention: keep scores in float32 instead of rounding them to dtype.

## Quantization
quantization: ""  # FP8 or INT8: int8, fp8 or fp8_full (one scale per tensor, experts too). It applies to the layers' matmuls in training, and their weights at inference. intmp: mixed widths at inference.
quantization_local_shard_count: -1  # Separate scales along the token axis of a weight gradient. -1: one per slice.
weight_quantization_calibration_method: absmax  # fp8_full: scale weights by their largest magnitude, or by a range such as fixed,-224,224.
act_quantization_calibration_method: absmax  # fp8_full: the same for activations.
bwd_quantization_calibration_method: absmax  # fp8_full: the same for gradients.
replicate_quant_scale: false  # Replicate quantization scales over the mesh.
quant_cfg_path: ""  # intmp: JSON file with the bit widths by weight name.
checkpoint_is_quantized: false  # The loaded parameters were written by save_quantized_params_path.
save_quantized_params_path: ""  # Where decode writes the quantized parameters.
model_call_mode: ""  # inference makes train refuse this config.

## Attention kernel
attention: autoselected  # autoselected or flash (the device's FlashAttention kernel), dot_product, blockwise, splash, sage, cudnn_flash_te or tokamax.
context_parallel_strategy: auto  # Context parallelism: auto, all_gather, ulysses or ring (ring attention).
sa_block_q: 512  # Splash: query block, forward. Unless you set an sa_* key, blocks and the fused kernel are chosen for the TPU and the length.
sa_block_kv: 512  # Splash: key block loaded, forward.
sa_block_kv_compute: 512  # Splash: key block computed, forward.
sa_block_q_dkv: 512  # Splash: query block for the key and value gradients.
sa_block_kv_dkv: 512  # Splash: key block loaded for them.
sa_block_kv_dkv_compute: 512  # Splash: key block computed for them.
sa_block_q_dq: 512  # Splash: query block for the query gradient.
sa_block_kv_dq: 512  # Splash: key block for it.
sa_use_fused_bwd_kernel: false  # Splash: one kernel for all three gradients.
sa_q_layout: HEAD_DIM_MINOR  # Splash: query memory order, or SEQ_MINOR.
sa_k_layout: HEAD_DIM_MINOR  # Splash: key memory order, or SEQ_MINOR.
sa_v_layout: HEAD_DIM_MINOR  # Splash: value memory order, or SEQ_MINOR.

## Expert kernel
grouped_matmul: auto  # loop, batched, pallas or tokamax. auto: megablox on a TPU, loop on a CPU, and the fastest correct one on a GPU.
expert_exchange: auto  # The all-to-all of expert parallelism: padded or ragged. auto: the faster on GPUs, else padded.
shard_exp_on_fsdp: false  # FSDP splits the experts' weights by expert, instead of along the width.

## Memory
scan_layers: auto  # Compile one layer and loop over it. auto: true, except for shallow models that need no remat, on a GPU or a CPU.
decoder_layer_input: device  # remat_policy=custom: keep each layer's input on the device, or offload it to the host.
context: remat  # custom: remat, device or offload, for the attention kernel's output.
mlpwi: remat  # custom: the same for all of the MLP's input projections.
mlpwi_0: remat  # custom: the first of them alone.
mlpwi_1: remat  # custom: the second of them alone.
mlpwo: remat  # custom: the MLP's output.
query_proj: remat  # custom: the queries.
key_proj: remat  # custom: the keys.
value_proj: remat  # custom: the values.
qkv_proj: remat  # custom: queries, keys and values together.
out_proj: remat  # custom: the attention output projection.
optimizer_memory_host_offload: false  # CPU offloading: keep the optimizer state in host memory.

## Optimizer and learning rate
lr_reference_width: 0  # When positive, the width at which learning_rate was tuned. A wider model then gets a lower learning rate.
lr_reference_layers: 0  # The same for the depth.
lr_reference_batch_tokens: 0  # The same for the tokens of one step. The learning rate rises with them.
lr_reference_steps: 0  # The same for the length of the schedule. The learning rate falls with it.
cosine_learning_rate_final_fraction: 0.1  # Final learning rate of any schedule, as a fraction of the peak.
wsd_decay_steps_fraction: 0.1  # wsd: fraction of the schedule spent decaying.
wsd_decay_steps: -1  # wsd: when positive, replaces wsd_decay_steps_fraction.
wsd_decay_style: linear  # wsd: linear, cosine, or sqrt, which falls by the square root of the time.
warmup_steps_fraction: 0.1  # Fraction of the schedule spent warming up from 0, unless warmup_steps is set.
rewarmup_steps: 0  # Warm the learning rate up from 0 again over this many steps: in a branch, on a resume or in a phase. The optimizer keeps its state.
learning_rate_schedule_steps: -1  # Length of the schedule; the learning rate is 0 after it. -1: steps.
learning_rate_ramp: []  # [step, steps, learning rate]: from there, join the schedule over that many steps. A resume with other steps sets it.
adam_b1: 0.9  # Adam's beta1.
adam_b2: 0.95  # Adam's beta2.
adam_eps: 1.0e-8  # Adam's epsilon, added outside the square root.
adam_eps_root: 0.0  # An epsilon that is added inside the square root.
adamw_mask: []  # Regular expressions; weights whose path matches one do not decay.
param_groups: []  # Entries of {match, learning_rate_scale, weight_decay, b1, b2}. match is a role or a regular expression; the first that fits a weight counts.
muon_beta: 0.95  # muon: decay of the matrices' momentum.
muon_weight_decay: null  # muon: the matrices' weight decay. null: adam_weight_decay.
muon_consistent_rms: 0.2  # muon: RMS of an update at learning rate 1. null: scale it by sqrt(max(1, outputs / inputs)) instead.
use_qk_clip: false  # QK-clip (MuonClip): after each update, shrink the query and key weights of heads whose largest logit passed the threshold.
qk_clip_threshold: 100.0  # That threshold.
mu_dtype: ""  # Type of the first moment. Empty: weight_dtype.
grad_dtype: float32  # Or bfloat16: float32 gradients are cast to it before clipping, which saves memory. Micro batches add in float32.
trainable_parameters_mask: []  # Regular expressions; if any is given, only weights whose path matches one train. The rest have no optimizer state.
frozen_weight_dtype: ""  # Type in which frozen matrices and embeddings are kept. Empty: weight_dtype.
hf_weight_units: false  # Clip and update weights in the units of transformers. Weights from Hugging Face imply it.
padding_idx: -1  # A token whose embedding gets no gradient as an input, as in PyTorch. Implied with hf_weight_units. -1: none.
z_loss_multiplier: 0.0  # Weight of the z-loss, the squared log of the softmax's normaliser.
ema_decay: 0.0  # When positive, the decay per step of an exponential moving average (EMA) of the weights, which is also evaluated.

## SFT and chat templates
use_sft: false  # Supervised fine-tuning (SFT): train on conversations, rendered by the chat template.
sft_train_on_completion_only: true  # Only the assistant's turns have a loss. false: every token has.
use_chat_template: false  # Take plain text as turns of a conversation: the pairs of DPO, and the prompts of decode.
chat_template: ""  # A Jinja template, or chatml for the built-in one. Empty: the tokenizer's own; in training, chatml if it has none.
chat_template_path: ""  # Instead, a Jinja file, a JSON file with the field chat_template, or a model's folder or hub name.
ignored_data_columns: []  # Columns of SFT or DPO records, or fields of their turns, that are not to be read. Any other that is not understood is refused.
skip_records: []  # Records of SFT or DPO to leave out instead of refusing them: too_long, no_answer or both.

## LoRA
enable_lora: false  # Freeze the model, and train low-rank adapters beside its matrices.
lora_rank: 0  # The adapters' rank. 0: 8.
lora_alpha: 0.0  # An adapter's output is multiplied by this over the rank. 0: the rank.
lora_module_path: ""  # Regular expression; only matrices whose path matches it get an adapter. Empty: all in the layers but Mamba-2's output projection.
hf_lora_adapter_path: ""  # A PEFT adapter, as a folder or hub name, to apply to load_parameters_path.
export_adapter: false  # export writes the adapters alone, for PEFT, instead of the merged model.

## DPO
use_dpo: false  # Train on chosen and rejected answers with DPO.
dpo_beta: 0.1  # DPO's beta: a higher one keeps the policy closer to the reference model.
dpo_label_smoothing: 0.0  # Assumed fraction of wrong preferences.

## Distillation
distill_teacher_path: ""  # A frozen teacher with the same tokenizer: anything that load_parameters_path takes. A run that names no tokenizer gets the teacher's.
distill_alpha: 0.5  # The teacher's share of the loss. Cross-entropy on the data has the rest.
distill_temperature: 1.0  # Softens both models' predictions. The KL divergence is multiplied by its square.
distill_top_k: 0  # When positive, store this many of the teacher's logits for each token beside the token cache, and train without the teacher.

## Tokenizer
tokenizer_type: auto  # auto (from the file), bytes, sentencepiece, huggingface, tiktoken or super.
add_bos: true  # Start each document with BOS.
add_eos: true  # End each document with EOS.
lowercase: false  # Lower-case text before tokenizing.
special_markers: []  # Entries "A=B" turn the literal text A into the special token B.
tokenizer_dropout: 0.0  # BPE dropout while training.
superset_tokenizers: []  # tokenizer_type=super: paths or hub names of the members.
suitable_tokenizer_probability: 1.0  # tokenizer_type=super: probability of using the member that a source names.
max_corpus_chars: 10_000_000  # Characters that a new tokenizer is trained on.

## Data
dataset_type: auto  # synthetic, grain (files), tfds or hf. auto: whichever source is named.
grain_eval_files: ""  # Evaluation files, in the same form.
grain_file_type: auto  # auto (from name and content), text, jsonl, csv, parquet, arrow, arrayrecord, tfrecord, mds, webdataset, tokens, megatron, litdata, or a plug-in's.
token_file_dtype: auto  # Type of the ids where no header or side file tells it: uint8, uint16, uint32, int32 or int64. auto: judged from the first ids.
token_file_separator: auto  # The id between documents where no side file tells their bounds. -1: none. auto: the tokenizer's EOS or BOS, else a well-known end-of-text id, if the data has one.
csv_header_line: 0  # The line of a CSV or TSV file that names the columns, from 1. 0: found by the column's name.
csv_quoting: auto  # Whether " encloses cells. false: it is text. auto: true, but a TSV file that reads well both ways is refused.
text_encoding: ""  # Of text, JSON and CSV files, such as cp1251. Empty: UTF-8, UTF-16, UTF-32 or Windows-1252, as detected.
grain_worker_count: 1  # Threads that prepare data. 0 or 1: only the loader's thread.
train_data_columns: [text]  # Column or field with the training text.
eval_data_columns: [text]  # Column or field with the evaluation text.
tokenize_train_data: true  # false: the training column holds token ids.
tokenize_eval_data: true  # false: the evaluation column holds token ids.
dataset_path: ""  # tfds: folder of the prepared data sets.
dataset_name: c4/en:3.0.1  # tfds: training set.
train_split: train  # The split to train on. Files take several, as train+test, or all; tfds also a slice, such as train[:90%].
eval_dataset_name: c4/en:3.0.1  # tfds: evaluation set.
eval_split: validation  # tfds and grain_eval_files: the split to evaluate on, in the same form.
hf_path: ""  # hf: data set name, or a loader such as parquet.
hf_name: ""  # hf: which of the data set's configurations.
hf_revision: ""  # hf: branch, tag or commit. A run stays on the commit that this named at its start.
hf_data_dir: ""  # hf: folder within the data set.
hf_train_files: ""  # hf: training files.
hf_eval_split: ""  # hf: evaluation split.
hf_eval_files: ""  # hf: evaluation files.
hf_access_token: ""  # Hugging Face token. Never logged or saved.
enable_data_shuffling: true  # false reads the data in file order.
data_shuffle_seed: 0  # Seeds the order of the data.
shuffle_buffer_size: 1024  # Sequences that are shuffled together in streamed data.
packing: true  # Sequence packing: fill each sequence with several documents. false: one document in each, padded.
mask_across_documents: true  # Document masking: keep attention, positions and targets inside a document.
use_truncation: false  # Cut documents to one sequence instead of continuing them in the next.
num_epoch: 0  # Epochs, after which the run ends. 0: repeat.
max_eval_tokens: 0  # When positive, evaluate on this many tokens at most.
eval_holdout_seed: -1  # Chooses the documents that eval_holdout_fraction holds out. -1: data_shuffle_seed.
fim_rate: 0.0  # Fill in the middle (FIM): the share of training documents that are rewritten as prefix, suffix, middle. A source in data_mixture may have its own.
deduplicate: none  # Train only on the first copy of each document in a source: exact, or near, which also takes MinHash's near duplicates.
decontaminate: false  # Leave out training documents that contain text of the evaluation data, eval_sets or eval_tasks.
token_cache: auto  # Tokenize once into memory-mapped files. auto: for small local corpora.
token_cache_dir: ""  # Where the cache lives. Empty: token_cache under base_output_directory.
rebuild_token_cache: false  # Tokenize again even if the cache matches.
data_mixture_unit: token  # Whether the weights count tokens or documents.
data_rules: 2  # Version of the rules by which files become sequences. A resumed run keeps the one that it began with.
data_streams: 0  # Logical streams of streamed data, fixed for the run's life. 0: chosen from the batch.
expansion_factor_real_data: -1  # When over 1, only one host in this many reads data.
load_lingua_state_path: ""  # Folder of lingua's train_state_*.json files, whose data order is continued.
lingua_data_root: ""  # Where the lingua run's corpus is now. Empty: where its state says.

## Checkpoints
enable_checkpointing: true  # Save checkpoints and resume from them.
async_checkpointing: true  # Write them in the background.
checkpoint_period_seconds: 1800  # Also save once this much time has passed since the last save. Unless you set this key, later saves replace these. 0: never.
max_num_checkpoints_to_keep: 0  # When positive, older checkpoints are removed.
load_full_state_path: ""  # A checkpoint to branch from, with its optimizer state, step and data position.
use_ema: false  # Load the average that ema_decay has kept, in place of the weights.
allow_resume_changes: []  # Keys that may differ from those the run was saved with.
checkpoint_storage_target_data_file_size_bytes: 2147483648  # Size at which a data file is split.
checkpoint_storage_use_ocdbt: true  # Gather arrays into a few large files.
checkpoint_storage_use_zarr3: true  # Store arrays as Zarr 3 instead of Zarr 2.
enable_single_replica_ckpt_restoring: false  # One replica reads the checkpoint and sends it to the others.
enable_emergency_checkpoint: false  # Also save often to each host's local disk.
local_checkpoint_directory: ""  # Where those local checkpoints go.
local_checkpoint_period: 0  # Steps between them.
use_replicator_service: false  # Google's hosted checkpoint replicator.
replicator_backup_interval_minutes: 0  # Its backup period.

## Export
force_unroll: false  # generate_param_only_checkpoint: write one entry per layer instead of stacked weights.
export_towers: true  # A multimodal model, or its adapter, is exported for the class that it came from. false: for its text model's class.
export_path: ""  # Folder, local or in a bucket, that export writes a Hugging Face model to.
average_checkpoints: []  # The checkpoints whose mean average writes as the run run_name.

## Hangs, lost hosts, loss spikes and NaN
step_timeout_seconds: 0  # End the job when no step advances for this long. 0: ten times the measured step, and at least five minutes. -1: never, and no heartbeats.
planned_devices: 0  # The number of devices that the batch and mesh keys are meant for. On another number, the global batch stays. 0: that of the run's first start.
max_rollbacks: 0  # How often the run may go back to a checkpoint before a divergence or a lasting loss spike, and skip those batches.
skip_batches: []  # Ranges [first_step, last_step] whose batches make no update. A run that has trained on them goes back to a checkpoint before.
skip_step_on_spikes: false  # Loss spikes: skip an update whose loss or gradient norm is far above the recent ones.
max_checkify: false  # Check the step for NaN and bad indices, and name the operation. Slow.

## Logging and profiling
log_period: 100  # Steps between flushes of the metric sinks, and between the step lines that a terminal keeps.
metrics_file: ""  # A further local file for the metrics, as JSON lines.
enable_tensorboard: true  # Write TensorBoard events.
gcs_metrics: false  # Also write the metrics in pieces under metrics/.
save_config_to_gcs: false  # Write config.yml to the run folder.
record_internal_nn_metrics: 0  # 1 logs statistics of each layer's output.
wandb_project: ""  # Send metrics to this Weights & Biases project.
report_path: ""  # The page that report or forecast writes. Empty: report.html in the run folder.
report_runs: []  # Further runs, by name, folder or glob, that report overlays.
profiler: ""  # xplane or nsys. Empty: off.
skip_first_n_steps_for_profiler: 1  # Steps before the profile starts, counted from each start of the process.
profiler_steps: 5  # Steps in one profile.
profile_cleanly: true  # Wait for the device at both ends of a profile.
profile_periodically_period: -1  # When positive, profile again every this many steps.
upload_all_profiler_results: false  # Profile every host instead of the first.
collect_stack_trace: false  # To debug a hang, dump every thread's stack when no step ends for a while.
stack_trace_to_cloud: false  # Write those dumps as JSON log lines.
stack_trace_interval_seconds: 600  # Seconds without a step after which they are dumped.
enable_goodput_recording: true  # Keep the event log from which goodput is computed.
monitor_goodput: true  # Add goodput to the metrics.
goodput_upload_interval_seconds: 30  # Seconds between goodput records.
monitor_step_time_deviation: true  # Add the step time's distance from its median to the metrics.
step_deviation_interval_seconds: 30  # Seconds between those records.
prometheus_port: 0  # Port of the Prometheus metrics. 0: off.
prometheus_host: 127.0.0.1  # Address that they are served on. 0.0.0.0 lets other machines read them.
report_heartbeat_metric_for_gcp_monitoring: false  # Publish a heartbeat on prometheus_port.
heartbeat_reporting_interval_in_seconds: 5  # Seconds between heartbeats.
report_performance_metric_for_gcp_monitoring: false  # Publish step time and throughput on prometheus_port.
enable_checkpoint_cloud_logger: false  # Log checkpoint events as JSON lines.
enable_pathways_goodput: false  # Goodput from Google's Pathways service.
use_vertex_tensorboard: false  # Upload events to Vertex AI.
vertex_tensorboard_project: ""  # Its project.
vertex_tensorboard_region: ""  # Its region.

## Runtime
hardware: auto  # auto, cpu, gpu, gpu_multiprocess or tpu. A named kind must be present.
jax_cache_dir: ~/jax_cache  # Keeps compiled programs between starts. Empty: off.
jax_debug_log_modules: ""  # Modules whose debug log JAX prints, such as jax.
skip_jax_distributed_system: false  # Never join other processes, even under a launcher.
jax_distributed_initialization_timeout: 300  # Seconds to wait for the other processes.
enable_single_controller: false  # Drive all hosts from one process through Pathways.
compiler_flags: []  # XLA flags, added to LIBTPU_INIT_ARGS on a TPU and XLA_FLAGS elsewhere. Without any, a TPU gets those of its generation.
dump_hlo: false  # Save the step's HLO, as XLA dumps it.
dump_hlo_local_dir: /tmp/xla_dump/  # Where the compiler writes it.
dump_hlo_delete_local_after: true  # Remove those files once they are copied.
dump_hlo_gcs_dir: ""  # Where they are copied. Empty: xla_dump in the run folder.
dump_hlo_module_name: jit_train_step  # Dump only programs whose name contains this.
dump_hlo_xla_flags: ""  # Compiler dump flags that replace dump_hlo_module_name, such as --xla_dump_hlo_as_proto.
dump_hlo_upload_all: false  # Copy every host's dump instead of the first's.

## Parallelism
mesh_axes: [data, stage, fsdp, fsdp_transpose, sequence, tensor, tensor_transpose, tensor_sequence, expert, autoregressive]  # Order of the axes, slowest links first.
ici_data_parallelism: 1  # Data parallelism within a slice: replicas of the model. One ici_* key may be -1, for the remaining devices.
ici_fsdp_parallelism: -1  # FSDP (ZeRO-3) within a slice: splits the batch, and the weights along the width.
ici_fsdp_transpose_parallelism: 1  # As FSDP, but splits the MLP's weights along their hidden side.
ici_sequence_parallelism: 1  # Context parallelism within a slice: splits each sequence along its length. Also spelt ici_context_parallelism.
ici_tensor_transpose_parallelism: 1  # As tensor parallelism, but splits the MLP's weights along the width.
ici_tensor_sequence_parallelism: 1  # Tensor parallelism with Megatron's sequence parallelism: the residual stream is split along the length.
ici_expert_parallelism: 1  # Expert parallelism within a slice: splits the experts, and acts as FSDP elsewhere.
ici_pipeline_parallelism: 1  # Pipeline parallelism within a slice: splits the layers into stages.
ici_autoregressive_parallelism: 1  # For decoding: splits the weights and the KV cache by head.
dcn_data_parallelism: -1  # The data axis across slices. One dcn_* key may be -1, for what is left.
dcn_fsdp_parallelism: 1  # The fsdp axis across slices.
dcn_fsdp_transpose_parallelism: 1  # The fsdp_transpose axis across slices.
dcn_sequence_parallelism: 1  # The sequence axis across slices.
dcn_tensor_parallelism: 1  # The tensor axis across slices.
dcn_tensor_transpose_parallelism: 1  # The tensor_transpose axis across slices.
dcn_tensor_sequence_parallelism: 1  # The tensor_sequence axis across slices.
dcn_expert_parallelism: 1  # The expert axis across slices.
dcn_pipeline_parallelism: 1  # The stage axis across slices.
dcn_autoregressive_parallelism: 1  # The autoregressive axis across slices.
num_slices: -1  # Slices that the devices form. -1: as the devices report.
sharding_tolerance: 0.02  # How far a device's share of the weights may exceed an even split.
allow_split_physical_axes: false  # Let one physical axis of the TPU torus serve several mesh axes.
custom_mesh: ""  # hybrid_ring_64x4 or hybrid_ring_32x8: lays the axis of 4 or 8 of a 256-chip slice on physical rings.
optimize_mesh_for_tpu_v6e: false  # Arrange an axis of 4 on a 2x4 v6e slice as a ring.
data_sharding: [[data, stage, fsdp, fsdp_transpose, sequence, tensor, tensor_transpose, tensor_sequence, expert, autoregressive]]  # Axes over which the loaded sequences are spread.
logical_axis_rules:  # [array axis, mesh axes], tried in order; a rule applies if none of its mesh axes is taken in that array.
  - [activation_batch, [data, fsdp, fsdp_transpose, expert]]
  - [activation_batch_no_exp, [data, fsdp, fsdp_transpose]]
  - [activation_embed_and_logits_batch, [data, stage, fsdp, fsdp_transpose, expert]]
  - [activation_heads, [tensor, tensor_transpose, sequence, tensor_sequence]]
  - [activation_kv_heads, [tensor, tensor_transpose, sequence, tensor_sequence]]
  - [activation_length, [sequence]]
  - [activation_norm_length, [tensor_sequence, sequence]]
  - [activation_embed, [tensor, tensor_transpose]]
  - [activation_mlp, [tensor, tensor_transpose, tensor_sequence]]
  - [activation_kv, [tensor, tensor_transpose, tensor_sequence]]
  - [activation_prefill_kv_batch, [data, fsdp, fsdp_transpose, expert]]
  - [activation_kv_batch, [data, fsdp, fsdp_transpose, expert]]
  - [activation_kv_head_dim, [tensor, tensor_transpose, tensor_sequence]]
  - [activation_vocab, [tensor, tensor_transpose, sequence, tensor_sequence]]
  - [activation_vocab, [tensor, tensor_transpose]]
  - [activation_vocab, tensor_sequence]
  - [activation_vocab, sequence]
  - [activation_stage, stage]
  - [activation_exp, expert]
  - [mlp, [fsdp_transpose, tensor, tensor_sequence, autoregressive]]
  - [vocab, [tensor, tensor_transpose, tensor_sequence, autoregressive]]
  - [heads, [tensor, tensor_transpose, tensor_sequence, autoregressive]]
  - [q_heads, [tensor, tensor_transpose, tensor_sequence, autoregressive]]
  - [kv_heads, [tensor, tensor_transpose, tensor_sequence, autoregressive]]
  - [embed, [fsdp, fsdp_transpose, sequence, tensor_transpose, expert]]
  - [embed, [fsdp, sequence, tensor_transpose, expert]]
  - [embed, [fsdp, fsdp_transpose, sequence, expert]]
  - [embed, [fsdp, sequence, expert]]
  - [embed_no_exp, [fsdp, fsdp_transpose, sequence, tensor_transpose]]
  - [embed_no_exp, [fsdp, sequence, tensor_transpose]]
  - [embed_no_exp, [fsdp, fsdp_transpose, sequence]]
  - [embed_no_exp, [fsdp, sequence]]
  - [norm, [tensor, tensor_transpose, tensor_sequence]]
  - [layers, stage]
  - [kv, []]
  - [kv_head_dim, []]
  - [cache_batch_prefill, []]
  - [cache_batch, []]
  - [cache_heads, [autoregressive, tensor, tensor_transpose, tensor_sequence]]
  - [cache_heads, [autoregressive, tensor, tensor_sequence]]
  - [cache_kv, []]
  - [cache_sequence, []]
  - [exp, expert]

## Pipeline parallelism
num_layers_per_pipeline_stage: 1  # Layers that a stage runs before passing a microbatch on.
num_pipeline_repeats: -1  # Trips of a microbatch around the stages. -1: as many as the depth needs.
num_pipeline_microbatches: -1  # Pieces of the micro batch; a multiple of the stages. -1: the fewest allowed.
num_layers_in_first_pipeline_stage: -1  # Fewer layers on the first stage, over all repeats. -1: as the others.
num_layers_in_last_pipeline_stage: -1  # The same for the last stage.
pipeline_delay_activation_forwarding: false  # Send activations one iteration late, so that sending overlaps compute. Doubles the bubble.
pipeline_fsdp_ag_once: false  # Gather a stage's weights once per step instead of in every iteration.
scan_pipeline_iterations: true  # Compile one iteration and loop over it.
set_remat_policy_on_pipeline_iterations: true  # Apply remat_policy to each iteration.
set_remat_policy_on_layers_per_stage: false  # Apply remat_policy to each layer within an iteration.

## Compiling and planning
compile_topology: ""  # Hardware to compile, plan or launch for, such as v5e-256, tpu7x-128 or h100-8.
compile_topology_num_slices: -1  # Slices of that hardware; for GPUs, hosts or NVLink domains. -1: one.
compiled_trainstep_file: ""  # train_compile saves the compiled step here, and train loads it.
auto_config: false  # Choose the mesh, remat policy, micro batch, learning rate, warmup, workers and precision for this machine.
auto_config_memory_fraction: 0.82  # Fraction of device memory that a plan may fill.
auto_config_reference_batch: 0  # When positive, auto_config scales the learning rate by sqrt(global batch / this).

## Launch
launch_backend: auto  # xpk, jobset (print a manifest) or slurm. auto: xpk if launch_cluster is set, else jobset.
launch_cluster: ""  # XPK cluster to submit to. Empty: print a JobSet instead.
launch_image: ""  # Container image built from the Dockerfile.
launch_project: ""  # Google Cloud project of the cluster. Empty: gcloud's.
launch_zone: ""  # Its zone. Empty: gcloud's.
launch_max_restarts: 50  # Restarts of a failed or preempted job; each resumes the run.
launch_min_nodes: 0  # Let Slurm start the job on as few as this many nodes, with the same global batch. 0: only on all of compile_topology.
launch_dry_run: false  # Print XPK's workload or Slurm's script without submitting it.
launch_compile: true  # Compile the job first, and refuse one that does not compile or fit, or cannot be compiled here.
launch_grace_seconds: 300  # Time between the warning signal and the kill, in which the run saves.
launch_env: []  # Variables for the job, as NAME=VALUE. They are readable in the manifest.
launch_secrets: []  # Variables that are filled in on the cluster: NAME=SECRET/KEY in a JobSet, NAME=FILE under Slurm.
launch_volumes: []  # In a JobSet, CLAIM:FOLDER mounts a persistent volume claim. For XPK, the names of attached storages.
launch_reservation: ""  # The reservation whose machines a JobSet or a Slurm job takes.
launch_queue: multislice-queue  # The Kueue queue that admits a JobSet; XPK's clusters have this one. Empty: none.
launch_options: []  # Further options for sbatch or xpk, such as --partition=gpu or --priority=high.

## Sweeps, comparisons and forecasts
sweep: {}  # Hyperparameter sweep: a grid {KEY: [VALUES], ...}, or a list of variants [{KEY: VALUE, ...}, ...].
sweep_seeds: 1  # Trials of each variant, with other first weights and another order of the data.
sweep_mixtures: 0  # When positive, try this many weightings of data_mixture, and propose the best for target_tokens.
sweep_trial: -1  # Train only this trial of the sweep, counted from 0, as each job of launch does. -1: all.
mixture_max_epochs: 4.0  # How often the target may repeat a source. A proposed mixture keeps to it, and forecast warns beyond it.
compare_runs: []  # What compare takes as A and B: each a run, or a folder of runs that differ in their seeds.
compare_output_file: ""  # compare writes the difference, its interval and the verdict here, as JSON.
ladder_flops: []  # Compute budgets. forecast trains three sizes of model on each, and fits a scaling law to them.
forecast_results_file: ""  # Instead, a CSV file of finished runs, with the columns parameters, tokens and loss.
forecast_output_file: ""  # forecast writes the target's size, tokens, loss, interval and command here, as JSON.
target_flops: 0.0  # The compute of the run to forecast. Alone, it gets the compute-optimal size.
target_parameters: 0.0  # The parameters of the run to forecast.
target_tokens: 0.0  # The tokens of the run to forecast, or to propose a mixture for. For a mixture, 0 means those of one trial.

## Decoding
prompt: I love to  # Text to continue.
prompts_file: ""  # Prompts to continue instead: one per line, or in a .jsonl file as strings or objects with a prompt.
system_prompt: ""  # The system turn that chat, or decode with use_chat_template, begins with.
max_prefill_predict_length: 64  # Longest prompt. decode emits up to max_target_length minus this, plus one, tokens.
max_new_tokens: -1  # When 0 or more, the length of a completion instead. For eval_prompts, -1 means 64.
decode_sampling_strategy: greedy  # greedy, weighted, nucleus or topk.
decode_sampling_nucleus_p: -1  # nucleus: probability mass to sample from (top-p).
decode_sampling_top_k: 0  # topk: tokens to sample from.
decode_sampling_temperature: 1.0  # Divides the logits before sampling.
decode_seed: 0  # Seeds the sampling.
decode_stop_strings: []  # A completion ends before the first of these.
decode_stream: false  # Print a completion as it is made.
autoregressive_decode_assert: ""  # Fail unless the completion starts with this.
load_from_prefill_dir: false  # Read the prompt's KV cache from prefill_cache_dir instead of computing it.
prefill_cache_dir: ""  # Where the prompt's KV cache is written or read.
hf_model_path: ""  # Compare the logits with those of this Hugging Face model.
quantize_kvcache: false  # Store the KV cache in kv_quant_dtype.
kv_quant_axis: heads_and_dkv  # What shares one scale: dkv (a head) or heads_and_dkv (a token).
kv_quant_dtype: int8  # Type of the quantized KV cache: int8, int4 or fp8.
stack_prefill_result_cache: false  # Keep the prompt's KV cache as one array over all layers.
prefill_cache_axis_order: "1,2,0,3"  # Memory order of the prompt's KV cache; 0 batch, 1 length, 2 heads, 3 channels.
ar_cache_axis_order: "1,2,0,3"  # Memory order of the KV cache in generation. Off a TPU, this default stands for 0,2,1,3.
compute_axis_order: "0,1,2,3"  # Axis order in which cached attention is computed: this or 0,2,1,3.
reshape_q: false  # Widen a single query for the TPU's matrix unit.
use_ragged_attention: false  # Read the KV cache in blocks up to the longest sequence, not to the next power of two.
ragged_block_size: 256  # Length of those blocks.

## Serving
serve_host: 127.0.0.1  # Address that serve binds to.
serve_port: 8000  # Its port. 0: any free one.
serve_api_key: ""  # Bearer token that clients must send. Never logged or saved.
serve_slots: 8  # Requests that are generated together.
serve_max_queue: 256  # Requests that may wait for a slot.
serve_max_body_bytes: 1048576  # Largest request body.
inference_server: MaxtextInterleavedServer  # Kind of server.
enable_model_warmup: false  # Compile for every prompt length before serving.
enable_jax_profiler: false  # Let a profiler attach to the server.
jax_profiler_port: 9999  # Where it attaches.
inference_benchmark_test: false  # Run the microbenchmark in one process, even under a launcher.
inference_microbenchmark_prefill_lengths: "64,128,256,512,1024"  # Prompt lengths to time.
inference_microbenchmark_stages: prefill,generate  # Stages to time.
inference_microbenchmark_loop_iters: 10  # Timed repeats.
inference_microbenchmark_log_file_path: ""  # Write the timings here as JSON.
inference_metadata_file: ""  # JSON file whose content is stored with the timings.

## Inspecting data
batches_file: ""  # inspect_data writes every sequence here, as JSON lines.
audit_output_file: ""  # audit_data writes its findings here, as JSON.
replay_step: -1  # The past step that replay computes again.
replay_output_file: ""  # replay writes that step's loss, documents and gradient norms here, as JSON.
