"""What a remat policy keeps in memory, and what it computes again, for one token."""

import collections
from collections.abc import Collection

from MaxText.model import cost
from MaxText.model.spec import BlockSpec, ModelSpec, TensorCost

LAYER_INPUT = "decoder_layer_input"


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
    tensors = block.mixer.remat_tensors(embed, length)
    if block.residual != "sequential" and not block.post_attention_norm:  # Nothing reads it again.
        tensors.pop("out_proj", None)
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
