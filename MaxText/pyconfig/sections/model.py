"""The architecture."""

import math
from typing import Annotated, Literal

from pydantic import Field

from MaxText.errors import Refusal
from MaxText.pyconfig.section import (
    FREE_ON_RESUME,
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
    Trait,
)
from MaxText.pyconfig.sections.preference import WITHOUT_DPO
from MaxText.pyconfig.usage import Condition, only_with

Activation = Literal[
    "linear",
    "linear_plus_one",
    "silu",
    "swish",
    "gelu",
    "gelu_exact",
    "quick_gelu",
    "relu",
    "relu2",
    "sigmoid",
    "tanh",
    "xielu",
]
Reach = Literal["global", "local_sliding", "chunk"]  # Which earlier tokens a layer's attention sees.


def with_mixer(name: str) -> Condition:
    """Returns the condition that some layer has this token mixer."""
    return Condition(f"without {name} in token_mixers")


_ATTENTION = with_mixer("attention")
_DELTA_NET = with_mixer("gated_delta_net")
_KDA = with_mixer("kda")
_MAMBA = with_mixer("mamba2")
_GATED_CONV = with_mixer("gated_conv")
_MLA = only_with("attention_type", "mla")
_NOT_MLA = Condition(
    "with attention_type=mla, which has its own head sizes", lambda keys: keys["attention_type"] != "mla"
)
_GROUPED_HEADS = Condition(
    "with attention_type=mla, which has a key and a value for every query head",
    lambda keys: keys["attention_type"] != "mla" or keys["base_num_kv_heads"] == keys["base_num_query_heads"],
)
_TEMPERATURE = only_with("temperature_tuning", True)
_INDEXER = only_with("use_indexer", True, changes_results=True)
_INDEX_SHARE = only_with("use_index_share", True, changes_results=True)
_LLAMA3 = only_with("rope_type", "llama3.1")
_LONGROPE = only_with("rope_type", "longrope")
_YARN = only_with("rope_type", "yarn")
_NOT_YARN = Condition("with rope_type=yarn, whose base is rope_theta", lambda keys: keys["rope_type"] != "yarn")
_EXTENDED = Condition("without rope_type=yarn or longrope", lambda keys: keys["rope_type"] in ("yarn", "longrope"))
_MOE = Condition("with num_experts=1, which makes the model dense", lambda keys: keys["num_experts"] > 1)
_GROUPED_ROUTING = Condition("without n_routing_groups", lambda keys: keys["n_routing_groups"] > 1)
_NO_SHARED_WIDTH = Condition(
    "with base_shared_mlp_dim, which replaces it", lambda keys: not keys["base_shared_mlp_dim"]
)

# `model/architecture.py` decides these, since the family has a say in them.
OWN_CYCLE = Condition("where the layers follow attention_pattern and token_mixers")
NO_PATTERN = Condition("where attention_pattern, or that of the family, says what each layer sees")
ROTARY = Condition("without rotary positions")
ROPE_IS_ON = Condition("while use_rope is off")
FINE_EXPERTS = Condition("without decoder_block=deepseek, or another whose experts have their own width")
DENSE_WIDTH = Condition("without a dense layer; experts have base_moe_mlp_dim")
FEED_FORWARD = Condition("without an MLP; add none to token_mixers")
TWO_BRANCHES = Condition("while no layer has both a token mixer and an MLP")
SHARING_FAMILY = Condition("without decoder_block=deepseek; base_shared_mlp_dim works in any block")
SHARED_EXPERTS = Condition("without shared experts")
DENSE_MLP = Condition("on routed experts")
STEERED_BIAS = Condition("without routed_bias=true, and a block other than gpt_oss")
ROPE_PROPORTIONS = Condition("without decoder_block=gemma4; see partial_rotary_factor")
# `model/mixers/attention/` decides these.
GLOBAL_LAYER = Condition("without a global layer")
SLIDING_LAYER = Condition("without a local_sliding layer")
ROTARY_SLIDING_LAYER = Condition("without a local_sliding layer that has rotary positions")
CHUNK_LAYER = Condition("without a chunk layer")
QK_NORM = Condition("without a QK norm; see use_qk_norm")
UNROTATED_LAYER = Condition("while every layer has rotary positions; see nope_layer_interval")
# `export/model.py` decides this.
MULTIMODAL = Condition("on a model that is not multimodal")


