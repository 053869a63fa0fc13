"""Says what each layer of a model is, and finds the patterns in which the layers repeat."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from MaxText.errors import Refusal
from MaxText.model.spec import NO_MIXER, BlockSpec, GroupSpec
from MaxText.pyconfig.sections.model import ExpertKeys, ModelKeys, PositionKeys, Reach

# Checkpoints of earlier releases hold an irregular pattern of these mixers as runs of equal layers.
_STORED_IN_RUNS = {"attention", "gated_delta_net"}
_LONGEST_STRETCH_PATTERN = 32


class LayerKind(NamedTuple):
    """All the ways in which the layers of one model can differ."""

    mixer: str  # An entry of `token_mixers`.
    reach: Reach
    rotary: bool
    has_experts: bool
    has_feed_forward: bool = True


class Layer(NamedTuple):
    """What a layer's token mixer is built from. The family has settled the keys that were `auto`."""

    kind: LayerKind
    keys: ModelKeys
    positions: PositionKeys
    embed: int
    head_scale: int  # What `global_parameter_scale` multiplies the number of heads by.


def layer_kinds(keys: ModelKeys, experts: ExpertKeys, depth: int, dense_prefix: int) -> list[LayerKind]:
    """Returns the kind of each layer. `token_mixers` and `attention_pattern` must not be empty."""
    _check_layers_exist("nope_layers", keys.nope_layers, depth)
    _check_layers_exist("mlp_only_layers", experts.mlp_only_layers, depth)
    kinds = []
    for layer in range(depth):
        mixer = keys.token_mixers[layer % len(keys.token_mixers)]
        is_dense = experts.num_experts == 1 or layer < dense_prefix or layer in experts.mlp_only_layers
        has_feed_forward = mixer == NO_MIXER or not keys.single_branch_layers
        has_experts = has_feed_forward and not is_dense and _ends_interval(layer, experts.interleave_moe_layer_step)
        if mixer == "attention":
            reach = keys.attention_pattern[layer % len(keys.attention_pattern)]
            kinds.append(LayerKind(mixer, reach, is_rotary(keys, layer), has_experts, has_feed_forward))
        else:
            kinds.append(LayerKind(mixer, "global", False, has_experts, has_feed_forward))
    if experts.num_experts > 1 and not any(kind.has_feed_forward for kind in kinds):
        raise Refusal("With single_branch_layers, experts need a layer of their own. Add none to token_mixers.")
    if experts.num_experts > 1 and not any(kind.has_experts for kind in kinds):
        raise Refusal(
            f"interleave_moe_layer_step={experts.interleave_moe_layer_step} and mlp_only_layers leave none of the "
            f"{depth} layers for experts. Change them, or set num_experts=1."
        )
    return kinds


def is_rotary(keys: ModelKeys, layer: int) -> bool:
    """Whether the keys leave this layer its rotary positions."""
    return layer not in keys.nope_layers and not _ends_interval(layer, keys.nope_layer_interval)


def shortest_period(entries: Sequence[object], unit: int = 1) -> int:
    """Returns the smallest multiple of `unit` after which the entries repeat. The last repeat may be partial."""
    return next(period for period in itertools.count(unit, unit) if entries[period:] == entries[:-period])


def group_layers(
    name: str,
    kinds: Sequence[LayerKind],
    layers: range,
    block_of: Callable[[LayerKind], BlockSpec],
    fixed_suffixes: Sequence[str] = (),
) -> list[GroupSpec]:
    """Returns these layers as groups, each of which is compiled once.

    The first holds the whole repeats of their pattern, and `<name>_remainder` any rest. Where no pattern comes twice,
    each stretch that repeats is a group. `fixed_suffixes` name the blocks of a pattern that must be kept whole.
    """
    own = kinds[layers.start : layers.stop]
    period = shortest_period(own, len(fixed_suffixes) or 1)
    repeats, remainder = divmod(len(own), period)
    if not fixed_suffixes and (period == 1 or repeats < 2):
        return _stretches(name, own, layers.start, block_of)

    suffixes = fixed_suffixes if len(fixed_suffixes) == period else [f"_{place}" for place in range(period)]
    pattern = tuple((suffixes[layer % period], block_of(kinds[layer])) for layer in layers[:period])
    groups = []
    if repeats:
        groups.append(GroupSpec(name, pattern, repeats))
    if remainder:
        groups.append(GroupSpec(f"{name}_remainder", pattern[:remainder], repeats=1))
    return groups


def _stretches(
    name: str, kinds: Sequence[LayerKind], first_layer: int, block_of: Callable[[LayerKind], BlockSpec]
) -> list[GroupSpec]:
    """Takes, again and again, the repeating pattern that spares the most blocks from being compiled."""
    longest = 1 if {kind.mixer for kind in kinds} <= _STORED_IN_RUNS else _LONGEST_STRETCH_PATTERN
    groups: list[GroupSpec] = []
    while kinds:
        options = [(period, _repeats(kinds, period)) for period in range(1, longest + 1)]
        period, repeats = max(options, key=lambda option: option[0] * (option[1] - 1))
        pattern = tuple((f"_{place}" if period > 1 else "", block_of(kinds[place])) for place in range(period))
        groups.append(GroupSpec(f"{name}_from_{first_layer}" if groups else name, pattern, repeats))
        first_layer += period * repeats
        kinds = kinds[period * repeats :]
    return groups


def _repeats(kinds: Sequence[LayerKind], period: int) -> int:
    """Counts how often the first `period` layers stand in a row."""
    return next(count for count in itertools.count(1) if kinds[count * period : (count + 1) * period] != kinds[:period])


def _ends_interval(layer: int, interval: int) -> bool:
    return interval > 0 and (layer + 1) % interval == 0


def _check_layers_exist(key: str, layers: Sequence[int], depth: int) -> None:
    if layers and max(layers) >= depth:
        raise Refusal(f"{key} names layer {max(layers)}, but the model's layers are 0 to {depth - 1}. Leave it out.")
