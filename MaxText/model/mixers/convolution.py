"""The short causal convolution of each channel, which stays within a document, in training and from a cache."""

import functools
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
    total = _convolved(x, weights.taps, documents)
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


@jax.custom_vjp
def _convolved(x: jax.Array, taps: jax.Array, documents: jax.Array) -> jax.Array:
    """Autodiff would keep a shifted copy of `x` for each tap."""
    return _weighted_sum(_neighbours(x, documents, len(taps), direction=-1), taps)


def _forward(x: jax.Array, taps: jax.Array, documents: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return _convolved(x, taps, documents), (x, taps, documents)


def _backward(saved: tuple[jax.Array, ...], grad: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x, taps, documents = saved
    later_grads = _neighbours(grad.astype(x.dtype), documents, len(taps), direction=1)
    taps_grad = jnp.stack([(later * x).sum((0, 1)) for later in reversed(later_grads)])
    return _weighted_sum(later_grads, taps).astype(x.dtype), taps_grad.astype(taps.dtype), None


_convolved.defvjp(_forward, _backward)


def _weighted_sum(neighbours: list[jax.Array], taps: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, (x * taps[-1 - distance] for distance, x in enumerate(neighbours)))


def _neighbours(x: jax.Array, documents: jax.Array, count: int, direction: int) -> list[jax.Array]:
    """Returns, in float32, what lies 0, 1, 2... tokens away in that direction. Beyond the document that is zero."""
    reach = count - 1
    padding = [(0, 0), (reach, 0) if direction < 0 else (0, reach)] + [(0, 0)] * (x.ndim - 2)
    padded = jnp.pad(x, padding)
    padded_documents = jnp.pad(documents, padding)
    found = [x]
    for distance in range(1, count):
        first = reach - distance if direction < 0 else distance
        there = slice(first, first + x.shape[1])
        found.append(jnp.where(padded_documents[:, there] == documents, padded[:, there], 0))
    return [each.astype(jnp.float32) for each in found]
