"""A model's first weights. Each depends on the seed and its own name alone: not on the mesh or the hardware."""

import functools
import math
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model.weights import Tree, WeightSpec, path_name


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
