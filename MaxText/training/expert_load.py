"""What training does with the count of tokens that chose each expert: reports it, and steers the routing bias."""

import jax
import jax.numpy as jnp
from flax import traverse_util

from MaxText.model.execution import Aux
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree


def describe(aux: Aux) -> dict[str, jax.Array]:
    """A load of 1 is an even share. Layers are numbered among those that have experts."""
    expert_counts = aux["moe_visits"]  # [layers, experts]
    load = expert_counts * expert_counts.shape[1] / jnp.maximum(expert_counts.sum(1, keepdims=True), 1)
    metrics = {f"learning/moe_load/expert_{index:03d}": mean for index, mean in enumerate(jnp.unstack(load.mean(0)))}
    if "moe_dropped" in aux:
        metrics["learning/moe_dropped_fraction"] = aux["moe_dropped"].sum() / jnp.maximum(expert_counts.sum(), 1)
    return metrics | {"learning/moe_max_load": load.max(1)}


def steered(model: Transformer, before: Tree, updated: Tree, expert_counts: jax.Array, rate: float) -> Tree:
    """`updated`, with each routing bias one step from where it was `before`, towards an even load."""
    steps = rate * jnp.sign(expert_counts.mean(1, keepdims=True) - expert_counts)
    by_path = {}
    group = model.spec.groups[-1]  # The only one with experts.
    layers = group.repeats * len(group.pattern)
    for index, (suffix, _) in enumerate(group.pattern):
        stacked = jnp.moveaxis(steps[index : layers : len(group.pattern)], 0, model.execution.layer_axis)
        by_path[f"decoder/{group.name}/MoeBlock_0{suffix}/gate/bias"] = stacked
    for depth, step in enumerate(steps[layers:], 1):
        by_path[f"mtp/depth_{depth}/block/MoeBlock_0/gate/bias"] = step
    old, new = (traverse_util.flatten_dict(tree, sep="/") for tree in (before, updated))
    new |= {path: (old[path] + step).astype(old[path].dtype) for path, step in by_path.items()}
    return traverse_util.unflatten_dict(new, sep="/")
