"""What all attention back ends agree on.

A back end takes `query` [batch, queries, heads, channels], already scaled, and `key` and `value`
[batch, keys, kv_heads, channels]. `segments` [batch, keys] numbers the documents of each sequence, in runs; None means
one document per sequence. `sinks` [heads] are scores that join each softmax without a value.
In sparse attention, `chosen` [batch, queries, keys] marks the keys that each query reads: at least one, and only such
as it could see anyway. It returns [batch, queries, heads, value channels].
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.matmul import Matmul
from MaxText.kernels.running_sum import running_sum

MASKED = -0.7 * float(jnp.finfo(jnp.float32).max)  # Finite, so that a fully masked block gives no NaN.


@dataclasses.dataclass(frozen=True)
class AttentionOptions:
    """What one layer asks of its attention, whichever back end runs it."""

    matmul: Matmul
    window: int = 0  # Keys that a query sees, itself included. 0: all earlier ones.
    chunked: bool = False  # The window stops at multiples of itself. Back ends learn that from `chunk_segments`.
    soft_cap: float = 0.0
    dropout_rate: float = 0.0
    float32_operands: bool = False
    float32_scores: bool = False
    int8_scores: bool = False  # For the blockwise kernel, whose backward pass then goes straight through.

    def scores(self, equation: str, query: jax.Array, key: jax.Array) -> jax.Array:
        if self.int8_scores:
            query, query_scale = _as_int8(query)
            key, key_scale = _as_int8(key)
            products = jnp.einsum(equation, query, key, preferred_element_type=jnp.int32)
            return soft_cap(products * query_scale * key_scale.mT, self.soft_cap)
        matmul = self.matmul
        if self.float32_operands:
            matmul = dataclasses.replace(matmul, dtype=jnp.dtype(jnp.float32))
        return soft_cap(matmul.wide(equation, query, key), self.soft_cap)

    def visible(self, query_index: jax.Array, key_index: jax.Array) -> jax.Array:
        distance = query_index[..., :, None] - key_index[..., None, :]
        return (distance >= 0) & (distance < self.window) if self.window else distance >= 0


def _as_int8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the values, and a scale for each token and head."""
    x = x.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), 1e-30) / 127
    return jax.lax.round(x / scale).astype(jnp.int8), scale


def first_visible_key(segments: jax.Array | None, shape: tuple[int, ...], window: int) -> jax.Array:
    """Returns, for each position of [batch, length], where its document or its window starts, whichever is later."""
    index = jnp.arange(shape[1])
    first = jnp.zeros(shape, jnp.int32)
    if segments is not None:
        starts_document = segments != jnp.roll(segments, 1, axis=1)
        first = jax.lax.cummax(jnp.where(starts_document, index, 0), axis=1)
    return jnp.maximum(first, index - window + 1) if window else first


def chunk_segments(segments: jax.Array | None, positions: jax.Array, options: AttentionOptions) -> jax.Array | None:
    """Returns `segments`, with each chunk of a document as a document of its own."""
    if not options.chunked:
        return segments
    starts = positions % options.window == 0
    if segments is not None:
        starts |= segments != jnp.roll(segments, 1, axis=1)
    return running_sum(starts.astype(jnp.int32))


def soft_cap(x: jax.Array, cap: float) -> jax.Array:
    return cap * jnp.tanh(x / cap) if cap else x


def name_context(outputs: Any) -> Any:
    """Marks what a remat policy keeps to avoid running the kernel again."""
    return jax.tree.map(lambda x: checkpoint_name(x, "context"), outputs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """A query sees the keys from `first` to `last`, both included. Each is [batch, queries], or None for no limit."""

    first: jax.Array | None = None
    last: jax.Array | None = None
    # Query i also sees no key after key i. There are then as many keys as queries.
    causal: bool = dataclasses.field(default=True, metadata={"static": True})
    # A causal query sees at most this many keys, unless it is 0. Where `first` is given, it already says so.
    window: int = dataclasses.field(default=0, metadata={"static": True})
    chosen: jax.Array | None = None  # [batch, queries, keys]. Of its span, a query sees only these.

    @classmethod
    def of_rows(cls, segments: jax.Array | None, window: int) -> "Span":
        """Returns the span of causal attention within whole rows."""
        first = None if segments is None else first_visible_key(segments, segments.shape, window)
        return cls(first, window=window)

    def bounds(self, batch: int, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
        """Returns the first and the last key of every query, whatever limits them."""
        first = first_visible_key(None, (batch, queries), self.window) if self.first is None else self.first
        last = jnp.full((batch, queries), keys - 1) if self.last is None else self.last
        return first, jnp.minimum(last, jnp.arange(queries)) if self.causal else last

    def mask(self, batch: int, queries: int, keys: int) -> jax.Array:
        """Returns [batch, queries, keys], which is true where the query sees the key."""
        if self.chosen is not None:
            return self.chosen
        first, last = self.bounds(batch, queries, keys)
        index = jnp.arange(keys)
        return (first[..., None] <= index) & (index <= last[..., None])
