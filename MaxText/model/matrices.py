"""Which weights are a layer's matrices, for what treats those apart: Muon, and quantization."""

from typing import NamedTuple

from MaxText.model.weights import WeightSpec

_STACKING = ("layers", "exp", "qkv", "num_activations")


class Sides(NamedTuple):
    """Stored axes. The others stack separate matrices."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def matrix_sides(name: str, weight: WeightSpec) -> Sides | None:
    """None for embeddings, the head, norms, biases and routers."""
    axes = [index for index, axis in enumerate(weight.stored_axes) if axis not in _STACKING]
    if not weight.layers or len(axes) < 2 or weight.init.kind == "constant" or "/gate/" in name:
        return None
    inputs = len(axes) - 1 if "/out/" in name else 1
    return Sides(tuple(axes[:inputs]), tuple(axes[inputs:]))
