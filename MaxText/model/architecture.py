"""Turns the model keys into a `ModelSpec`, and reports those that the architecture has no use for."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from MaxText.errors import Refusal
from MaxText.model import sharing
from MaxText.model.families import Family, family_of
from MaxText.model.mixers import MixerTable, attention, mixers
from MaxText.model.pattern import Layer, LayerKind, group_layers, is_rotary, layer_kinds, shortest_period
from MaxText.model.spec import NO_MIXER, BlockSpec, GroupSpec, LayerInputSpec, MlpSpec, ModelSpec, MoeSpec, NormSpec
from MaxText.pyconfig import Config, usage
from MaxText.pyconfig.sections import model as section
from MaxText.pyconfig.sections.model import ExpertKeys, ModelKeys, Reach

# What `auto` means in Llama. `_settled` has the keys for which it depends on other keys.
_LLAMA_AUTO = {
    "norm_type": "rms",
    "norm_position": "pre",
    "single_branch_layers": False,
    "gdn_negative_eigenvalues": False,
    "zero_centered_gamma": False,
    "scale_embeddings": False,
    "attention_bias": False,
    "attention_output_gate": False,
    "mlp_bias": False,
    "use_rope": True,
    "use_qk_norm": False,
    "qk_norm_type": "head",
    "use_value_norm": False,
    "temperature_tuning_layers": "unrotated",
    "fold_query_scale": True,
    "shared_expert_gate": False,
    "routed_mlp_bias": False,
    "routed_weight_on_input": False,
    "router_logit_bias": False,
}


class _Sizes(NamedTuple):
    """The sizes that `global_parameter_scale` gives."""

    hidden_scale: int  # Multiplies the heads and the feed-forward widths.
    embed: int
    depth: int  # In single layers, also where the keys count pairs.


def build_spec(config: Config, warns: bool = True) -> ModelSpec:
    """Returns the architecture that the keys describe. With `warns`, it names the keys that have no effect on it."""
    if config.model.vocab_size == -1:
        raise Refusal("vocab_size=-1 takes the tokenizer's size, but none is named. Set tokenizer_path or vocab_size.")
    family = family_of(config.model)
    sizes = _scaled_sizes(config.model, family)
    settled = _settled(config, family, sizes.depth)
    keys = settled.model
    scales_logits = keys.logits_via_embedding and keys.normalize_embedding_logits
    spec = ModelSpec(
        vocab_size=keys.vocab_size,
        embed=sizes.embed,
        groups=tuple(_groups(settled, family, sizes, mixers(config))),
        norm=NormSpec(keys.normalization_layer_epsilon, keys.norm_type == "layer", bool(keys.zero_centered_gamma)),
        tied_head=keys.logits_via_embedding,
        embedding_scale=keys.embedding_multiplier * (sizes.embed**0.5 if keys.scale_embeddings else 1.0),
        branch_scale=keys.residual_multiplier,
        logits_scale=(sizes.embed**-0.5 if scales_logits else 1.0) / keys.logits_scaling,
        logits_soft_cap=keys.final_logits_soft_cap,
        dropout_rate=keys.dropout_rate,
        drops_embeddings=family.drops_embeddings,
        vocab_multiple=keys.make_vocab_size_divisible_by,
        learned_positions=max(config.positions.trainable_position_size, 0),
        sinusoidal_positions=config.positions.use_untrainable_positional_embedding,
        init_std=keys.init_method_std,
        zero_branch_ends=keys.zero_init_output_projections,
        mtp_depths=keys.mtp_num_layers,
        mtp_weight=keys.mtp_loss_scaling_factor,
        indexer_weight=keys.indexer_loss_scaling_factor,
        stored_names=tuple(family.stored_names.items()),
    )
    if spec.zero_branch_ends and any(block.post_attention_norm or block.post_mlp_norm for block in spec.blocks):
        raise Refusal(
            "zero_init_output_projections=true, but a norm follows each branch, and its gradient at zero is huge. "
            "Leave it out."
        )
    if warns:
        _report_idle_keys(config, spec, family)
    return spec


def steers_routing_bias(config: Config) -> bool:
    """Whether `routed_bias` asks for a bias that the experts' load moves, and not the gradient."""
    return config.experts.routed_bias and not family_of(config.model).learns_routed_bias