class ModelKeys(Section):
    """The shape of the transformer."""

    traits = {Trait.GUARDED, Trait.COMPILED}

    decoder_block: str  # A name from `model/families/`.
    global_parameter_scale: Positive
    base_emb_dim: Positive
    base_num_query_heads: Positive
    base_num_kv_heads: Annotated[Positive, _GROUPED_HEADS]
    base_mlp_dim: Annotated[Positive, FEED_FORWARD, DENSE_WIDTH]
    base_num_decoder_layers: Positive
    head_dim: Annotated[Positive, _NOT_MLA]
    global_head_dim: Annotated[Count, _ATTENTION, GLOBAL_LAYER]
    global_num_kv_heads: Annotated[Count, _ATTENTION, GLOBAL_LAYER]
    vocab_size: PositiveOrUnset
    make_vocab_size_divisible_by: Positive
    mlp_activations: Annotated[tuple[Activation, ...], Field(min_length=1), FEED_FORWARD]
    mlp_activations_limit: Annotated[Float, FEED_FORWARD]
    normalization_layer_epsilon: PositiveFloat
    norm_type: Literal["auto", "rms", "layer"]
    norm_position: Literal["auto", "pre", "post", "post_in_attention"]
    scale_embeddings: AutoBool
    embedding_multiplier: PositiveFloat
    residual_multiplier: PositiveFloat
    logits_scaling: PositiveFloat
    zero_centered_gamma: AutoBool
    parallel_residual: Annotated[AutoBool, TWO_BRANCHES]
    single_branch_layers: AutoBool
    fold_query_scale: AutoBool
    query_pre_attn_scalar: Annotated[Count, _ATTENTION]
    init_method_std: NonNegative
    zero_init_output_projections: bool
    dropout_rate: Rate
    attention_dropout_rate: Annotated[Rate, _ATTENTION]
    logits_via_embedding: bool
    normalize_embedding_logits: Annotated[bool, only_with("logits_via_embedding", True)]
    fused_qkv: Annotated[bool, _ATTENTION]
    fused_mlp: Annotated[bool, DENSE_MLP]
    param_scan_axis: Annotated[Count, Field(le=1)]
    use_iota_embed: Annotated[bool, FREE_ON_RESUME]
    attention_type: Annotated[Literal["global", "local_sliding", "chunk", "mla"], _ATTENTION, NO_PATTERN]
    attention_pattern: Annotated[tuple[Reach, ...], _ATTENTION]
    token_mixers: tuple[str, ...]
    inhomogeneous_layer_cycle_interval: Annotated[Positive, OWN_CYCLE]
    nope_layer_interval: Annotated[CountOrUnset, _ATTENTION]
    nope_layers: Annotated[tuple[Count, ...], _ATTENTION]
    sliding_window_size: Annotated[Count, _ATTENTION, SLIDING_LAYER]
    chunk_attn_window_size: Annotated[Count, _ATTENTION, CHUNK_LAYER]
    attention_sink: Annotated[bool, _ATTENTION]
    attention_output_gate: Annotated[AutoBool, _ATTENTION]
    temperature_tuning: Annotated[bool, _ATTENTION, UNROTATED_LAYER]
    temperature_tuning_scale: Annotated[NonNegative, _ATTENTION, _TEMPERATURE, UNROTATED_LAYER]
    temperature_tuning_interval: Annotated[Positive, _ATTENTION, _TEMPERATURE, UNROTATED_LAYER]
    temperature_tuning_layers: Annotated[Literal["auto", "unrotated", "all"], _ATTENTION, _TEMPERATURE]
    attn_logits_soft_cap: Annotated[NonNegative, _ATTENTION]
    final_logits_soft_cap: NonNegative
    use_post_attn_norm: bool
    use_post_ffw_norm: Annotated[bool, FEED_FORWARD]
    use_qk_norm: Annotated[AutoBool, _ATTENTION]
    qk_norm_type: Annotated[Literal["auto", "head", "all_heads", "weightless"], _ATTENTION, QK_NORM]
    use_value_norm: Annotated[AutoBool, _ATTENTION]
    clip_qkv: Annotated[NonNegative, _ATTENTION]
    share_kv_projections: Annotated[bool, _ATTENTION, GLOBAL_LAYER]
    num_kv_shared_layers: Annotated[Count, _ATTENTION]
    use_double_wide_mlp: Annotated[bool, only_with("num_kv_shared_layers")]
    hidden_size_per_layer_input: Count
    vocab_size_per_layer_input: Annotated[Count, only_with("hidden_size_per_layer_input")]
    attention_bias: Annotated[AutoBool, _ATTENTION]
    attention_output_bias: Annotated[AutoBool, _ATTENTION]
    mlp_bias: Annotated[AutoBool, DENSE_MLP]
    q_lora_rank: Annotated[Count, _ATTENTION, _MLA]
    kv_lora_rank: Annotated[Positive, _ATTENTION, _MLA]
    qk_nope_head_dim: Annotated[Positive, _ATTENTION, _MLA]
    qk_rope_head_dim: Annotated[Positive, _ATTENTION, _MLA]
    v_head_dim: Annotated[Positive, _ATTENTION, _MLA]
    use_indexer: Annotated[bool, _ATTENTION]
    indexer_n_heads: Annotated[Positive, _ATTENTION, _INDEXER]
    indexer_head_dim: Annotated[Positive, _ATTENTION, _INDEXER]
    indexer_topk: Annotated[Positive, _ATTENTION, _INDEXER]
    indexer_rope_interleave: Annotated[bool, _ATTENTION, _INDEXER, ROTARY]
    indexer_loss_scaling_factor: Annotated[NonNegative, _ATTENTION, _INDEXER]
    indexer_sparse_training: Annotated[bool, _ATTENTION, _INDEXER, only_with("indexer_loss_scaling_factor")]
    use_index_share: Annotated[bool, _ATTENTION, _INDEXER]
    index_share_pattern: Annotated[str, Field(pattern="^F[FS]*$"), _ATTENTION, _INDEXER, _INDEX_SHARE]
    gdn_num_key_heads: Annotated[Positive, _DELTA_NET]
    gdn_num_value_heads: Annotated[Positive, _DELTA_NET]
    gdn_key_head_dim: Annotated[Positive, _DELTA_NET]
    gdn_value_head_dim: Annotated[Positive, _DELTA_NET]
    gdn_conv_kernel_dim: Annotated[Positive, _DELTA_NET]
    gdn_chunk_size: Annotated[Positive, FREE_ON_RESUME, _DELTA_NET]
    gdn_negative_eigenvalues: Annotated[AutoBool, _DELTA_NET]
    gdn_norm_epsilon: Annotated[PositiveFloat | Literal["auto"], _DELTA_NET]
    kda_num_heads: Annotated[Positive, _KDA]
    kda_head_dim: Annotated[Positive, _KDA]
    kda_conv_kernel_dim: Annotated[Positive, _KDA]
    mamba_num_heads: Annotated[Positive, _MAMBA]
    mamba_head_dim: Annotated[Positive, _MAMBA]
    mamba_num_groups: Annotated[Positive, _MAMBA]
    mamba_state_dim: Annotated[Positive, _MAMBA]
    mamba_conv_kernel_dim: Annotated[Positive, _MAMBA]
    mamba_conv_bias: Annotated[bool, _MAMBA]
    mamba_proj_bias: Annotated[bool, _MAMBA]
    mamba_time_step_limit: Annotated[tuple[NonNegative, ...], Field(max_length=2), _MAMBA]
    gated_conv_kernel_dim: Annotated[Positive, _GATED_CONV]
    gated_conv_bias: Annotated[bool, _GATED_CONV]
    mtp_num_layers: Annotated[Count, WITHOUT_DPO]
    mtp_loss_scaling_factor: Annotated[NonNegative, only_with("mtp_num_layers")]

    def check(self) -> None:
        if self.global_parameter_scale.bit_count() != 1:
            raise Refusal(f"global_parameter_scale={self.global_parameter_scale} is not a power of two.")


