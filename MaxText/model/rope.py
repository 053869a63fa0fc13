"""Positions as angles: rotary embedding with its scalings, and sinusoids."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.errors import Refusal
from MaxText.kernels.rotary import turn_pairs
from MaxText.model.spec import RopeSpec
from MaxText.pyconfig.sections.model import PositionKeys


def rope_spec(keys: PositionKeys, head_dim: int) -> RopeSpec | None:
    """Returns the rotation of a head of this size, or None if `partial_rotary_factor` leaves it no channel."""
    channels = int(head_dim * keys.partial_rotary_factor)
    if channels % 2:
        raise Refusal(
            f"Rotary positions turn pairs of channels, but partial_rotary_factor={keys.partial_rotary_factor} of a "
            f"head of {head_dim} is {channels}. Change head_dim or the factor to make that even."
        )
    if not channels:
        return None
    exponents = np.arange(0, channels, 2) / channels
    if keys.rope_type == "yarn":
        frequencies = _yarn(keys, keys.rope_theta**-exponents)
    else:
        ratio = keys.rope_max_timescale / keys.rope_min_timescale
        frequencies = 1 / (keys.rope_min_timescale * ratio**exponents)
    if keys.rope_type == "llama3.1":
        frequencies = _llama3(keys, frequencies)
    return RopeSpec(
        tuple((frequencies / keys.rope_linear_scaling_factor).tolist()),
        interleaved=keys.rope_type != "default",
        amplitude=yarn_amplitude(keys.rope_factor, keys.mscale) if keys.rope_type == "yarn" else 1.0,
    )


def yarn_amplitude(factor: float, mscale: float) -> float:
    """Returns the factor by which YaRN sharpens attention in a longer context."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _llama3(keys: PositionKeys, frequencies: np.ndarray) -> np.ndarray:
    """Slows the pairs that turn few times in the original context, keeps the fast ones, and blends those between."""
    turns = frequencies * keys.llama3_rope_original_seq_len / (2 * math.pi)
    bounds = (keys.llama3_rope_low_freq_factor, keys.llama3_rope_high_freq_factor)
    return frequencies * np.interp(turns, bounds, (1 / keys.llama3_rope_factor, 1))


def _yarn(keys: PositionKeys, frequencies: np.ndarray) -> np.ndarray:
    """Slows the pairs along a ramp, from the one that turns `beta_fast` times to the one that turns `beta_slow`."""
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(keys.original_seq_len / (2 * math.pi * times), keys.rope_theta)

    first = max(math.floor(pair_that_turns(keys.beta_fast)), 0)
    last = min(math.ceil(pair_that_turns(keys.beta_slow)), 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    return frequencies * (1 - slowed + slowed / keys.rope_factor)


def sinusoids(positions: jax.Array, width: int) -> jax.Array:
    """Returns [batch, length, width]: all sines, then all cosines, with timescales from 1 to 10,000."""
    angles = positions[..., None] * jnp.asarray(np.geomspace(1, 1e-4, width // 2), jnp.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles), jnp.zeros((*positions.shape, width % 2))], axis=-1)


def rotate(x: jax.Array, positions: jax.Array, spec: RopeSpec) -> jax.Array:
    """Rotates the leading channels of `x` [batch, length, heads, channels] by `positions` [batch, length]."""
    angles = positions[..., None, None] * jnp.asarray(spec.frequencies, jnp.float32)
    # Without the barrier, XLA fuses the trigonometry into its user and repeats it for every head.
    cos, sin = jax.lax.optimization_barrier((spec.amplitude * jnp.cos(angles), spec.amplitude * jnp.sin(angles)))
    return turn_pairs(x, cos, sin, spec.interleaved)