def _report_idle_keys(config: Config, spec: ModelSpec, family: Family) -> None:
    keys = config.model
    by_name = spec.mixers_by_name
    has_rope = any(mixer.rope for mixer in spec.mixers)
    has_dense_layer = any(block.mlp and not block.moe for block in spec.blocks)
    sets_the_cycle = family.token_mixers and not keys.token_mixers
    verdicts: dict[usage.Condition, object] = {
        section.OWN_CYCLE: sets_the_cycle or keys.inhomogeneous_layer_cycle_interval == shortest_period(spec.blocks),
        section.NO_PATTERN: keys.attention_type == "mla" or not (keys.attention_pattern or family.attention_pattern),
        section.ROTARY: has_rope,
        section.ROPE_PROPORTIONS: family.has_rope_proportions,
        section.ROPE_IS_ON: has_rope or not config.positions.partial_rotary_factor,
        section.FINE_EXPERTS: family.fine_experts,
        section.DENSE_WIDTH: has_dense_layer or (spec.moe and not family.fine_experts),
        section.FEED_FORWARD: any(block.has_feed_forward for block in spec.blocks),
        section.TWO_BRANCHES: any(block.has_mixer and block.has_feed_forward for block in spec.blocks),
        section.SHARING_FAMILY: family.shares_experts,
        section.SHARED_EXPERTS: any(block.moe and block.mlp for block in spec.blocks),
        section.DENSE_MLP: any(block.mlp for block in spec.blocks),
        section.STEERED_BIAS: steers_routing_bias(config),
    }
    verdicts |= {section.with_mixer(name): name in by_name for name in mixers(config)}
    for layers in by_name.values():
        verdicts |= layers[0].verdicts(layers)
    sections = keys, config.positions, config.experts
    of_keys = usage.verdicts_of_keys(sections, config.flat(), in_training=True)
    # Any command builds a model, so what only training refuses is left to training.
    verdicts |= {condition: holds for condition, holds in of_keys.items() if not condition.fix}
    usage.report_idle_keys(sections, verdicts)


