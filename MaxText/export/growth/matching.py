"""Finds the block of the larger model that each block of the smaller one becomes, and refuses what is not exact."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from MaxText.model.spec import BlockSpec, MlpSpec, ModelSpec, MoeSpec

# Fields that only training reads, or that the weights can make up for.
_FREE_IN_MODEL = (
    *("embed", "groups", "embedding_scale", "logits_scale", "stored_names"),
    *("dropout_rate", "drops_embeddings", "init_std", "zero_branch_ends"),
    *("mtp_depths", "mtp_weight", "indexer_weight"),
)
_FREE_IN_EXPERTS = ("hidden", "bias_rate", "balance_weight", "kernel")
_FREE_IN_BLOCK = ("mixer", "mlp", "moe", "gates_shared_experts")


class Inexact(Exception):
    """The larger model cannot compute the smaller one's function. The text says why."""


class Ancestor(NamedTuple):
    """The block of the smaller model that a block of the larger one starts as."""

    block: int | None  # None: there is none of its kind, and its weights are random.
    is_added: bool  # It is one of the new layers, which add nothing to the residual stream at first.


def ancestors(small: ModelSpec, large: ModelSpec) -> list[Ancestor]:
    """Returns one for each block of the larger model. The new layers are spread evenly, and copy their neighbours."""
    _check_same("models", small, large, _FREE_IN_MODEL)
    _check_width(small, large)
    _check_depth(small, large)
    old = small.blocks
    faults = {(one, other): _fault(one, other) for one in set(old) for other in set(large.blocks)}
    fits = [[not faults[one, other] for other in large.blocks] for one in old]
    places = _spread(fits)
    if places is None:
        in_order = (faults[pair] for pair in zip(old, large.blocks, strict=False))
        raise Inexact(next(filter(None, in_order)))

    found = []
    for place in range(len(large.blocks)):
        if place in places:
            found.append(Ancestor(places.index(place), is_added=False))
            continue
        alike = [index for index in range(len(old)) if fits[index][place]]
        earlier = [index for index in alike if places[index] < place]
        found.append(Ancestor(earlier[-1] if earlier else next(iter(alike), None), is_added=True))
    return found


def heir_of_mlp(mlp: MlpSpec, block: BlockSpec) -> str:
    """Returns the part of a block with experts that takes over a dense MLP: all routed experts, or the shared ones."""
    assert block.moe
    fault = _why_experts_cannot_copy(mlp, block.moe)
    if not fault:
        return "MoeBlock_0"
    if block.mlp and not block.gates_shared_experts and block.mlp.hidden >= mlp.hidden:
        _check_same("MLPs", mlp, block.mlp, ["hidden"])
        return "shared_experts"
    raise Inexact(fault)


def _why_experts_cannot_copy(mlp: MlpSpec, moe: MoeSpec) -> str:
    """Copies of one MLP add up to it if every token gets routing weights with the same sum."""
    faults = {
        f"experts of width {moe.hidden} cannot hold an MLP of width {mlp.hidden}": moe.hidden < mlp.hidden,
        "without norm_topk_prob=true, a token's routing weights do not sum to 1": not moe.normalized,
        "capacity_factor drops tokens": moe.capacity_factor,
        "routed_weight_on_input puts the routing weight before the activation": moe.weighs_input,
        "moe_latent_dim makes the experts' input narrower than the MLP's": moe.latent,
        "experts cannot take the weights of fused_mlp": mlp.fused,
        "without routed_mlp_bias=true, the experts lack the MLP's biases": mlp.bias and not moe.expert_bias,
        "experts cannot have these mlp_activations": (moe.activations, moe.limit) != (mlp.activations, mlp.limit),
    }
    return next((fault for fault, holds in faults.items() if holds), "")


def _check_width(small: ModelSpec, large: ModelSpec) -> None:
    if large.embed < small.embed:
        raise Inexact(f"the width shrinks from {small.embed} to {large.embed}")
    if large.embed == small.embed:
        return
    if small.sinusoidal_positions:
        raise Inexact("sinusoidal positions depend on the width")
    if small.layer_input:
        raise Inexact("per-layer embeddings depend on the width")
    has_post_norms = any(block.post_attention_norm or block.post_mlp_norm for block in small.blocks)
    if small.norm.layer_norm and (has_post_norms or any(block.separate_moe_norms for block in small.blocks)):
        raise Inexact("a LayerNorm after a branch changes the mean of a wider residual stream")


