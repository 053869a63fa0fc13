"""Weights are declared in NNX modules and live outside them, in a plain tree."""

import dataclasses
import zlib
from typing import Any, Generic, Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

Tree = dict[str, Any]
Module = TypeVar("Module", bound=nnx.Module)

_TRUNCATED_STD = 0.87962566103423978  # Of a unit normal cut at two deviations.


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

    def draw(self, key: jax.Array, dtype: jnp.dtype) -> jax.Array:
        shape = (self.layers or 1, *self.shape)
        if self.init.kind == "normal":
            values = jax.random.normal(key, shape)
        elif self.init.kind == "truncated":
            values = jax.random.truncated_normal(key, -2, 2, shape) / _TRUNCATED_STD
        else:
            values = jnp.ones(shape)
        scale = jnp.asarray(self.init.scale)
        values = (values * scale.reshape(scale.shape + (1,) * (len(self.shape) - 2))).astype(dtype)
        return jnp.moveaxis(values, 0, self.layer_axis) if self.layers else values[0]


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


def initial_values(weights: Tree, key: jax.Array, dtype: jnp.dtype) -> Tree:
    """Each weight depends on the key and its own name alone."""
    return jax.tree.map_with_path(
        lambda path, weight: weight.draw(jax.random.fold_in(key, zlib.crc32(path_name(path).encode())), dtype), weights
    )
