"""A model's first weights. Each depends on the seed and its own name alone: not on the mesh or the hardware."""

import functools
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model.weights import Tree, WeightSpec, path_name

# The share of a normal distribution that is kept, and its deviation then. Truncation is at two deviations.
_KEPT = {"normal": (1 - 2**-23, 1.0), "truncated": (math.erf(2**0.5), 0.87962566103423978)}
_SHARED_SIZE = 2**18


def initial_values(weights: Tree, abstract: Tree, seed: int, on_host: bool) -> Tree:
    """Sharded as `abstract` says. `on_host` spares a CPU the seconds of compiling a generator for each weight."""

    def values(seed: Any, path: Any, weight: WeightSpec, like: Any) -> Any:
        shape, xp = (weight.layers or 1, *weight.shape), np if on_host else jnp
        scale = np.asarray(weight.init.scale, np.float32)
        scale = scale.reshape(scale.shape + (1,) * (len(weight.shape) - 2))
        if weight.init.kind == "constant":
            drawn = xp.broadcast_to(scale, shape)
        else:
            (kept, deviation), size = _KEPT[weight.init.kind], math.prod(shape)
            draw = functools.partial(_draw, seed, np.uint32(zlib.crc32(path_name(path).encode())), kept)
            # A longer draw from the same key begins with the shorter one.
            unit = np.asarray(draw((max(size, _SHARED_SIZE),)))[:size].reshape(shape) if on_host else draw(shape)
            drawn = unit * (scale / np.float32(deviation))
        return (xp.moveaxis(drawn, 0, weight.layer_axis) if weight.layers else drawn[0]).astype(like.dtype)

    def placed(path: Any, weight: WeightSpec, like: Any) -> jax.Array:
        whole = values(np.uint32(seed), path, weight, like)
        return jax.make_array_from_callback(like.shape, like.sharding, whole.__getitem__)

    def all_values(seed: jax.Array) -> Tree:
        return jax.tree.map_with_path(functools.partial(values, seed), weights, abstract)

    if on_host:
        return jax.tree.map_with_path(placed, weights, abstract)
    shardings = jax.tree.map(lambda like: like.sharding, abstract)
    return jax.jit(all_values, out_shardings=shardings)(np.uint32(seed))


@functools.partial(jax.jit, static_argnames="shape")
def _draw(seed: Any, name: Any, kept: Any, shape: tuple[int, ...]) -> jax.Array:
    key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), name)
    return 2**0.5 * jax.lax.erf_inv(kept * jax.random.uniform(key, shape, minval=-1))
