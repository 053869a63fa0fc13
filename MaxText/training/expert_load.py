"""What training does with the count of tokens that chose each expert: reports it, and steers the routing bias."""

import jax
import jax.numpy as jnp
from flax import traverse_util

from MaxText.model.execution import Aux
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree


def describe(aux: Aux) -> dict[str, jax.Array]:
    """Returns the metrics. A load of 1 is an even share. Layers are numbered among those that have experts."""
    expert_counts = aux["expert_counts"]  # [layers, experts]
    load = expert_counts * expert_counts.shape[1] / jnp.maximum(expert_counts.sum(1, keepdims=True), 1)
    metrics = {f"learning/moe_load/expert_{index:03d}": mean for index, mean in enumerate(jnp.unstack(load.mean(0)))}
    if "moe_dropped" in aux:
        metrics["learning/moe_dropped_fraction"] = aux["moe_dropped"].sum() / jnp.maximum(expert_counts.sum(), 1)
    metrics["learning/moe_max_load"] = load.max(1)
    return metrics


def steer_biases(model: Transformer, before: Tree, updated: Tree, expert_counts: jax.Array, rate: float) -> Tree:
    """Returns `updated`, with each routing bias moved by `rate` from where it was `before`, towards an even load.

    `expert_counts` is [layers with experts, experts]: the decoder's in order, then those of multi-token prediction.
    """
    changes = rate * jnp.sign(expert_counts.mean(1, keepdims=True) - expert_counts)
    by_name = {}
    start = 0
    for group in model.spec.groups:
        suffixes = [suffix for suffix, block in group.pattern if block.moe]
        stop = start + group.repeats * len(suffixes)
        for index, suffix in enumerate(suffixes):
            stacked = jnp.moveaxis(changes[start + index : stop : len(suffixes)], 0, model.execution.layer_axis)
            by_name[f"decoder/{group.name}/MoeBlock_0{suffix}/gate/bias"] = stacked
        start = stop
    for depth, change in enumerate(changes[start:], 1):
        by_name[f"mtp/depth_{depth}/block/MoeBlock_0/gate/bias"] = change

    old = traverse_util.flatten_dict(before, sep="/")
    new = traverse_util.flatten_dict(updated, sep="/")
    for name, change in by_name.items():
        new[name] = (old[name] + change).astype(old[name].dtype)
    return traverse_util.unflatten_dict(new, sep="/")
