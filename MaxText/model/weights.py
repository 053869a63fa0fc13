"""Weights are declared in NNX modules and live outside them, in a plain tree."""

import dataclasses
from typing import Any, Generic, Literal, TypeVar

import jax
from flax import nnx

Tree = dict[str, Any]
Module = TypeVar("Module", bound=nnx.Module)


@dataclasses.dataclass(frozen=True)
class Init:
    kind: Literal["normal", "truncated", "constant"]
    scale: float | tuple[float, ...]  # The deviation or the constant. A tuple has one for each entry of axis 1.


ZEROS = Init("constant", 0.0)


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """Shape, logical axes and initialiser of one layer's weight, and how the layers are stacked."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    init: Init
    layers: int = 0
    layer_axis: int = 0

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self._with_layers(self.shape, self.layers)

    @property
    def stored_axes(self) -> tuple[str | None, ...]:
        return self._with_layers(self.axes, "layers")

    def _with_layers(self, entries: tuple[Any, ...], entry: Any) -> tuple[Any, ...]:
        return (*entries[: self.layer_axis], entry, *entries[self.layer_axis :]) if self.layers else entries


def declare(shape: tuple[int, ...], axes: tuple[str | None, ...], init: Init) -> Any:
    return nnx.Param(WeightSpec(shape, axes, init))


class Blueprint(Generic[Module]):
    """A module split once into its structure and its declared weights."""

    def __init__(self, module: Module) -> None:
        self._structure, state = nnx.split(module)
        self.weights: Tree = nnx.to_pure_dict(state)

    def bind(self, params: Tree) -> Module:
        return nnx.merge(self._structure, params)


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
