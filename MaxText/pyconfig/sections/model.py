"""The architecture."""

import math
from typing import Annotated, Literal

from pydantic import Field

from MaxText.errors import Refusal
from MaxText.pyconfig.section import (
    AutoBool,
    Count,
    CountOrUnset,
    Float,
    NonNegative,
    Positive,
    PositiveFloat,
    PositiveOrUnset,
    Rate,
    Section,
    Share,
)
from MaxText.pyconfig.traits import FREE_ON_RESUME, Trait

Activation = Literal[
    "linear", "linear_plus_one", "silu", "swish", "gelu", "gelu_exact", "quick_gelu", "relu", "relu2", "sigmoid", "tanh"
]
Reach = Literal["global", "local_sliding", "chunk"]  # Which earlier tokens a layer's attention sees.


class ModelKeys(Section):
    """The shape of the transformer."""

    traits = {Trait.GUARDED, Trait.COMPILED}

    decoder_block: Literal[
        "default", "llama2", "mistral", "mixtral", "gemma", "gemma2", "gpt2", "gpt3", "gpt_neox", "qwen3", "deepseek",
        "qwen2", "qwen3_moe", "qwen3_next", "olmo2", "olmo3", "phi3", "smollm3", "glm4_moe", "gemma3", "gpt_oss",
        "llama4",
    ]  # fmt: skip
    global_parameter_scale: Positive
    base_emb_dim: Positive
    base_num_query_heads: Positive
    base_num_kv_heads: Positive
    base_mlp_dim: Positive
    base_num_decoder_layers: Positive
    head_dim: Positive
    vocab_size: PositiveOrUnset
    make_vocab_size_divisible_by: Positive
    mlp_activations: Annotated[tuple[Activation, ...], Field(min_length=1)]
    mlp_activations_limit: Float
    normalization_layer_epsilon: PositiveFloat
    norm_type: Literal["auto", "rms", "layer"]
    norm_position: Literal["auto", "pre", "post"]
    scale_embeddings: AutoBool
    zero_centered_gamma: AutoBool
    parallel_residual: AutoBool
    fold_query_scale: AutoBool
    query_pre_attn_scalar: Count
    init_method_std: NonNegative
    zero_init_output_projections: bool
    dropout_rate: Rate
    attention_dropout_rate: Rate
    logits_via_embedding: bool
    normalize_embedding_logits: bool
    fused_qkv: bool
    fused_mlp: bool
    param_scan_axis: Annotated[Count, Field(le=1)]
    use_iota_embed: Annotated[bool, FREE_ON_RESUME]
    attention_type: Literal["global", "local_sliding", "chunk", "mla"]
    attention_pattern: tuple[Reach, ...]
    token_mixers: tuple[str, ...]
    inhomogeneous_layer_cycle_interval: Positive
    nope_layer_interval: CountOrUnset
    nope_layers: tuple[Count, ...]
    sliding_window_size: Count
    chunk_attn_window_size: Count
    attention_sink: bool
    attention_output_gate: AutoBool
    temperature_tuning: bool
    temperature_tuning_scale: NonNegative
    temperature_tuning_interval: Positive
    attn_logits_soft_cap: NonNegative
    final_logits_soft_cap: NonNegative
    use_post_attn_norm: bool
    use_post_ffw_norm: bool
    use_qk_norm: AutoBool
    qk_norm_type: Literal["auto", "head", "all_heads", "weightless"]
    attention_bias: AutoBool
    attention_output_bias: AutoBool
    mlp_bias: AutoBool
    q_lora_rank: Count
    kv_lora_rank: Positive
    qk_nope_head_dim: Positive
    qk_rope_head_dim: Positive
    v_head_dim: Positive
    gdn_num_key_heads: Positive
    gdn_num_value_heads: Positive
    gdn_key_head_dim: Positive
    gdn_value_head_dim: Positive
    gdn_conv_kernel_dim: Positive
    gdn_chunk_size: Annotated[Positive, FREE_ON_RESUME]
    mtp_num_layers: Count
    mtp_loss_scaling_factor: NonNegative

    def check(self) -> None:
        if self.global_parameter_scale.bit_count() != 1:
            raise Refusal(f"global_parameter_scale={self.global_parameter_scale} is not a power of two.")
        if self.base_num_query_heads % self.base_num_kv_heads and self.attention_type != "mla":
            raise Refusal(
                f"base_num_kv_heads={self.base_num_kv_heads} does not divide "
                f"base_num_query_heads={self.base_num_query_heads}. Set it to a divisor."
            )


