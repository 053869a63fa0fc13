"""Dropout whose mask depends on the key alone, not on the mesh."""

import jax
import jax.numpy as jnp


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if key is None or not rate:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def subkey(key: jax.Array | None, index: int | jax.Array) -> jax.Array | None:
    return None if key is None else jax.random.fold_in(key, index)
