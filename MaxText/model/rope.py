"""Positions as angles: rotary embedding with its scalings, and sinusoids."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.errors import Refusal
from MaxText.kernels.rotary import turn_pairs
from MaxText.model.spec import RopeSpec
from MaxText.pyconfig.sections.model import PositionKeys


def rope_spec(keys: PositionKeys, head_dim: int, is_local: bool = False) -> RopeSpec | None:
    """Returns the rotation of a head of this size, or None if `partial_rotary_factor` leaves it no channel."""
    rope = _whole_rope(keys, head_dim, is_local)
    proportion = keys.local_rope_proportion if is_local else keys.global_rope_proportion
    if rope is None or proportion == 1:
        return rope
    turning = int(proportion * len(rope.frequencies))

    def fastest(frequencies: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(frequency if pair < turning else 0.0 for pair, frequency in enumerate(frequencies))

    return dataclasses.replace(
        rope, frequencies=fastest(rope.frequencies), long_frequencies=fastest(rope.long_frequencies)
    )


def _whole_rope(keys: PositionKeys, head_dim: int, is_local: bool) -> RopeSpec | None:
    channels = int(head_dim * keys.partial_rotary_factor)
    if channels % 2:
        raise Refusal(
            f"Rotary positions turn pairs of channels, but partial_rotary_factor={keys.partial_rotary_factor} of a "
            f"head of {head_dim} is {channels}. Change head_dim or the factor to make that even."
        )
    if not channels:
        return None
    exponents = np.arange(0, channels, 2) / channels
    interleaved = keys.rope_type == "llama3.1" or (keys.rope_type == "yarn" and keys.rope_interleave)
    if is_local and keys.local_rope_max_timescale > 0:
        return RopeSpec(tuple(_unscaled(keys, keys.local_rope_max_timescale, exponents).tolist()), interleaved)
    if keys.rope_type == "yarn":
        frequencies = _yarn(keys, keys.rope_theta**-exponents)
    else:
        frequencies = _unscaled(keys, keys.rope_max_timescale, exponents)
    if keys.rope_type == "llama3.1":
        frequencies = _llama3(keys, frequencies)
    frequencies = frequencies / keys.rope_linear_scaling_factor
    if keys.rope_type == "longrope":
        return _longrope(keys, frequencies)
    amplitude = yarn_amplitude(keys.rope_factor, keys.mscale) if keys.rope_type == "yarn" else 1.0
    return RopeSpec(tuple(frequencies.tolist()), interleaved, amplitude)


def yarn_amplitude(factor: float, mscale: float) -> float:
    """Returns the factor by which YaRN sharpens attention in a longer context."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def longrope_amplitude(factor: float, original_length: int, mscale: float) -> float:
    """Returns the factor by which LongRoPE sharpens attention, at every length."""
    return math.sqrt(1 + mscale * math.log(max(factor, 1), original_length))


def _unscaled(keys: PositionKeys, max_timescale: float, exponents: np.ndarray) -> np.ndarray:
    ratio = max_timescale / keys.rope_min_timescale
    return 1 / (keys.rope_min_timescale * ratio**exponents)


def _longrope(keys: PositionKeys, frequencies: np.ndarray) -> RopeSpec:
    """Slows each pair by a factor of its own, from one list in short documents and from another in long ones."""
    for name in ("longrope_short_factor", "longrope_long_factor"):
        count = len(getattr(keys, name))
        if count != len(frequencies):
            raise Refusal(f"{name} has {count} entries. Give one for each of the {len(frequencies)} rotary pairs.")
    return RopeSpec(
        frequencies=tuple((frequencies / keys.longrope_short_factor).tolist()),
        amplitude=longrope_amplitude(keys.rope_factor, keys.original_seq_len, keys.mscale),
        long_frequencies=tuple((frequencies / keys.longrope_long_factor).tolist()),
        short_length=keys.original_seq_len,
    )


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

    first = max(pair_that_turns(keys.beta_fast), 0)
    last = min(pair_that_turns(keys.beta_slow), 2 * pairs - 1)
    if keys.rope_truncate:
        first = math.floor(first)
        last = math.ceil(last)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    return frequencies * (1 - slowed + slowed / keys.rope_factor)


def sinusoids(positions: jax.Array, width: int) -> jax.Array:
    """Returns [batch, length, width]: all sines, then all cosines, with timescales from 1 to 10,000."""
    angles = positions[..., None] * jnp.asarray(np.geomspace(1, 1e-4, width // 2), jnp.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles), jnp.zeros((*positions.shape, width % 2))], axis=-1)


def rotate(x: jax.Array, positions: jax.Array, spec: RopeSpec, segment_ids: jax.Array | None = None) -> jax.Array:
    """Rotates the leading channels of `x` [batch, length, heads, channels] by `positions` [batch, length]."""
    frequencies = jnp.asarray(spec.frequencies, jnp.float32)
    if spec.long_frequencies:
        is_long = _last_positions(positions, segment_ids) >= spec.short_length
        frequencies = jnp.where(is_long[..., None, None], jnp.asarray(spec.long_frequencies, jnp.float32), frequencies)
    angles = positions[..., None, None] * frequencies
    # Without the barrier, XLA fuses the trigonometry into its user and repeats it for every head.
    cos, sin = jax.lax.optimization_barrier((spec.amplitude * jnp.cos(angles), spec.amplitude * jnp.sin(angles)))
    return turn_pairs(x, cos, sin, spec.interleaved)


def _last_positions(positions: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    """Returns, for each token, the position of its document's last one."""
    if segment_ids is None:
        return positions[:, -1:]
    index = jnp.arange(positions.shape[1])
    ends_document = segment_ids != jnp.roll(segment_ids, -1, axis=1)
    last_index = jax.lax.cummin(jnp.where(ends_document, index, index[-1]), axis=1, reverse=True)
    return positions + last_index - index
