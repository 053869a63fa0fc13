"""What a remat policy keeps in memory, and what it computes again, for one token."""

import collections
from collections.abc import Collection
from typing import NamedTuple

from MaxText.model import cost
from MaxText.model.mixers import MIXERS
from MaxText.model.spec import AttentionSpec, BlockSpec, DeltaNetSpec, ModelSpec

LAYER_INPUT = "decoder_layer_input"
_UNNAMED = ""  # Work that no policy can spare.


class TensorCost(NamedTuple):
    """One named tensor, over all layers."""

    values: float
    flops: float  # Of the forward pass that makes it.


def tensor_costs(spec: ModelSpec, length: int) -> dict[str, TensorCost]:
    """Returns the cost of each tensor that the backward pass needs, by its name in `model/remat.py`."""
    totals: dict[str, TensorCost] = collections.defaultdict(lambda: TensorCost(0, 0))
    for block, count in collections.Counter(spec.blocks).items():
        own = _mixer_tensors(block, spec.embed, length) | _feed_forward_tensors(block, spec.embed)
        own[LAYER_INPUT] = TensorCost(spec.embed, 0)
        for name, (values, flops) in own.items():
            totals[name] = TensorCost(totals[name].values + count * values, totals[name].flops + count * flops)
    return dict(totals)


def kept_values(spec: ModelSpec, length: int, kept: Collection[str] | None) -> float:
    """Returns how many values stay on the device for the backward pass. None stands for `remat_policy=none`."""
    if kept is None:
        return cost.activation_values(spec)
    return sum(tensor.values for name, tensor in tensor_costs(spec, length).items() if name in kept)


def recomputed_flops(spec: ModelSpec, length: int, kept: Collection[str] | None) -> float:
    if kept is None:
        return 0.0
    return sum(tensor.flops for name, tensor in tensor_costs(spec, length).items() if name not in kept)


def _mixer_tensors(block: BlockSpec, embed: int, length: int) -> dict[str, TensorCost]:
    mixer = block.mixer
    mixer_cost = MIXERS[mixer.kind].cost(mixer, embed, length)
    mixing_flops = mixer_cost.mixing_flops / 3  # The backward pass has twice the forward's.
    if isinstance(mixer, AttentionSpec):
        context = mixer.heads * mixer.value_dim
        query = mixer.heads * mixer.head_dim + (context if mixer.output_gate else 0)
        widths = query, mixer.kv_heads * mixer.head_dim, mixer.kv_heads * mixer.value_dim
        tensors = {"context": TensorCost(context, mixing_flops)}
    elif isinstance(mixer, DeltaNetSpec):  # Its backward pass needs the states, which have no name.
        context = mixer.value_heads * mixer.value_dim
        key = mixer.key_heads * mixer.key_dim
        widths = key + context, key, context
        tensors = {_UNNAMED: TensorCost(0, mixing_flops)}
    else:
        return {_UNNAMED: TensorCost(0, 2 * mixer_cost.weights + mixing_flops)}
    # An output gate is kept with the queries.
    flops_per_value = 2 * (mixer_cost.weights - context * embed) / sum(widths)
    for name, width in zip(("query_proj", "key_proj", "value_proj"), widths, strict=True):
        tensors[name] = TensorCost(width, width * flops_per_value)
    if block.residual == "sequential" or block.post_attention_norm:  # Otherwise nothing reads it again.
        tensors["out_proj"] = TensorCost(embed, 2 * context * embed)
    return tensors


def _feed_forward_tensors(block: BlockSpec, embed: int) -> dict[str, TensorCost]:
    first = 0.0
    others = 0.0
    if block.mlp:
        first += block.mlp.hidden
        others += block.mlp.hidden * (len(block.mlp.activations) - 1)
    if block.moe:
        routed = cost.experts_run(block.moe) * block.moe.hidden
        first += routed
        others += routed * (len(block.moe.activations) - 1)
    tensors = {"mlpwi_0": TensorCost(first, 2 * embed * first), "mlpwi_1": TensorCost(others, 2 * embed * others)}
    if block.post_mlp_norm:  # Otherwise nothing reads it again.
        tensors["mlpwo"] = TensorCost(embed, 2 * embed * first)
    return tensors
