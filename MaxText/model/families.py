"""Turns the model keys into a `ModelSpec`. The only reader of `decoder_block`."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from MaxText.errors import Refusal
from MaxText.model.idle_keys import announce_idle_keys
from MaxText.model.pattern import Pattern, repeat_pattern
from MaxText.model.rope import rope_spec
from MaxText.model.spec import (
    AttentionSpec,
    BlockSpec,
    GroupSpec,
    LatentSpec,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    NormSpec,
    PluggedInSpec,
)
from MaxText.model.user_mixer import Mixer
from MaxText.pyconfig.section import AutoBool
from MaxText.pyconfig.sections.model import ExpertKeys, ModelKeys, PositionKeys


@dataclasses.dataclass(frozen=True)
class Family:
    """What `auto` keys mean for a family, and what else sets it apart from Llama."""

    norm_type: Literal["rms", "layer"] = "rms"
    zero_centered_gamma: bool = False
    biases: bool = False
    use_rope: bool = True
    use_qk_norm: bool = False
    fold_query_scale: bool = True
    residual: Literal["sequential", "parallel", "parallel_shared_norm"] = "sequential"
    alternating: bool = False  # Layers come in pairs: a local one, then a global one.
    fine_experts: bool = False  # Experts have a width of their own, and some are shared.
    stored_names: dict[str, str] = dataclasses.field(default_factory=dict)  # MaxText's, where not as in Llama.


_ATTENTION_NORM = {"pre_self_attention_layer_norm": "pre_self_attention_norm"}
_GEMMA_NAMES = _ATTENTION_NORM | {"post_self_attention_layer_norm": "pre_ffw_norm"}
_GPT3_NAMES = _ATTENTION_NORM | {"post_self_attention_layer_norm": "mlp/mlp_layer_norm"}
_DEEPSEEK_NAMES = {"MoeBlock_0": "DeepSeekMoeBlock_0/MoeBlock_0", "shared_experts": "DeepSeekMoeBlock_0/shared_experts"}
_GPT2 = Family(norm_type="layer", biases=True, use_rope=False, fold_query_scale=False)

FAMILIES = {
    "default": Family(residual="parallel_shared_norm", stored_names=_ATTENTION_NORM),
    "llama2": Family(),
    "mistral": Family(),
    "mixtral": Family(),
    "gemma": Family(stored_names=_GEMMA_NAMES),
    "gemma2": Family(alternating=True, stored_names=_GEMMA_NAMES),
    "gpt2": _GPT2,
    "gpt3": dataclasses.replace(_GPT2, zero_centered_gamma=True, stored_names=_GPT3_NAMES),
    "gpt_neox": dataclasses.replace(_GPT2, use_rope=True, residual="parallel"),
    "qwen3": Family(use_qk_norm=True),
    "deepseek": Family(fine_experts=True, stored_names=_DEEPSEEK_NAMES),
}


class _Sizes(NamedTuple):
    """The sizes that `global_parameter_scale` gives."""

    hidden_scale: int  # Multiplies the heads and the feed-forward widths.
    embed: int
    layers: int  # In a family that alternates, pairs of layers.


MixerMakers = Mapping[str, Callable[[int], Mixer]]  # By name, each plug-in's mixer as a function of the width.


def model_spec(
    keys: ModelKeys, positions: PositionKeys, experts: ExpertKeys, plugged_in: MixerMakers | None = None
) -> ModelSpec:
    """Returns the architecture that the keys describe. Refuses keys that contradict each other."""
    if keys.vocab_size == -1:
        raise Refusal("vocab_size=-1 takes the tokenizer's size, but none is named. Set tokenizer_path or vocab_size.")
    family = FAMILIES[keys.decoder_block]
    sizes = _scaled_sizes(keys)
    dense_block = _dense_block(keys, positions, family, sizes)
    mixers = _mixers(keys, dense_block.attention, family, plugged_in or {}, sizes)
    norm_type = family.norm_type if keys.norm_type == "auto" else keys.norm_type
    zero_centered = _settled(keys.zero_centered_gamma, family.zero_centered_gamma)
    scales_logits = keys.logits_via_embedding and keys.normalize_embedding_logits
    spec = ModelSpec(
        vocab_size=keys.vocab_size,
        embed=sizes.embed,
        groups=tuple(_groups(dense_block, mixers, experts, family, sizes)),
        norm=NormSpec(keys.normalization_layer_epsilon, norm_type == "layer", zero_centered),
        tied_head=keys.logits_via_embedding,
        logits_scale=sizes.embed**-0.5 if scales_logits else 1.0,
        logits_soft_cap=keys.final_logits_soft_cap,
        dropout_rate=keys.dropout_rate,
        vocab_multiple=keys.make_vocab_size_divisible_by,
        learned_positions=max(positions.trainable_position_size, 0),
        sinusoidal_positions=positions.use_untrainable_positional_embedding,
        init_std=keys.init_method_std,
        mtp_depths=keys.mtp_num_layers,
        mtp_weight=keys.mtp_loss_scaling_factor,
        stored_names=tuple(family.stored_names.items()),
    )
    all_keys = keys.model_dump() | positions.model_dump() | experts.model_dump()
    announce_idle_keys(all_keys, spec, family.fine_experts, family.alternating)
    return spec


def _settled(key: AutoBool, usual: bool) -> bool:
    return usual if key == "auto" else key


def _scaled_sizes(keys: ModelKeys) -> _Sizes:
    """Each doubling goes to the hidden sizes, then to the width, then to the depth, in turn."""
    doublings = keys.global_parameter_scale.bit_length() - 1
    return _Sizes(
        hidden_scale=2 ** ((doublings + 2) // 3),
        embed=keys.base_emb_dim * 2 ** ((doublings + 1) // 3),
        layers=keys.base_num_decoder_layers * 2 ** (doublings // 3),
    )


def _groups(
    dense_block: BlockSpec, mixers: dict[str, MixerSpec], experts: ExpertKeys, family: Family, sizes: _Sizes
) -> list[GroupSpec]:
    """Returns the dense layers, then those with experts. The groups' names are MaxText's."""
    blocks_per_layer = 2 if family.alternating else 1
    layers = range(sizes.layers * blocks_per_layer)
    dense_pattern = _pattern(dense_block, mixers)
    if experts.num_experts == 1:
        return repeat_pattern("layers", dense_pattern, layers)

    if experts.first_num_dense_layers >= sizes.layers:
        raise Refusal(
            f"first_num_dense_layers={experts.first_num_dense_layers} leaves none of the {sizes.layers} layers for "
            "experts. Lower it."
        )
    prefix = experts.first_num_dense_layers * blocks_per_layer
    moe_pattern = _pattern(_moe_block(dense_block, experts, family, sizes), mixers)
    moe_name = "moe_layers" if prefix or family.fine_experts else "layers"
    return [
        *repeat_pattern("dense_layers", dense_pattern, layers[:prefix]),
        *repeat_pattern(moe_name, moe_pattern, layers[prefix:]),
    ]


def _dense_block(keys: ModelKeys, positions: PositionKeys, family: Family, sizes: _Sizes) -> BlockSpec:
    residual = family.residual
    if keys.parallel_residual is False:
        residual = "sequential"
    elif keys.parallel_residual is True and residual == "sequential":
        residual = "parallel"
    mlp = MlpSpec(
        hidden=keys.base_mlp_dim * sizes.hidden_scale,
        activations=keys.mlp_activations,
        fused=keys.fused_mlp,
        bias=_settled(keys.mlp_bias, family.biases),
    )
    return BlockSpec(
        mixer=_attention(keys, positions, family, sizes.hidden_scale),
        mlp=mlp,
        post_attention_norm=keys.use_post_attn_norm,
        post_mlp_norm=keys.use_post_ffw_norm,
        residual=residual,
    )


def _moe_block(dense_block: BlockSpec, experts: ExpertKeys, family: Family, sizes: _Sizes) -> BlockSpec:
    """Returns the dense block with experts in place of its feed-forward layer."""
    mlp = dense_block.mlp
    assert mlp
    hidden = experts.base_moe_mlp_dim * sizes.hidden_scale if family.fine_experts else mlp.hidden
    shared = None
    if family.fine_experts and experts.shared_experts:
        shared = dataclasses.replace(mlp, hidden=hidden * experts.shared_experts)
    return dataclasses.replace(dense_block, mlp=shared, moe=_moe(experts, hidden, mlp.activations[0]))


def _attention(keys: ModelKeys, positions: PositionKeys, family: Family, hidden_scale: int) -> AttentionSpec:
    heads = keys.base_num_query_heads * hidden_scale
    kv_heads = keys.base_num_kv_heads * hidden_scale
    head_dim = keys.head_dim
    qk_norm = _settled(keys.use_qk_norm, family.use_qk_norm)
    latent = None
    if keys.attention_type == "mla":
        if qk_norm or keys.fused_qkv:
            raise Refusal(
                "attention_type=mla has its own projections and norms. Set use_qk_norm and fused_qkv to false."
            )
        latent = LatentSpec(keys.q_lora_rank, keys.kv_lora_rank, keys.qk_rope_head_dim, keys.v_head_dim)
        head_dim = keys.qk_nope_head_dim + keys.qk_rope_head_dim
        kv_heads = heads
    _check_window(keys, family)
    if keys.fused_qkv and kv_heads != heads:
        raise Refusal(
            f"fused_qkv stores equally many query and kv heads, but there are {heads} and {kv_heads}. "
            "Set fused_qkv=false."
        )

    must_scale = qk_norm or latent is not None
    folded = _settled(keys.fold_query_scale, family.fold_query_scale and not must_scale)
    if folded and must_scale:
        raise Refusal("QK norm and MLA scale their queries at run time. Set fold_query_scale=auto.")
    query_scale = head_dim**-0.5
    rope = None
    if _settled(positions.use_rope, family.use_rope):
        rope = rope_spec(positions, latent.rotary_dim if latent else head_dim)
    if rope and latent:  # DeepSeek applies YaRN's correction to the whole head.
        query_scale *= rope.amplitude**2
        rope = dataclasses.replace(rope, amplitude=1.0)
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=rope,
        query_scale=None if folded else query_scale,
        fused=keys.fused_qkv,
        bias=_settled(keys.attention_bias, family.biases),
        qk_norm=qk_norm,
        window=keys.sliding_window_size,
        soft_cap=keys.attn_logits_soft_cap,
        dropout_rate=keys.attention_dropout_rate,
        latent=latent,
    )


def _check_window(keys: ModelKeys, family: Family) -> None:
    has_local_layers = keys.attention_type == "local_sliding" or family.alternating
    if has_local_layers and not keys.sliding_window_size:
        raise Refusal("The model has local attention layers, but sliding_window_size=0. Give them a window.")
    if keys.sliding_window_size and not has_local_layers and keys.attention_type == "global":
        raise Refusal(
            f"sliding_window_size={keys.sliding_window_size} does not apply to attention_type=global. "
            "Set attention_type=local_sliding."
        )


def _moe(keys: ExpertKeys, hidden: int, activation: str) -> MoeSpec:
    grouped = keys.n_routing_groups > 1
    return MoeSpec(
        experts=keys.num_experts,
        top_k=keys.num_experts_per_tok,
        hidden=hidden,
        activation=activation,
        score=keys.routed_score_func or "softmax",
        normalized=_settled(keys.norm_topk_prob, keys.routed_score_func != "softmax"),
        scale=keys.routed_scaling_factor,
        groups=keys.n_routing_groups if grouped else 1,
        top_groups=keys.topk_routing_group if grouped else 1,
        biased=keys.routed_bias,
        bias_rate=keys.routed_bias_update_rate,
        capacity_factor=max(keys.capacity_factor, 0),
        random_routing=keys.use_random_routing,
        balance_weight=keys.load_balance_loss_weight,
        kernel="dense" if not keys.sparse_matmul else "megablox" if keys.megablox else "tiled",
    )


def _mixers(
    keys: ModelKeys, attention: AttentionSpec, family: Family, plugged_in: MixerMakers, sizes: _Sizes
) -> dict[str, MixerSpec]:
    """Returns the token mixers that repeat through the depth, by the suffix of their blocks' weights."""
    attentions = {"": attention}
    if family.alternating:
        attentions = {"_local": attention, "_global": dataclasses.replace(attention, window=0)}
    names = keys.token_mixers
    if set(names) <= {"attention"}:
        return dict(attentions)
    if len(names) > (depth := sizes.layers * len(attentions)):
        raise Refusal(f"token_mixers has {len(names)} entries, but the model has only {depth} layers. Shorten it.")

    mixers: dict[str, MixerSpec] = {}
    for layer in range(math.lcm(len(names), len(attentions))):
        name = names[layer % len(names)]
        if name == "attention":
            mixers[f"_{layer}"] = list(attentions.values())[layer % len(attentions)]
        else:
            mixers[f"_{layer}"] = _plugged_in(name, plugged_in, sizes.embed)
    return mixers


def _plugged_in(name: str, plugged_in: MixerMakers, embed: int) -> PluggedInSpec:
    if name not in plugged_in:
        raise Refusal(
            f"token_mixers names {name}, but the mixers are: {', '.join(['attention', *plugged_in])}. "
            "Add the plug-in that brings it to plugins."
        )
    mixer = plugged_in[name](embed)
    if not isinstance(mixer, Mixer):
        raise Refusal(f"The mixer {name} is {mixer!r:.60}. Make it an instance of a subclass of api.Mixer.")
    return PluggedInSpec(name, embed, mixer.window, mixer)


def _pattern(block: BlockSpec, mixers: dict[str, MixerSpec]) -> Pattern:
    return [(suffix, dataclasses.replace(block, mixer=mixer)) for suffix, mixer in mixers.items()]