def _check_depth(small: ModelSpec, large: ModelSpec) -> None:
    before, after = len(small.blocks), len(large.blocks)
    if after < before:
        raise Inexact(f"the depth shrinks from {before} layers to {after}")
    if after > before and small.layer_input:
        raise Inexact("per-layer embeddings depend on the depth")
    if after > before and any(mixer.lends for mixer in large.mixers):
        raise Inexact("layers that share keys or an index would take those of a new layer")


def _fault(old: BlockSpec, new: BlockSpec) -> str:
    """Returns why the new block cannot compute the old one's function, or nothing if it can."""
    try:
        _check_same("blocks", old, new, _FREE_IN_BLOCK)
        if old.mixer.name != new.mixer.name:
            raise Inexact(f"a layer of {old.mixer.name} would become one of {new.mixer.name}")
        if old.mixer.places_in(new.mixer) is None:
            raise Inexact(_mixer_fault(old, new))
        _check_feed_forward(old, new)
    except Inexact as fault:
        return str(fault)
    return ""


def _mixer_fault(old: BlockSpec, new: BlockSpec) -> str:
    before, after = vars(old.mixer), vars(new.mixer)
    changed = [field for field in before if before[field] != after.get(field)]
    if not set(changed) <= {"heads", "kv_heads"}:
        return f"{old.mixer.name} differs in its {_words([each for each in changed if each != 'heads'])}"
    if before.get("qk_norm") == "all_heads":
        return "a QK norm over all heads would take in the new ones"
    return (
        f"{after['heads']} query heads on {after['kv_heads']} KV heads have no room for the groups of "
        f"{before['heads']} on {before['kv_heads']}"
    )


def _check_feed_forward(old: BlockSpec, new: BlockSpec) -> None:
    if old.mlp and not old.moe and new.moe:
        heir_of_mlp(old.mlp, new)
        return
    if (bool(old.mlp), bool(old.moe)) != (bool(new.mlp), bool(new.moe)):
        raise Inexact("a layer would gain or lose its MLP, its experts or its shared experts")
    if old.gates_shared_experts != new.gates_shared_experts:
        raise Inexact("the shared experts would gain or lose their gate")
    if old.moe and new.moe and old.moe.experts != new.moe.experts:
        raise Inexact("another number of experts changes the routing; only a dense model can gain experts")
    for what, before, after in (("MLPs", old.mlp, new.mlp), ("experts", old.moe, new.moe)):
        if before and after:
            _check_same(what, before, after, _FREE_IN_EXPERTS)
            if after.hidden < before.hidden:
                raise Inexact(f"the {what} shrink from a width of {before.hidden} to {after.hidden}")


def _check_same(what: str, old: Any, new: Any, free: Sequence[str]) -> None:
    """Any field that is not known to be harmless has to stay, so a field that is added later is safe."""
    fields = [field.name for field in dataclasses.fields(old) if field.name not in free]
    if changed := [field for field in fields if getattr(old, field) != getattr(new, field)]:
        raise Inexact(f"the {what} differ in their {_words(changed)}")


def _words(fields: Sequence[str]) -> str:
    return ", ".join(fields).replace("_", " ")


def _spread(fits: Sequence[Sequence[bool]]) -> list[int] | None:
    """Returns a rising place for each old block, as near as can be to even steps. `fits` is [old, new]."""
    depth = len(fits[0])
    # The best way to place the blocks so far, by the number of places that it may use.
    best: list[tuple[float, list[int]] | None] = [(0.0, [])] * (depth + 1)
    for index, row in enumerate(fits):
        even = index * depth / len(fits)
        following: list[tuple[float, list[int]] | None] = [None]
        for place, earlier in enumerate(best[:-1]):
            options = [following[-1]]
            if earlier and row[place]:
                options.append((earlier[0] + abs(place - even), [*earlier[1], place]))
            following.append(min(filter(None, options), default=None))
        best = following
    return best[-1][1] if best[-1] else None
