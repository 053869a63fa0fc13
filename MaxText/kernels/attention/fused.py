"""Turns a kernel's two passes into a differentiable function, and adds what the kernels lack: sinks and short windows.

A forward pass returns the logsumexp of each query's scores beside its output. That is all it takes to merge the
softmax over some keys with one over others, or with a sink. A backward pass that is given the merged output and the
merged logsumexp returns exactly its own keys' share of the gradients.
"""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from MaxText.kernels.attention.options import AttentionOptions, Span, name_context

_TILE = 128
_PIECE_IN_WINDOWS = 4  # A row is cut into pieces of at least this many windows, so that the overlap costs little.
_LEAST_PIECES = 4  # With fewer, the overlap costs more than the cut saves.


class Operands(NamedTuple):
    """Their shapes are in `options.py`."""

    query: jax.Array
    key: jax.Array
    value: jax.Array

    def flops(self, causal: bool, window: int = 0) -> float:
        """Returns those of the forward pass, if every row is one document."""
        batch, queries, heads, channels = self.query.shape
        keys = min(window or self.key.shape[1], self.key.shape[1])
        mean_keys = keys - keys**2 / (2 * queries) if causal else keys
        return 2 * batch * queries * heads * mean_keys * (channels + self.value.shape[-1])


class Attended(NamedTuple):
    """The result of a softmax over some keys. For a query that sees none of them, it may hold anything."""

    output: jax.Array  # [batch, queries, heads, value channels]
    logsumexp: jax.Array  # [batch, heads, queries], in float32.

    def share(self, logsumexp: jax.Array) -> jax.Array:
        """Returns what this output adds to a wider softmax with that logsumexp, in float32."""
        return self.output * jnp.exp(self.logsumexp - logsumexp).swapaxes(1, 2)[..., None]


class BackEnd(Protocol):
    """A module with a kernel's two passes. They read the window from the span, and not from the options."""

    def forward(self, operands: Operands, span: Span, options: AttentionOptions) -> Attended:
        """Returns the attention over the span."""

    def backward(
        self, operands: Operands, span: Span, options: AttentionOptions, attended: Attended, grad: jax.Array
    ) -> Operands:
        """Returns the operands' gradients. `attended` may be of a wider softmax, of which the span is a part."""

    def skips_outside_window(self, span: Span) -> bool:
        """Tells whether both passes leave out the tiles that lie before a window."""


def attend(
    back_end: BackEnd, operands: Operands, span: Span, options: AttentionOptions, sinks: jax.Array | None = None
) -> jax.Array:
    """Returns the output. Every query must see a key."""
    if span.window and span.chosen is None and not back_end.skips_outside_window(span):
        overlap = overlap_for(span.window)
        if piece := _piece_length(operands.query.shape[1], overlap):
            return _in_pieces(back_end, operands, span, options, sinks, piece, overlap)
    return _attend(back_end, options, operands, span, sinks)


def overlap_for(window: int) -> int:
    """Returns how many earlier keys a stretch of queries needs, in whole tiles."""
    return window + -window % _TILE


def with_earlier_keys(operands: Operands, earlier: tuple[jax.Array, jax.Array], span: Span) -> tuple[Operands, Span]:
    """Puts keys and values in front, where the span's negative numbers point. The caller drops as many outputs.

    As many queries of zeros come with them, so that the problem stays square and causal.
    """
    batch, count = earlier[0].shape[:2]
    assert span.first is not None
    query = jnp.pad(operands.query, [(0, 0), (count, 0), (0, 0), (0, 0)])
    key = jnp.concatenate([earlier[0], operands.key], axis=1)
    value = jnp.concatenate([earlier[1], operands.value], axis=1)
    only_itself = jnp.broadcast_to(jnp.arange(count), (batch, count))
    first = jnp.concatenate([only_itself, span.first + count], axis=1)
    return Operands(query, key, value), Span(first, window=span.window)


def with_sinks(attended: Attended, sinks: jax.Array | None) -> Attended:
    """Lets each head's sink join its softmax."""
    if sinks is None:
        return attended
    logsumexp = jnp.logaddexp(attended.logsumexp, sinks[:, None])
    return Attended(attended.share(logsumexp).astype(attended.output.dtype), logsumexp)


def sink_grad(attended: Attended, sinks: jax.Array | None, grad: jax.Array) -> jax.Array | None:
    """A sink is a key whose value is 0, so the gradient of its score is -P * sum(dO * O)."""
    if sinks is None:
        return None
    probs = jnp.exp(sinks[:, None] - attended.logsumexp)
    mean_prob_grad = (grad.astype(jnp.float32) * attended.output).sum(-1).swapaxes(1, 2)
    return -(probs * mean_prob_grad).sum((0, 2))


def _piece_length(length: int, overlap: int) -> int:
    """Returns the shortest piece that divides the length and is worth cutting, or 0."""
    sizes = range(_PIECE_IN_WINDOWS * overlap, length // _LEAST_PIECES + 1, _TILE)
    return next((size for size in sizes if length % size == 0), 0)


def _in_pieces(
    back_end: BackEnd,
    operands: Operands,
    span: Span,
    options: AttentionOptions,
    sinks: jax.Array | None,
    piece: int,
    overlap: int,
) -> jax.Array:
    """Runs overlapping pieces of each row as rows of their own, so that the cost follows the window."""
    batch, length = operands.query.shape[:2]
    first, _ = span.bounds(batch, length, length)
    first = (first - jnp.arange(length) // piece * piece).reshape(-1, piece)
    pieces = Operands(*(x.reshape(-1, piece, *x.shape[2:]) for x in operands))
    # A row's first piece gets the end of another row, which its span does not reach.
    earlier_key = jnp.roll(pieces.key[:, -overlap:], 1, axis=0)
    earlier_value = jnp.roll(pieces.value[:, -overlap:], 1, axis=0)
    pieces, span = with_earlier_keys(pieces, (earlier_key, earlier_value), Span(first, window=span.window))
    output = _attend(back_end, options, pieces, span, sinks)[:, overlap:]
    return output.reshape(batch, length, *output.shape[2:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    back_end: BackEnd, options: AttentionOptions, operands: Operands, span: Span, sinks: jax.Array | None
) -> jax.Array:
    return _forward(back_end, options, operands, span, sinks)[0]


def _forward(
    back_end: BackEnd, options: AttentionOptions, operands: Operands, span: Span, sinks: jax.Array | None
) -> tuple[jax.Array, Any]:
    attended = name_context(with_sinks(back_end.forward(operands, span, options), sinks))
    return attended.output, (operands, span, sinks, attended)


def _backward(back_end: BackEnd, options: AttentionOptions, saved: Any, grad: jax.Array) -> tuple[Any, ...]:
    operands, span, sinks, attended = saved
    return back_end.backward(operands, span, options, attended, grad), None, sink_grad(attended, sinks, grad)


_attend.defvjp(_forward, _backward)
