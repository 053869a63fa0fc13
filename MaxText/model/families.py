"""Turns the model keys into a `ModelSpec`. The only reader of `decoder_block`."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

from MaxText.errors import Refusal
from MaxText.model.feed_forward_specs import mlp_spec, moe_spec
from MaxText.model.idle_keys import FamilyTraits, announce_idle_keys
from MaxText.model.mixer_specs import MixerMakers, mixer_spec, must_scale_queries
from MaxText.model.pattern import LayerKind, group_layers, is_rotary, layer_kinds
from MaxText.model.spec import BlockSpec, GroupSpec, ModelSpec, NormSpec
from MaxText.pyconfig.sections.model import ExpertKeys, ModelKeys, PositionKeys, Reach


@dataclasses.dataclass(frozen=True)
class Family:
    """What sets a family apart from Llama."""

    auto: dict[str, Any] = dataclasses.field(default_factory=dict)  # What `auto` means, by key.
    residual: Literal["sequential", "parallel", "parallel_shared_norm"] = "sequential"
    attention_pattern: tuple[Reach, ...] = ()
    counts_pairs: bool = False  # Its depth counts pairs of layers.
    chunks_rotary_layers: bool = False
    attention_interval: int = 0  # When positive, all but the last of so many layers are Gated DeltaNet.
    fine_experts: bool = False  # Experts have a width of their own.
    shares_experts: bool = False
    routed_score_func: str = ""
    stored_names: dict[str, str] = dataclasses.field(default_factory=dict)  # MaxText's, where not as in Llama.


# What `auto` means in Llama. `_settled` has the keys for which it depends on other keys.
_LLAMA_AUTO = {
    "norm_type": "rms",
    "norm_position": "pre",
    "zero_centered_gamma": False,
    "scale_embeddings": False,
    "attention_bias": False,
    "attention_output_gate": False,
    "mlp_bias": False,
    "use_rope": True,
    "use_qk_norm": False,
    "qk_norm_type": "head",
    "fold_query_scale": True,
    "shared_expert_gate": False,
    "routed_mlp_bias": False,
    "routed_weight_on_input": False,
    "router_logit_bias": False,
}
_UNFOLDED = {"fold_query_scale": False}
_QK_NORM = {"use_qk_norm": True}
_GPT2 = _UNFOLDED | {"norm_type": "layer", "attention_bias": True, "mlp_bias": True, "use_rope": False}
_OLMO = _QK_NORM | {"qk_norm_type": "all_heads", "norm_position": "post"}

_ATTENTION_NORM = {"pre_self_attention_layer_norm": "pre_self_attention_norm"}
_GEMMA_NAMES = _ATTENTION_NORM | {"post_self_attention_layer_norm": "pre_ffw_norm"}
_GPT3_NAMES = _ATTENTION_NORM | {"post_self_attention_layer_norm": "mlp/mlp_layer_norm"}
_DEEPSEEK_NAMES = {"MoeBlock_0": "DeepSeekMoeBlock_0/MoeBlock_0", "shared_experts": "DeepSeekMoeBlock_0/shared_experts"}


def _local_then_global(local_layers: int) -> tuple[Reach, ...]:
    local: tuple[Reach, ...] = ("local_sliding",)
    return (*local * local_layers, "global")


FAMILIES = {
    "default": Family(residual="parallel_shared_norm", stored_names=_ATTENTION_NORM),
    "llama2": Family(),
    "mistral": Family(),
    "mixtral": Family(),
    "gemma": Family(stored_names=_GEMMA_NAMES),
    "gemma2": Family(attention_pattern=_local_then_global(1), counts_pairs=True, stored_names=_GEMMA_NAMES),
    "gemma3": Family(
        _QK_NORM | {"zero_centered_gamma": True, "scale_embeddings": True}, attention_pattern=_local_then_global(5)
    ),
    "gpt2": Family(_GPT2),
    "gpt3": Family(_GPT2 | {"zero_centered_gamma": True}, stored_names=_GPT3_NAMES),
    "gpt_neox": Family(_GPT2 | {"use_rope": True}, residual="parallel"),
    "gpt_oss": Family(
        _UNFOLDED | {"attention_bias": True, "routed_mlp_bias": True, "router_logit_bias": True},
        attention_pattern=_local_then_global(1),
        fine_experts=True,
    ),
    "qwen2": Family(_UNFOLDED | {"attention_bias": True, "attention_output_bias": False}),
    "qwen3": Family(_QK_NORM),
    "qwen3_moe": Family(_QK_NORM, fine_experts=True),
    "qwen3_next": Family(
        _QK_NORM | {"zero_centered_gamma": True, "attention_output_gate": True, "shared_expert_gate": True},
        attention_interval=4,
        fine_experts=True,
        shares_experts=True,
    ),
    "olmo2": Family(_OLMO),
    "olmo3": Family(_OLMO, attention_pattern=_local_then_global(3)),
    "phi3": Family(_UNFOLDED),
    "smollm3": Family(_UNFOLDED),
    "deepseek": Family(fine_experts=True, shares_experts=True, stored_names=_DEEPSEEK_NAMES),
    "glm4_moe": Family(
        _UNFOLDED | {"attention_output_bias": False},
        fine_experts=True,
        shares_experts=True,
        routed_score_func="sigmoid",
    ),
    "llama4": Family(
        _UNFOLDED | {"qk_norm_type": "weightless", "routed_weight_on_input": True, "norm_topk_prob": False},
        chunks_rotary_layers=True,
        fine_experts=True,
        shares_experts=True,
        routed_score_func="sigmoid",
    ),
}


class _Sizes(NamedTuple):
    """The sizes that `global_parameter_scale` gives."""

    hidden_scale: int  # Multiplies the heads and the feed-forward widths.
    embed: int
    depth: int  # In single layers, also where the keys count pairs.


class _Keys(NamedTuple):
    """The keys of an architecture."""

    model: ModelKeys
    positions: PositionKeys
    experts: ExpertKeys


def model_spec(
    keys: ModelKeys,
    positions: PositionKeys,
    experts: ExpertKeys,
    plugged_in: MixerMakers | None = None,
    warns: bool = True,
) -> ModelSpec:
    """Returns the architecture that the keys describe. Refuses keys that contradict each other."""
    if keys.vocab_size == -1:
        raise Refusal("vocab_size=-1 takes the tokenizer's size, but none is named. Set tokenizer_path or vocab_size.")
    given = keys.model_dump() | positions.model_dump() | experts.model_dump()
    family = FAMILIES[keys.decoder_block]
    sizes = _scaled_sizes(keys, family)
    settled = _settled(_Keys(keys, positions, experts), family, sizes.depth)
    keys = settled.model
    scales_logits = keys.logits_via_embedding and keys.normalize_embedding_logits
    spec = ModelSpec(
        vocab_size=keys.vocab_size,
        embed=sizes.embed,
        groups=tuple(_groups(settled, family, sizes, plugged_in or {})),
        norm=NormSpec(keys.normalization_layer_epsilon, keys.norm_type == "layer", bool(keys.zero_centered_gamma)),
        tied_head=keys.logits_via_embedding,
        embedding_scale=sizes.embed**0.5 if keys.scale_embeddings else 1.0,
        logits_scale=sizes.embed**-0.5 if scales_logits else 1.0,
        logits_soft_cap=keys.final_logits_soft_cap,
        dropout_rate=keys.dropout_rate,
        vocab_multiple=keys.make_vocab_size_divisible_by,
        learned_positions=max(positions.trainable_position_size, 0),
        sinusoidal_positions=positions.use_untrainable_positional_embedding,
        init_std=keys.init_method_std,
        zero_branch_ends=keys.zero_init_output_projections,
        mtp_depths=keys.mtp_num_layers,
        mtp_weight=keys.mtp_loss_scaling_factor,
        stored_names=tuple(family.stored_names.items()),
    )
    if spec.zero_branch_ends and any(block.post_attention_norm or block.post_mlp_norm for block in spec.blocks):
        raise Refusal(
            "zero_init_output_projections=true, but a norm follows each branch, and its gradient at zero is huge. "
            "Leave it out."
        )
    if warns:
        has_pattern = bool(family.attention_pattern)
        traits = FamilyTraits(family.fine_experts, family.shares_experts, has_pattern, family.attention_interval > 0)
        announce_idle_keys(given, spec, traits)
    return spec


def _scaled_sizes(keys: ModelKeys, family: Family) -> _Sizes:
    """Each doubling goes to the hidden sizes, then to the width, then to the depth, in turn."""
    doublings = keys.global_parameter_scale.bit_length() - 1
    return _Sizes(
        hidden_scale=2 ** ((doublings + 2) // 3),
        embed=keys.base_emb_dim * 2 ** ((doublings + 1) // 3),
        depth=keys.base_num_decoder_layers * 2 ** (doublings // 3) * (2 if family.counts_pairs else 1),
    )


def _settled(given: _Keys, family: Family, depth: int) -> _Keys:
    """Returns the keys with the family's choice in place of each that is `auto` or empty."""
    auto = _LLAMA_AUTO | family.auto
    keys = _with_auto(given.model, auto)
    if given.model.fold_query_scale == "auto" and must_scale_queries(keys):
        keys = keys.model_copy(update=_UNFOLDED)
    keys = _with_auto(keys, {"attention_output_bias": keys.attention_bias})
    for name in ("token_mixers", "attention_pattern"):
        if len(entries := getattr(keys, name)) > depth and set(entries) != {"attention"}:
            raise Refusal(f"{name} has {len(entries)} entries, but the model has only {depth} layers. Shorten it.")
    patterns = {"token_mixers": _token_mixers(keys, family), "attention_pattern": _reaches(keys, family, depth)}
    keys = keys.model_copy(update=patterns)
    _check_windows(keys, given.model)

    score = given.experts.routed_score_func or family.routed_score_func
    experts = given.experts.model_copy(update={"routed_score_func": score})
    experts = _with_auto(experts, {"norm_topk_prob": score != "softmax"} | auto)
    if keys.decoder_block == "gpt_oss":
        keys, experts = _as_gpt_oss_means_them(keys, experts)
    return _Keys(keys, _with_auto(given.positions, auto), experts)


