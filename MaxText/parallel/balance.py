"""Checks that the mesh really divides the weights and the batch."""

import math
from typing import Any

import jax

from MaxText import console
from MaxText.errors import Refusal
from MaxText.parallel.layout import Layout
from MaxText.parallel.mesh import describe_mesh

_REPLICATING = ("data", "stage", "autoregressive")


def check_weight_split(layout: Layout, weights: Any, tolerance: float) -> None:
    """Refuses a mesh that leaves a tree of `WeightSpec` unevenly split. Norms and biases are too small to count."""
    splitting = [axis for axis in layout.mesh.axis_names if axis not in _REPLICATING]
    even_total = 0.0
    surplus = {}
    for path, weight in jax.tree.leaves_with_path(weights):
        if len(weight.shape) > 1 and weight.init.kind != "constant":
            used = [axis for axes in layout.assign(weight.stored_axes, weight.stored_shape) for axis in axes]
            size = math.prod(weight.stored_shape)
            even = size / layout.size(splitting)
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            even_total += even
            surplus[name, weight.stored_shape] = size / layout.size(set(used) & set(splitting)) - even
    if (excess := sum(surplus.values()) / even_total) > tolerance:
        name, shape = max(surplus, key=lambda entry: surplus[entry])
        raise Refusal(
            f"On the mesh {describe_mesh(layout.mesh)}, a device holds {excess:.1%} more than its even share of the "
            f"weights, over sharding_tolerance={tolerance}. The largest cause is {name} {list(shape)}.\n"
            "Choose mesh sizes that divide it, check logical_axis_rules, or raise sharding_tolerance."
        )


def check_batch_split(layout: Layout, rows: int) -> None:
    axes = layout.offered("activation_batch")
    if rows % layout.size(axes):
        console.warn_once(
            f"a micro batch of {rows} sequences does not divide over the {layout.size(axes)} devices of "
            f"{', '.join(axes)}, so some repeat the work of others. Raise per_device_batch_size, or move devices to "
            "the tensor axis."
        )