def _scaled_sizes(keys: ModelKeys, family: Family) -> _Sizes:
    """Each doubling goes to the hidden sizes, then to the width, then to the depth, in turn."""
    doublings = keys.global_parameter_scale.bit_length() - 1
    return _Sizes(
        hidden_scale=2 ** ((doublings + 2) // 3),
        embed=keys.base_emb_dim * 2 ** ((doublings + 1) // 3),
        depth=keys.base_num_decoder_layers * 2 ** (doublings // 3) * (2 if family.counts_pairs else 1),
    )


def _settled(given: Config, family: Family, depth: int) -> Config:
    """Returns the keys with the family's choice in place of each that is `auto` or empty."""
    auto = _LLAMA_AUTO | family.auto
    keys = _with_auto(given.model, auto)
    if given.model.fold_query_scale == "auto" and attention.must_scale_queries(keys):
        keys = keys.model_copy(update={"fold_query_scale": False})
    keys = _with_auto(keys, {"attention_output_bias": keys.attention_bias})
    for name in ("token_mixers", "attention_pattern"):
        entries = getattr(keys, name)
        if len(entries) > depth and set(entries) != {"attention"}:
            raise Refusal(f"{name} has {len(entries)} entries, but the model has only {depth} layers. Shorten it.")
    patterns = {"token_mixers": _token_mixers(keys, family), "attention_pattern": _reaches(keys, family, depth)}
    keys = keys.model_copy(update=patterns)
    _check_windows(keys, given.model)

    score = given.experts.routed_score_func or family.routed_score_func
    experts = given.experts.model_copy(update={"routed_score_func": score})
    experts = _with_auto(experts, {"norm_topk_prob": score != "softmax"} | auto)
    if family.learns_routed_bias and experts.routed_bias:
        experts = experts.model_copy(update={"routed_bias": False, "router_logit_bias": True})
    if keys.mlp_activations in family.activations:
        keys = keys.model_copy(update={"mlp_activations": family.activations[keys.mlp_activations]})
    positions = _with_auto(given.positions, auto)
    if not family.has_rope_proportions:
        positions = positions.model_copy(update={"global_rope_proportion": 1.0, "local_rope_proportion": 1.0})
    return dataclasses.replace(given, model=keys, positions=positions, experts=experts)


def _with_auto(section: Any, meanings: dict[str, Any]) -> Any:
    return section.model_copy(
        update={key: value for key, value in meanings.items() if getattr(section, key, None) == "auto"}
    )


def _token_mixers(keys: ModelKeys, family: Family) -> tuple[str, ...]:
    interval = keys.inhomogeneous_layer_cycle_interval
    if family.token_mixers and not keys.token_mixers and interval > 1:
        return family.token_mixers[:1] * (interval - 1) + family.token_mixers[-1:]
    return keys.token_mixers or family.token_mixers or ("attention",)


def _reaches(keys: ModelKeys, family: Family, depth: int) -> tuple[Reach, ...]:
    """Returns the pattern of attention that repeats through the layers."""
    if keys.attention_pattern or family.attention_pattern:
        return keys.attention_pattern or family.attention_pattern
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


def _groups(config: Config, family: Family, sizes: _Sizes, table: MixerTable) -> list[GroupSpec]:
    """Returns the leading dense layers, the others, and those that borrow keys. The first two names are MaxText's."""
    experts = config.experts
    blocks_per_layer = 2 if family.counts_pairs else 1
    prefix = experts.first_num_dense_layers * blocks_per_layer if experts.num_experts > 1 else 0
    if prefix >= sizes.depth:
        raise Refusal(
            f"first_num_dense_layers={experts.first_num_dense_layers} leaves none of the "
            f"{sizes.depth // blocks_per_layer} layers for experts. Lower it."
        )
    kinds = sharing.with_borrowers(config.model, layer_kinds(config.model, experts, sizes.depth, prefix))
    borrowing = max(sharing.first_kv_borrower(config.model, kinds), prefix)
    block_of = functools.cache(functools.partial(_block, config, family, sizes, table))
    suffixes = _fixed_suffixes(config, family)
    layers = range(sizes.depth)
    name = "moe_layers" if experts.num_experts > 1 and (prefix or family.fine_experts) else "layers"
    return [
        *group_layers("dense_layers", kinds, layers[:prefix], block_of, suffixes),
        *group_layers(name, kinds, layers[prefix:borrowing], block_of, suffixes),
        *group_layers("kv_sharing_layers", kinds, layers[borrowing:], block_of, suffixes),
    ]


def _fixed_suffixes(config: Config, family: Family) -> list[str]:
    """Returns the suffixes of a pattern that checkpoints hold whole, even where a shorter one would do."""
    if any(name in config.extensions.mixers for name in config.model.token_mixers):
        period = math.lcm(len(config.model.token_mixers), 2 if family.counts_pairs else 1)
        return [f"_{place}" for place in range(period)]
    return ["_local", "_global"] if family.counts_pairs else []


def _block(config: Config, family: Family, sizes: _Sizes, table: MixerTable, kind: LayerKind) -> BlockSpec:
    model = config.model
    experts = config.experts
    build_mixer = table.get(kind.mixer)
    mlp_scale = sizes.hidden_scale
    if kind.mixer == sharing.BORROWING:
        kind = kind._replace(mixer="attention")
        build_mixer = functools.partial(attention.build, borrows=True)
        if model.use_double_wide_mlp and model.num_kv_shared_layers:
            mlp_scale *= 2
    if build_mixer is None:
        raise Refusal(
            f"token_mixers names {kind.mixer}, but the mixers are: {', '.join(sorted(table))}. "
            "Add the plug-in that brings it to plugins."
        )
    residual = family.residual
    if model.parallel_residual is False or kind.mixer == NO_MIXER or not kind.has_feed_forward:
        residual = "sequential"
    elif model.parallel_residual is True and residual == "sequential":
        residual = "parallel"
    norms_after = model.norm_position == "post" or (model.norm_position, kind.mixer) == (
        "post_in_attention",
        "attention",
    )
    block = BlockSpec(
        mixer=build_mixer(Layer(kind, model, config.positions, sizes.embed, sizes.hidden_scale)),
        mlp=_mlp_spec(model, model.base_mlp_dim * mlp_scale) if kind.has_feed_forward else None,
        pre_norms=not norms_after,
        post_attention_norm=model.use_post_attn_norm or norms_after,
        post_mlp_norm=model.use_post_ffw_norm or norms_after,
        residual=residual,
        layer_input=_layer_input(model),
        scales_output=family.scales_layers,
    )
    if not kind.has_experts:
        return block

    width = experts.base_moe_mlp_dim if family.fine_experts else model.base_mlp_dim
    shared_width = experts.base_shared_mlp_dim or (width * experts.shared_experts if family.shares_experts else 0)
    if family.separates_experts and not shared_width:
        raise Refusal(
            f"decoder_block={model.decoder_block} has a dense MLP beside its experts. Set base_shared_mlp_dim."
        )
    if "xielu" in model.mlp_activations:
        raise Refusal("xielu has weights of its own, which routed experts lack. Choose other mlp_activations.")
    return dataclasses.replace(
        block,
        separate_moe_norms=family.separates_experts,
        moe=_moe_spec(model, experts, family, width * sizes.hidden_scale),
        mlp=_mlp_spec(model, shared_width * mlp_scale) if shared_width else None,
        gates_shared_experts=bool(shared_width and experts.shared_expert_gate),
    )


def _layer_input(keys: ModelKeys) -> LayerInputSpec | None:
    if not keys.hidden_size_per_layer_input:
        return None
    if 0 < keys.vocab_size_per_layer_input < keys.vocab_size:
        raise Refusal(
            f"vocab_size_per_layer_input={keys.vocab_size_per_layer_input} leaves tokens of "
            f"vocab_size={keys.vocab_size} without a per-layer embedding. Set it to 0."
        )
    if keys.mlp_activations[0] == "xielu":
        raise Refusal("xielu has weights of its own, which per-layer embeddings lack. Choose other mlp_activations.")
    return LayerInputSpec(keys.hidden_size_per_layer_input, keys.vocab_size_per_layer_input, keys.mlp_activations[0])


def _mlp_spec(keys: ModelKeys, hidden: int) -> MlpSpec:
    """Returns a dense layer, or the shared experts, of this width."""
    limit = max(keys.mlp_activations_limit, 0.0)
    return MlpSpec(hidden, keys.mlp_activations, fused=keys.fused_mlp, bias=bool(keys.mlp_bias), limit=limit)


def _moe_spec(keys: ModelKeys, experts: ExpertKeys, family: Family, hidden: int) -> MoeSpec:
    """Returns the routed experts, each of this width."""
    grouped = experts.n_routing_groups > 1
    return MoeSpec(
        experts=experts.num_experts,
        top_k=experts.num_experts_per_tok,
        hidden=hidden,
        activations=_expert_activations(keys.mlp_activations, family),
        limit=max(keys.mlp_activations_limit, 0.0),
        latent=experts.moe_latent_dim,
        latent_bias=bool(experts.moe_latent_dim and keys.mlp_bias),
        expert_bias=bool(experts.routed_mlp_bias),
        weighs_input=bool(experts.routed_weight_on_input),
        expert_scale=family.separates_experts,
        logit_bias=bool(experts.router_logit_bias),
        score=experts.routed_score_func or "softmax",
        normalized=bool(experts.norm_topk_prob),
        scale=experts.routed_scaling_factor,
        groups=experts.n_routing_groups if grouped else 1,
        top_groups=experts.topk_routing_group if grouped else 1,
        biased=experts.routed_bias,
        bias_rate=experts.routed_bias_update_rate,
        capacity_factor=max(experts.capacity_factor, 0),
        random_routing=experts.use_random_routing,
        balance_weight=experts.load_balance_loss_weight,
        kernel="grouped" if experts.sparse_matmul else "dense",
    )


def _expert_activations(activations: tuple[str, ...], family: Family) -> tuple[str, ...]:
    """As in MaxText, an expert is gated by the first activation. It follows only these forms whole."""
    is_ungated = activations == ("relu2",) or (family.ungated_experts and len(activations) == 1)
    if is_ungated or activations[1:] == ("linear_plus_one",):
        return activations
    return activations[0], "linear"
