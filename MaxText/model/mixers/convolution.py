"""The short causal convolution of each channel, which stays within a document, in training and from a cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from MaxText.kernels.running_sum import running_sum
from MaxText.model.execution import Context
from MaxText.model.weights import Init, declare


class Filter(NamedTuple):
    """A convolution's weights."""

    taps: jax.Array  # [taps, *channels]. The last one is the token's own.
    bias: jax.Array | None = None  # [1, *channels]


def declare_taps(count: int, channels: dict[str, int]) -> jax.Array:
    """`channels` has the size of each logical axis. The weight's name must end in `_conv`."""
    return declare((count, *channels.values()), (None, *channels), Init("normal", count**-0.5), "vector")


def segments_of(context: Context, x: jax.Array) -> jax.Array:
    """Returns the segment ids [batch, length] of a mixer's input."""
    return jnp.ones(x.shape[:2], jnp.int32) if context.segment_ids is None else context.segment_ids


def document_starts(segments: jax.Array) -> jax.Array:
    """Marks where one document follows another. Padding counts as part of the document before it."""
    return (segments != 0) & (segments != jnp.roll(segments, 1, axis=1))


def convolve(x: jax.Array, weights: Filter, starts: jax.Array) -> jax.Array:
    """Maps [batch, length, *channels] to the same shape in float32."""
    documents = running_sum(starts.astype(jnp.int32)).reshape(starts.shape + (1,) * (x.ndim - 2))
    total = x.astype(jnp.float32) * weights.taps[-1]
    for distance in range(1, len(weights.taps)):
        earlier = jnp.where(_delayed(documents, distance) == documents, _delayed(x, distance), 0)
        total += earlier.astype(jnp.float32) * weights.taps[-1 - distance]
    return total if weights.bias is None else total + weights.bias


def convolve_last(inputs: jax.Array, weights: Filter) -> jax.Array:
    """Maps the latest inputs [batch, taps, *channels] to the last token's float32 output [batch, 1, *channels]."""
    total = (inputs.astype(jnp.float32) * weights.taps).sum(1, keepdims=True)
    return total if weights.bias is None else total + weights.bias


def last_inputs(x: jax.Array, segments: jax.Array, taps: int) -> jax.Array:
    """Returns [batch, taps, channels] of a prompt's last tokens before its padding, with zeros before its first."""
    padded = jnp.pad(x, [(0, 0), (taps, 0), (0, 0)])
    index = jnp.count_nonzero(segments, axis=1)[:, None] + jnp.arange(taps)
    return jnp.take_along_axis(padded, index[..., None], axis=1)


def _delayed(x: jax.Array, distance: int) -> jax.Array:
    """Moves [batch, length, ...] towards later tokens, with zeros before the first."""
    return jnp.pad(x, [(0, 0), (distance, 0)] + [(0, 0)] * (x.ndim - 2))[:, : x.shape[1]]