def _with_auto(section: Any, meanings: dict[str, Any]) -> Any:
    return section.model_copy(
        update={key: value for key, value in meanings.items() if getattr(section, key, None) == "auto"}
    )


def _as_gpt_oss_means_them(keys: ModelKeys, experts: ExpertKeys) -> tuple[ModelKeys, ExpertKeys]:
    """MaxText's block for gpt-oss has activations of its own, and learns the bias that `routed_bias` asks for."""
    if keys.mlp_activations in (("silu", "linear"), ("sigmoid", "linear")):
        keys = keys.model_copy(update={"mlp_activations": ("quick_gelu", "linear_plus_one")})
    if experts.routed_bias:
        experts = experts.model_copy(update={"routed_bias": False, "router_logit_bias": True})
    return keys, experts


def _token_mixers(keys: ModelKeys, family: Family) -> tuple[str, ...]:
    if keys.token_mixers or not family.attention_interval:
        return keys.token_mixers or ("attention",)
    asked = keys.inhomogeneous_layer_cycle_interval
    interval = asked if asked > 1 else family.attention_interval
    return ("gated_delta_net",) * (interval - 1) + ("attention",)


def _reaches(keys: ModelKeys, family: Family, depth: int) -> tuple[Reach, ...]:
    """Returns the pattern of attention that repeats through the layers."""
    if pattern := keys.attention_pattern or family.attention_pattern:
        return pattern
    if keys.attention_type in ("local_sliding", "chunk"):
        return (keys.attention_type,)
    if family.chunks_rotary_layers and keys.chunk_attn_window_size:
        return tuple("chunk" if is_rotary(keys, layer) else "global" for layer in range(depth))
    if keys.attention_type == "mla" and keys.sliding_window_size:
        return ("local_sliding",)
    if keys.attention_type == "mla" and keys.chunk_attn_window_size:
        return ("chunk",)
    return ("global",)


