"""Collectives for use inside `shard_map`, in the forms that the accelerators' compilers handle."""

import functools

import jax
from jax import lax


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def all_gather_weight(shard: jax.Array, mesh_axes: tuple[str, ...], dimension: int) -> jax.Array:
    """Joins the shards of a weight along `dimension`. Its gradient is a reduce-scatter that stays where it is.

    A weight's gradient is summed over the trips of a loop, such as the micro batches. The TPU compiler tries to move
    such a reduce-scatter behind the loop. That would hold the whole gradient on every chip, and where the gradient
    changes its type before it is summed, the compiler crashes.
    """
    return lax.all_gather(shard, mesh_axes, axis=dimension, tiled=True)


def _forward(shard: jax.Array, mesh_axes: tuple[str, ...], dimension: int) -> tuple[jax.Array, None]:
    return all_gather_weight(shard, mesh_axes, dimension), None


def _backward(mesh_axes: tuple[str, ...], dimension: int, _: None, grad: jax.Array) -> tuple[jax.Array]:
    scattered = lax.psum_scatter(grad, mesh_axes, scatter_dimension=dimension, tiled=True)
    return (lax.optimization_barrier(scattered),)


all_gather_weight.defvjp(_forward, _backward)
