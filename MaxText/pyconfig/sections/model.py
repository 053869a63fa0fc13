"""The architecture."""

from typing import Annotated, Literal

from pydantic import Field

from MaxText.errors import Refusal
from MaxText.pyconfig.section import (
    Count,
    CountOrUnset,
    Float,
    NonNegative,
    Positive,
    PositiveFloat,
    Rate,
    Section,
    Share,
    unbuilt,
)

Activation = Literal["linear", "silu", "swish", "gelu", "gelu_exact", "relu", "sigmoid", "tanh"]


class ModelKeys(Section):
    decoder_block: Literal["llama2"]
    global_parameter_scale: Positive
    base_emb_dim: Positive
    base_num_query_heads: Positive
    base_num_kv_heads: Positive
    base_mlp_dim: Positive
    base_num_decoder_layers: Positive
    head_dim: Positive
    vocab_size: Positive
    make_vocab_size_divisible_by: Positive
    mlp_activations: Annotated[tuple[Activation, ...], Field(min_length=1)]
    normalization_layer_epsilon: PositiveFloat
    dropout_rate: Rate
    logits_via_embedding: bool
    normalize_embedding_logits: bool
    fused_qkv: bool
    fused_mlp: bool
    param_scan_axis: Annotated[Count, Field(le=1)]
    use_iota_embed: bool
    attention_type: Literal["global", "local_sliding", "mla"]
    sliding_window_size: Count
    attn_logits_soft_cap: NonNegative
    final_logits_soft_cap: NonNegative
    use_post_attn_norm: bool
    use_post_ffw_norm: bool
    use_qk_norm: bool
    attention_bias: bool
    mlp_bias: bool
    q_lora_rank: Count
    kv_lora_rank: Positive
    qk_nope_head_dim: Positive
    qk_rope_head_dim: Positive
    v_head_dim: Positive
    mtp_num_layers: Count
    mtp_loss_scaling_factor: NonNegative

    refused = unbuilt(
        "make_vocab_size_divisible_by attention_type sliding_window_size attn_logits_soft_cap "
        "final_logits_soft_cap use_post_attn_norm use_post_ffw_norm use_qk_norm attention_bias mlp_bias "
        "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim mtp_num_layers "
        "mtp_loss_scaling_factor"
    )

    def check(self) -> None:
        if self.global_parameter_scale.bit_count() != 1:
            raise Refusal(f"global_parameter_scale={self.global_parameter_scale} is not a power of two.")
        if self.base_num_query_heads % self.base_num_kv_heads:
            raise Refusal(
                f"base_num_kv_heads={self.base_num_kv_heads} does not divide "
                f"base_num_query_heads={self.base_num_query_heads}. Set it to a divisor."
            )


class PositionKeys(Section):
    use_untrainable_positional_embedding: bool
    trainable_position_size: CountOrUnset
    rope_type: Literal["default", "llama3.1", "yarn"]
    rope_min_timescale: PositiveFloat
    rope_max_timescale: PositiveFloat
    partial_rotary_factor: Share
    rope_linear_scaling_factor: PositiveFloat
    original_seq_len: Positive
    rope_theta: NonNegative
    rope_factor: PositiveFloat
    beta_fast: PositiveFloat
    beta_slow: PositiveFloat
    mscale: NonNegative

    refused = unbuilt(
        "use_untrainable_positional_embedding trainable_position_size rope_type partial_rotary_factor "
        "rope_linear_scaling_factor original_seq_len rope_theta rope_factor beta_fast beta_slow mscale"
    )


class ExpertKeys(Section):
    num_experts: Positive
    num_experts_per_tok: Positive
    megablox: bool
    sparse_matmul: bool
    capacity_factor: Float
    load_balance_loss_weight: NonNegative
    base_moe_mlp_dim: Positive
    first_num_dense_layers: Count
    shared_experts: Count
    routed_scaling_factor: NonNegative
    routed_score_func: Literal["", "softmax", "sigmoid"]
    routed_bias: bool

    refused = unbuilt(
        "num_experts num_experts_per_tok megablox sparse_matmul capacity_factor load_balance_loss_weight "
        "base_moe_mlp_dim first_num_dense_layers shared_experts routed_scaling_factor routed_score_func "
        "routed_bias"
    )


class ExportKeys(Section):
    force_unroll: bool
    export_path: str

    refused = unbuilt("force_unroll export_path")
