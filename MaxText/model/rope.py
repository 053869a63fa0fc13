"""Rotary position embedding."""

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.errors import Refusal
from MaxText.model.spec import RopeSpec
from MaxText.pyconfig.sections.model import PositionKeys


def rope_spec(keys: PositionKeys, channels: int) -> RopeSpec:
    if channels % 2:
        raise Refusal(f"Rotary positions turn pairs of channels, but head_dim={channels} is odd.")
    shortest, longest = keys.rope_min_timescale, keys.rope_max_timescale
    timescales = shortest * (longest / shortest) ** (np.arange(0, channels, 2) / channels)
    return RopeSpec(tuple((1 / timescales).tolist()))


def rotate(x: jax.Array, positions: jax.Array, spec: RopeSpec) -> jax.Array:
    """Turns the leading channels of `x` [batch, length, heads, channels]."""
    pairs = len(spec.frequencies)
    angles = positions[..., None, None] * jnp.asarray(spec.frequencies, jnp.float32)
    # Without the barrier, XLA fuses the trigonometry into its user and repeats it for every head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    shape, axis = ((pairs, 2), -1) if spec.interleaved else ((2, pairs), -2)
    first, second = jnp.unstack(x[..., : 2 * pairs].reshape(*x.shape[:-1], *shape), axis=axis)
    turned = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis).astype(x.dtype)
    return jnp.concatenate([turned.reshape(*x.shape[:-1], -1), x[..., 2 * pairs :]], axis=-1)