class PositionKeys(Section):
    """Positional embeddings, and RoPE with its scalings."""

    traits = {Trait.GUARDED, Trait.COMPILED}

    use_untrainable_positional_embedding: bool
    trainable_position_size: CountOrUnset
    use_rope: AutoBool
    rope_type: Literal["default", "llama3.1", "yarn", "longrope"]
    rope_min_timescale: PositiveFloat
    rope_max_timescale: PositiveFloat
    local_rope_max_timescale: Float
    partial_rotary_factor: Share
    rope_linear_scaling_factor: PositiveFloat
    llama3_rope_factor: PositiveFloat
    llama3_rope_low_freq_factor: PositiveFloat
    llama3_rope_high_freq_factor: PositiveFloat
    llama3_rope_original_seq_len: Positive
    original_seq_len: Positive
    rope_theta: NonNegative
    rope_factor: PositiveFloat
    beta_fast: PositiveFloat
    beta_slow: PositiveFloat
    mscale: NonNegative
    rope_truncate: bool
    rope_interleave: bool
    longrope_short_factor: tuple[PositiveFloat, ...]
    longrope_long_factor: tuple[PositiveFloat, ...]

    def check(self) -> None:
        if self.llama3_rope_high_freq_factor < self.llama3_rope_low_freq_factor:
            raise Refusal("llama3_rope_high_freq_factor should not be below llama3_rope_low_freq_factor.")
        if self.rope_type == "yarn" and self.rope_theta <= 1:
            raise Refusal(f"rope_type=yarn takes its base from rope_theta={self.rope_theta}. Set it above 1.")
        if self.rope_type == "longrope" and self.original_seq_len == 1:
            raise Refusal("rope_type=longrope needs the context before extension. Set original_seq_len above 1.")


class ExpertKeys(Section):
    """Mixture-of-experts layers and their router."""

    traits = {Trait.GUARDED, Trait.COMPILED}
    hints = {"megablox": "a TPU has no other fast kernel for the experts; grouped_matmul names the plain ones"}

    num_experts: Positive
    num_experts_per_tok: Positive
    megablox: Annotated[bool, FREE_ON_RESUME]
    sparse_matmul: Annotated[bool, FREE_ON_RESUME]
    capacity_factor: Float
    use_random_routing: bool
    load_balance_loss_weight: NonNegative
    base_moe_mlp_dim: Positive
    first_num_dense_layers: Count
    interleave_moe_layer_step: Positive
    mlp_only_layers: tuple[Count, ...]
    shared_experts: Count
    base_shared_mlp_dim: Count
    shared_expert_gate: AutoBool
    routed_mlp_bias: AutoBool
    routed_weight_on_input: AutoBool
    router_logit_bias: AutoBool
    routed_scaling_factor: NonNegative
    routed_score_func: Literal["", "softmax", "sigmoid"]
    routed_bias: bool
    routed_bias_update_rate: NonNegative
    norm_topk_prob: AutoBool
    n_routing_groups: PositiveOrUnset
    topk_routing_group: PositiveOrUnset

    def check(self) -> None:
        experts = self.num_experts
        top_k = self.num_experts_per_tok
        groups = self.n_routing_groups
        if experts == 1:
            return
        if top_k > experts:
            raise Refusal(f"num_experts_per_tok={top_k} is more than num_experts={experts}. Lower it.")
        if groups <= 1:
            return
        if experts % groups:
            raise Refusal(f"n_routing_groups={groups} does not divide num_experts={experts}. Set a divisor, or -1.")
        fewest_groups = math.ceil(top_k / (experts // groups))
        if not fewest_groups <= self.topk_routing_group <= groups:
            raise Refusal(
                f"topk_routing_group={self.topk_routing_group} should lie between {fewest_groups}, which leaves "
                f"num_experts_per_tok={top_k} experts to choose from, and n_routing_groups={groups}."
            )


class ExportKeys(Section):
    """How trained weights are written for other programs."""

    force_unroll: bool
    export_path: str
    average_checkpoints: tuple[str, ...]