def _check_windows(keys: ModelKeys, given: ModelKeys) -> None:
    for reach, key in (("local_sliding", "sliding_window_size"), ("chunk", "chunk_attn_window_size")):
        size = getattr(keys, key)
        if reach in keys.attention_pattern and not size:
            layers = reach.removesuffix("_sliding")
            raise Refusal(f"The model has {layers} attention layers, but {key}=0. Give them a window.")
        if size and keys.attention_pattern == ("global",) and not given.attention_pattern:
            raise Refusal(
                f"{key}={size} does not apply to attention_type=global. "
                f"Set attention_type={reach}, or name the layers in attention_pattern."
            )


def _groups(keys: _Keys, family: Family, sizes: _Sizes, plugged_in: MixerMakers) -> list[GroupSpec]:
    """Returns the leading dense layers, then the others. The groups' names are MaxText's."""
    experts = keys.experts
    blocks_per_layer = 2 if family.counts_pairs else 1
    prefix = experts.first_num_dense_layers * blocks_per_layer if experts.num_experts > 1 else 0
    if prefix >= sizes.depth:
        raise Refusal(
            f"first_num_dense_layers={experts.first_num_dense_layers} leaves none of the "
            f"{sizes.depth // blocks_per_layer} layers for experts. Lower it."
        )
    kinds = layer_kinds(keys.model, experts, sizes.depth, prefix)
    block_of = functools.cache(functools.partial(_block, keys, family, sizes, plugged_in))
    suffixes = _fixed_suffixes(keys.model, family, plugged_in)
    layers = range(sizes.depth)
    name = "moe_layers" if experts.num_experts > 1 and (prefix or family.fine_experts) else "layers"
    return [
        *group_layers("dense_layers", kinds, layers[:prefix], block_of, suffixes),
        *group_layers(name, kinds, layers[prefix:], block_of, suffixes),
    ]


