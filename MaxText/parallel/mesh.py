"""Arranges devices into the named mesh, and checks that it really divides the weights and the batch."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from MaxText import console
from MaxText.errors import Refusal
from MaxText.parallel import hardware
from MaxText.parallel.layout import Layout
from MaxText.pyconfig.sections.cluster import MeshKeys, axis_key

_REPLICATING = ("data", "stage", "autoregressive")


def build_layout(keys: MeshKeys, devices: Sequence[Any]) -> Layout:
    slices = count_slices(keys, devices)
    within = axis_sizes(keys, "ici", len(devices) // slices)
    across = axis_sizes(keys, "dcn", slices)
    names = list(keys.mesh_axes)
    if within.get("stage", 1) * across.get("stage", 1) > 1:  # Stages talk least, so they get the slowest links.
        names.sort(key=lambda name: name != "stage")
    grid = _arrange(keys, devices, [within[name] for name in names], [across[name] for name in names])
    return Layout(Mesh(grid, tuple(names)), keys.logical_axis_rules)


def count_slices(keys: MeshKeys, devices: Sequence[Any]) -> int:
    reported = len({slice_of(device) for device in devices})
    if keys.num_slices in (-1, reported):
        return reported
    if devices[0].platform == "tpu" or len(devices) % keys.num_slices:
        raise Refusal(
            f"num_slices={keys.num_slices} does not fit {len(devices)} devices in {reported} slice(s). Set it to -1."
        )
    return keys.num_slices


def axis_sizes(keys: MeshKeys, network: str, count: int) -> dict[str, int]:
    """Returns the sizes of the ici or dcn axes, with the -1 filled in so that they multiply to `count`."""
    sizes = {axis: getattr(keys, axis_key(network, axis)) for axis in keys.mesh_axes}
    open_axes = [axis for axis, size in sizes.items() if size == -1]
    fixed = math.prod(size for size in sizes.values() if size != -1)
    named = " ".join(f"{axis_key(network, axis)}={size}" for axis, size in sizes.items() if size != 1)
    if len(open_axes) > 1:
        raise Refusal(f"{named}: only one of these may be -1. Give the others a size.")
    if count % fixed or (not open_axes and fixed != count):
        unit = "device(s) in a slice" if network == "ici" else "slice(s)"
        raise Refusal(
            f"The mesh does not fit: {named or f'the {network}_* keys'} ask(s) for "
            f"{'a multiple of ' if open_axes else ''}{fixed}, but there are {count} {unit}.\n"
            f"Choose sizes whose product is {count}; one of them may be -1."
        )
    return sizes | dict.fromkeys(open_axes, count // fixed)


def describe_mesh(mesh: Mesh) -> str:
    return " x ".join(f"{axis}={size}" for axis, size in mesh.shape.items() if size > 1) or "one device"


def slice_of(device: Any) -> int:
    if device.platform == "cpu":
        return 0
    if device.platform == "gpu" and hasattr(device, "coords") and hardware.is_described(device):
        return device.coords[0]  # Its slice_index is always 0.
    return getattr(device, "slice_index", 0) or 0


def _arrange(keys: MeshKeys, devices: Sequence[Any], within: list[int], across: list[int]) -> np.ndarray:
    ordered = sorted(devices, key=lambda device: (slice_of(device), device.process_index, device.id))
    size = math.prod(within)
    slices = np.empty(math.prod(across), object)
    for index in range(len(slices)):
        slices[index] = _arrange_slice(keys, ordered[index * size : (index + 1) * size], within)
    return np.block(slices.reshape(across).tolist())


def _arrange_slice(keys: MeshKeys, devices: Sequence[Any], shape: list[int]) -> np.ndarray:
    if keys.custom_mesh:
        others, ring = map(int, keys.custom_mesh.removeprefix("hybrid_ring_").split("x"))
        return ring_mesh(devices, shape, ring, others, f"custom_mesh={keys.custom_mesh}")
    if keys.optimize_mesh_for_tpu_v6e:
        return ring_mesh(devices, shape, 4, 2, "optimize_mesh_for_tpu_v6e")
    try:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=keys.allow_split_physical_axes)
    except RuntimeError:
        sizes = " x ".join(str(size) for size in shape if size > 1)
        raise Refusal(
            f"A {sizes} mesh does not map onto whole axes of this TPU slice. "
            "Set allow_split_physical_axes=true, or choose other ici_* sizes."
        ) from None


def ring_mesh(devices: Sequence[Any], shape: Sequence[int], ring: int, others: int, asked: str) -> np.ndarray:
    """Tiles the slice with 2 x (ring / 2) rings, which form the axis of that size. The other axis joins the tiles."""
    sizes = [size for size in shape if size > 1]
    if devices[0].platform != "tpu" or len(devices) != ring * others or sorted(sizes) != sorted([ring, others]):
        raise Refusal(
            f"{asked} needs a TPU slice of {ring * others} chips and two ici_* sizes, {others} and {ring}; "
            f"here are {len(devices)} {devices[0].platform} device(s) and the sizes {sizes}."
        )
    grid = np.empty(np.max([device.coords[:2] for device in devices], axis=0) + 1, object)
    for device in devices:
        grid[tuple(device.coords[:2])] = device
    half = ring // 2
    tiles = grid.reshape(-1, 2, grid.shape[1] // half, half).swapaxes(1, 2).copy()
    tiles[:, :, 1] = tiles[:, :, 1, ::-1].copy()  # Out along one row, and back along the other.
    tiles[1::2] = tiles[1::2, ::-1].copy()  # Consecutive tiles touch.
    rings = tiles.reshape(others, ring)
    return (rings if sizes[1] == ring else rings.T).reshape(shape)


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