class PositionKeys(Section):
    """Positional embeddings, and RoPE with its scalings."""

    traits = {Trait.GUARDED, Trait.COMPILED}

    use_untrainable_positional_embedding: bool
    trainable_position_size: CountOrUnset
    use_rope: AutoBool
    rope_type: Annotated[Literal["default", "llama3.1", "yarn", "longrope"], ROTARY]
    rope_min_timescale: Annotated[PositiveFloat, ROTARY, _NOT_YARN]
    rope_max_timescale: Annotated[PositiveFloat, ROTARY, _NOT_YARN]
    local_rope_max_timescale: Annotated[Float, _ATTENTION, ROTARY_SLIDING_LAYER]
    partial_rotary_factor: Annotated[Share, ROPE_IS_ON]
    global_rope_proportion: Annotated[Share, ROTARY, ROPE_PROPORTIONS]
    local_rope_proportion: Annotated[Share, ROPE_PROPORTIONS, ROTARY_SLIDING_LAYER]
    rope_linear_scaling_factor: Annotated[PositiveFloat, ROTARY]
    llama3_rope_factor: Annotated[PositiveFloat, ROTARY, _LLAMA3]
    llama3_rope_low_freq_factor: Annotated[PositiveFloat, ROTARY, _LLAMA3]
    llama3_rope_high_freq_factor: Annotated[PositiveFloat, ROTARY, _LLAMA3]
    llama3_rope_original_seq_len: Annotated[Positive, ROTARY, _LLAMA3]
    original_seq_len: Annotated[Positive, ROTARY, _EXTENDED]
    rope_theta: Annotated[NonNegative, ROTARY, _YARN]
    rope_factor: Annotated[PositiveFloat, ROTARY, _EXTENDED]
    beta_fast: Annotated[PositiveFloat, ROTARY, _YARN]
    beta_slow: Annotated[PositiveFloat, ROTARY, _YARN]
    mscale: Annotated[NonNegative, ROTARY, _EXTENDED]
    rope_truncate: Annotated[bool, ROTARY, _YARN]
    rope_interleave: Annotated[bool, ROTARY, _YARN]
    longrope_short_factor: Annotated[tuple[PositiveFloat, ...], ROTARY, _LONGROPE]
    longrope_long_factor: Annotated[tuple[PositiveFloat, ...], ROTARY, _LONGROPE]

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
    conditions = (_MOE,)
    hints = {"megablox": "a TPU has no other fast kernel for the experts; grouped_matmul names the plain ones"}

    num_experts: Positive
    num_experts_per_tok: Positive
    megablox: Annotated[bool, FREE_ON_RESUME]
    sparse_matmul: Annotated[bool, FREE_ON_RESUME]
    capacity_factor: Float
    use_random_routing: bool
    load_balance_loss_weight: NonNegative
    base_moe_mlp_dim: Annotated[Positive, FINE_EXPERTS]
    moe_latent_dim: Count
    first_num_dense_layers: Count
    interleave_moe_layer_step: Positive
    mlp_only_layers: tuple[Count, ...]
    shared_experts: Annotated[Count, _NO_SHARED_WIDTH, SHARING_FAMILY]
    base_shared_mlp_dim: Count
    shared_expert_gate: Annotated[AutoBool, SHARED_EXPERTS]
    routed_mlp_bias: AutoBool
    routed_weight_on_input: AutoBool
    router_logit_bias: AutoBool
    routed_scaling_factor: NonNegative
    routed_score_func: Literal["", "softmax", "sigmoid"]
    routed_bias: bool
    routed_bias_update_rate: Annotated[NonNegative, STEERED_BIAS]
    norm_topk_prob: AutoBool
    n_routing_groups: PositiveOrUnset
    topk_routing_group: Annotated[PositiveOrUnset, _GROUPED_ROUTING]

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
    export_towers: Annotated[bool, MULTIMODAL]
    average_checkpoints: tuple[str, ...]