def _fixed_suffixes(keys: ModelKeys, family: Family, plugged_in: MixerMakers) -> list[str]:
    """Returns the suffixes of a pattern that checkpoints hold whole, even where a shorter one would do."""
    if any(name in plugged_in for name in keys.token_mixers):
        period = math.lcm(len(keys.token_mixers), 2 if family.counts_pairs else 1)
        return [f"_{place}" for place in range(period)]
    return ["_local", "_global"] if family.counts_pairs else []


def _block(keys: _Keys, family: Family, sizes: _Sizes, plugged_in: MixerMakers, kind: LayerKind) -> BlockSpec:
    model, positions, experts = keys
    residual = family.residual
    if model.parallel_residual is False:
        residual = "sequential"
    elif model.parallel_residual is True and residual == "sequential":
        residual = "parallel"
    block = BlockSpec(
        mixer=mixer_spec(kind, model, positions, plugged_in, sizes.embed, sizes.hidden_scale),
        mlp=mlp_spec(model, model.base_mlp_dim * sizes.hidden_scale),
        pre_norms=model.norm_position == "pre",
        post_attention_norm=model.use_post_attn_norm or model.norm_position == "post",
        post_mlp_norm=model.use_post_ffw_norm or model.norm_position == "post",
        residual=residual,
    )
    if not kind.has_experts:
        return block

    width = experts.base_moe_mlp_dim if family.fine_experts else model.base_mlp_dim
    shared_width = experts.base_shared_mlp_dim or (width * experts.shared_experts if family.shares_experts else 0)
    return dataclasses.replace(
        block,
        moe=moe_spec(model, experts, width * sizes.hidden_scale),
        mlp=mlp_spec(model, shared_width * sizes.hidden_scale) if shared_width else None,
        gates_shared_experts=bool(shared_width and experts.shared_expert_gate),
    )
