"""Turns pairs of channels by given angles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def turn_pairs(x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> jax.Array:
    """Rotates `x` [..., channels] by `cos` and `sin` [..., pairs]. Channels past the pairs stay as they are."""
    forms = {"tpu": _by_product, "default": _by_halves}
    return jax.lax.platform_dependent(
        x, cos, sin, **{name: functools.partial(form, interleaved=interleaved) for name, form in forms.items()}
    )


def _by_halves(x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> jax.Array:
    pairs = cos.shape[-1]
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    first, second = jnp.unstack(x[..., : 2 * pairs].reshape(*x.shape[:-1], *shape), axis=axis)
    turned = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis).astype(x.dtype)
    return jnp.concatenate([turned.reshape(*x.shape[:-1], -1), x[..., 2 * pairs :]], axis=-1)


def _by_product(x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> jax.Array:
    """A TPU would store each half of a head, padded to a whole one. Swapping them by a product stores nothing."""
    pairs = cos.shape[-1]
    channels = x.shape[-1]
    first, second = np.arange(2 * pairs).reshape(-1, 2).T if interleaved else np.arange(2 * pairs).reshape(2, -1)
    swap = np.zeros((channels, channels), x.dtype)
    swap[second, first] = -1
    swap[first, second] = 1

    def by_channel(values: jax.Array, rest: float) -> jax.Array:
        both = jnp.repeat(values, 2, axis=-1) if interleaved else jnp.tile(values, 2)
        return jnp.pad(both, [(0, 0)] * (both.ndim - 1) + [(0, channels - 2 * pairs)], constant_values=rest)

    swapped = jnp.dot(x, swap, precision="highest" if x.dtype == jnp.float32 else None)
    return (x * by_channel(cos, 1) + swapped * by_channel(sin, 0)).astype(x.dtype)
