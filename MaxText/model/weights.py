"""How weights are declared and initialised. NNX modules declare them, and their values live in a plain tree."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

Tree = dict[str, Any]
Module = TypeVar("Module", bound=nnx.Module)

# embedding: a table of tokens or positions.  head: the map to the logits.  matrix: a linear map inside a block.
# vector: a norm's scale, or a bias.  router: the map that scores the experts.
Role = Literal["embedding", "head", "matrix", "vector", "router"]


@dataclasses.dataclass(frozen=True)
class Init:
    """The distribution of a weight's first values."""

    kind: Literal["normal", "truncated", "constant"]
    scale: float | tuple[float, ...]  # The standard deviation or the constant. A tuple has one per entry of axis 1.


ZEROS = Init("constant", 0.0)
ONES = Init("constant", 1.0)


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """One weight of one layer, and how the layers' copies of it are stacked into the stored array.

    Optimizers and quantization ask a weight for its `role` and its axes, and never look at its name.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]  # The logical name of each axis, which `logical_axis_rules` maps to the mesh.
    init: Init
    role: Role
    input_axes: tuple[int, ...] = ()  # Those that a linear map sums over.
    batch_axes: tuple[int, ...] = ()  # Those that hold separate maps side by side: experts, or fused projections.
    layers: int = 0  # 0: the weight is not stacked.
    layer_axis: int = 0
    frozen: bool = False  # Training never changes it.

    @property
    def is_layer_matrix(self) -> bool:
        """Whether this is a matrix of the decoder's stacked layers. Those of multi-token prediction are not."""
        return self.role == "matrix" and self.layers > 0

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self._with_layers(self.shape, self.layers)

    @property
    def stored_axes(self) -> tuple[str | None, ...]:
        return self._with_layers(self.axes, "layers")

    @property
    def stored_input_axes(self) -> tuple[int, ...]:
        return self._stored_indices(self.input_axes)

    @property
    def stored_output_axes(self) -> tuple[int, ...]:
        others = self.input_axes + self.batch_axes
        return self._stored_indices([axis for axis in range(len(self.shape)) if axis not in others])

    def _with_layers(self, entries: tuple[Any, ...], entry: Any) -> tuple[Any, ...]:
        if not self.layers:
            return entries
        return (*entries[: self.layer_axis], entry, *entries[self.layer_axis :])

    def _stored_indices(self, axes: Sequence[int]) -> tuple[int, ...]:
        if not self.layers:
            return tuple(axes)
        return tuple(axis + 1 if axis >= self.layer_axis else axis for axis in axes)


class Joined(NamedTuple):
    """Modules of ours that Hugging Face keeps in one tensor, side by side along its outputs."""

    modules: tuple[str, ...]
    # whole: one after the other. head: taking turns, for each head. channel: taking turns, for each channel.
    by: Literal["whole", "head", "channel"] = "whole"
    heads_of: str = ""  # The module whose heads are meant, if it is not the first.


def declare(
    shape: tuple[int, ...],
    axes: tuple[str | None, ...],
    init: Init,
    role: Role,
    input_axes: tuple[int, ...] = (),
    batch_axes: tuple[int, ...] = (),
) -> Any:
    """Returns a module's parameter. It holds a `WeightSpec` until `Blueprint.bind` gives it an array."""
    return nnx.Param(WeightSpec(shape, axes, init, role, input_axes, batch_axes))


def freeze(part: Any) -> Any:
    """Marks a declared parameter, or all those of a module, as frozen. Returns its argument."""
    for _, node in nnx.iter_graph(part):
        if isinstance(node, nnx.Param):
            node.set_value(dataclasses.replace(node.get_value(), frozen=True))
    return part


class Blueprint(Generic[Module]):
    """A module, split once into its structure and the tree of its `WeightSpec`s."""

    def __init__(self, module: Module) -> None:
        self._structure, state = nnx.split(module)
        self.weights: Tree = nnx.to_pure_dict(state)

    def bind(self, params: Tree) -> Module:
        """Returns the module, ready to call with these values."""
        return nnx.merge(self._structure, params)


def path_name(path: Any) -> str:
    """Returns a leaf's name, such as `decoder/layers/mlp/wo/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


class _Truncation(NamedTuple):
    mass: float  # The share of a unit normal distribution that is kept.
    std: float  # The standard deviation of what is kept.


_TRUNCATIONS = {
    "normal": _Truncation(mass=1 - 2**-23, std=1.0),  # All but the infinite ends.
    "truncated": _Truncation(mass=math.erf(2**0.5), std=0.87962566103423978),  # Within two standard deviations.
}
_SMALLEST_HOST_DRAW = 2**18  # All weights up to this size share one compiled generator.


def initial_values(weights: Tree, abstract: Tree, seed: int, on_host: bool) -> Tree:
    """Returns arrays that are typed and sharded as `abstract` says.

    Each depends on the seed and its own name alone: not on the mesh or the hardware.
    `on_host` spares a CPU the seconds of compiling a generator for each weight.
    """

    def from_host(path: Any, weight: WeightSpec, like: Any) -> jax.Array:
        whole = _values(np.uint32(seed), path_name(path), weight, on_host=True).astype(like.dtype)
        return jax.make_array_from_callback(like.shape, like.sharding, whole.__getitem__)

    def on_devices(seed: jax.Array) -> Tree:
        def one(path: Any, weight: WeightSpec, like: Any) -> jax.Array:
            return _values(seed, path_name(path), weight, on_host=False).astype(like.dtype)

        return jax.tree.map_with_path(one, weights, abstract)

    if on_host:
        return jax.tree.map_with_path(from_host, weights, abstract)
    shardings = jax.tree.map(lambda like: like.sharding, abstract)
    return jax.jit(on_devices, out_shardings=shardings)(np.uint32(seed))


def _values(seed: Any, name: str, weight: WeightSpec, on_host: bool) -> Any:
    """Returns one weight in its stored shape. The layers are drawn first, so their stored axis changes no value."""
    numpy = np if on_host else jnp
    shape = (weight.layers or 1, *weight.shape)
    scale = np.asarray(weight.init.scale, np.float32)
    scale = scale.reshape(scale.shape + (1,) * (len(weight.shape) - 2))  # Several scales line up with axis 1.
    if weight.init.kind == "constant":
        values = numpy.broadcast_to(scale, shape)
    else:
        truncation = _TRUNCATIONS[weight.init.kind]
        draw = functools.partial(_draw, seed, np.uint32(zlib.crc32(name.encode())), truncation.mass)
        if on_host:  # A longer draw from the same key begins with the shorter one.
            size = math.prod(shape)
            unit = np.asarray(draw((max(size, _SMALLEST_HOST_DRAW),)))[:size].reshape(shape)
        else:
            unit = draw(shape)
        values = unit * (scale / np.float32(truncation.std))
    return numpy.moveaxis(values, 0, weight.layer_axis) if weight.layers else values[0]


@functools.partial(jax.jit, static_argnames="shape")
def _draw(seed: Any, name_hash: Any, mass: Any, shape: tuple[int, ...]) -> jax.Array:
    """Draws from the central `mass` of a unit normal distribution, by inverting its distribution function."""
    key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), name_hash)
    return 2**0.5 * jax.lax.erf_inv(mass * jax.random.uniform(key, shape, minval=-1))
