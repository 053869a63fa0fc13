"""Ring attention: each device keeps its queries, while the keys and values pass from one device to the next.

A device holds an early and a late piece of each row, as `sequence.py` deals them. Its own two pieces are one causal
problem. Of the four pairs of pieces with another device, two lie wholly below the diagonal and two wholly above it:

    the late queries see the other's early keys;
    if the other's rank is lower, the early queries see its early keys, and if not, the late queries see its late keys.

So every device does the same work in every step, and its memory does not grow with the ring.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.attention import fused
from MaxText.kernels.attention.fused import Attended, BackEnd, Operands
from MaxText.kernels.attention.options import MASKED, AttentionOptions, first_visible_key, name_context
from MaxText.kernels.attention.sequence import SequenceSplit
from MaxText.kernels.attention.span import Span

_EARLY = 0
_LATE = 1


def attend(
    back_end: BackEnd,
    operands: Operands,
    segments: jax.Array | None,
    options: AttentionOptions,
    split: SequenceSplit,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """For use inside `shard_map`. The operands are consecutive shards of the rows, and `segments` is whole."""
    batch, length = operands.query.shape[:2]
    first = None
    if segments is not None or options.window:
        first = first_visible_key(segments, (batch, length * split.devices), options.window)
    if first is not None and not passes_keys_round(length, options.window):
        return _with_neighbour(back_end, operands, first, options, split, sinks)
    dealt = Operands(*(split.early_first(split.deal(x)) for x in operands))
    output = _attend(_Ring(back_end, options, split, length // 2), dealt, first, sinks)
    return split.deal(split.early_first(output), back=True)


def passes_keys_round(length: int, window: int) -> bool:
    """Tells whether a device with so many queries needs keys from further off than its neighbour."""
    return not window or fused.overlap_for(window) > length


def _with_neighbour(
    back_end: BackEnd,
    operands: Operands,
    first: jax.Array,
    options: AttentionOptions,
    split: SequenceSplit,
    sinks: jax.Array | None,
) -> jax.Array:
    """A short window reaches only the end of the device before, and costs every device the same as it is."""
    length = operands.query.shape[1]
    overlap = fused.overlap_for(options.window)
    start = split.rank * length
    own_first = lax.dynamic_slice_in_dim(first, start, length, axis=1) - start
    earlier = split.pass_on((operands.key[:, -overlap:], operands.value[:, -overlap:]))
    operands, span = fused.with_earlier_keys(operands, earlier, Span(own_first, window=options.window))
    return fused.attend(back_end, operands, span, options, sinks)[:, overlap:]


class _Pair(NamedTuple):
    """A piece of this device's queries and a piece of another's keys, each `_EARLY` or `_LATE`."""

    queries: Any
    keys: Any
    span: Span


@dataclasses.dataclass(frozen=True)
class _Ring:
    """Both passes on one device. `first` [batch, whole length] is each query's first key, or None for key 0."""

    back_end: BackEnd
    options: AttentionOptions
    split: SequenceSplit
    piece: int  # In tokens.

    def forward(self, operands: Operands, first: jax.Array | None) -> Attended:
        own = self.back_end.forward(operands, self._own_span(first), self.options)

        def step(carry: Any, distance: jax.Array) -> tuple[Any, None]:
            total, visiting = carry
            arriving = self.split.pass_on(visiting)  # It travels while this step computes.
            for pair in self._pairs(distance, first):
                part = self.back_end.forward(self._operands(operands.query, visiting, pair), pair.span, self.options)
                merged = _merged(self._attended(total, pair.queries), _without_blind_queries(part, pair.span))
                total = Attended(
                    self._put(total.output, pair.queries, merged.output),
                    self._put(total.logsumexp, pair.queries, merged.logsumexp, axis=2),
                )
            return (total, arriving), None

        start = Attended(own.output.astype(jnp.float32), own.logsumexp), self.split.pass_on(tuple(operands[1:]))
        (total, _), _ = lax.scan(step, start, jnp.arange(1, self.split.devices))
        return total

    def backward(self, operands: Operands, first: jax.Array | None, attended: Attended, grad: jax.Array) -> Operands:
        """The gradients of keys and values follow them round the ring, and end where they began."""
        own = self.back_end.backward(operands, self._own_span(first), self.options, attended, grad)

        def step(carry: Any, distance: jax.Array) -> tuple[Any, None]:
            query_grad, visiting, visiting_grads = carry
            arriving = self.split.pass_on(visiting)
            key_grad, value_grad = self.split.pass_on(visiting_grads)
            for pair in self._pairs(distance, first):
                part = self.back_end.backward(
                    self._operands(operands.query, visiting, pair),
                    pair.span,
                    self.options,
                    self._attended(attended, pair.queries),
                    self._get(grad, pair.queries),
                )
                query_grad = self._add(query_grad, pair.queries, part.query)
                key_grad = self._add(key_grad, pair.keys, part.key)
                value_grad = self._add(value_grad, pair.keys, part.value)
            return (query_grad, arriving, (key_grad, value_grad)), None

        query_grad, key_grad, value_grad = (x.astype(jnp.float32) for x in own)
        start = query_grad, self.split.pass_on(tuple(operands[1:])), (key_grad, value_grad)
        (query_grad, _, visiting_grads), _ = lax.scan(step, start, jnp.arange(1, self.split.devices))
        grads = jax.tree.map(lambda total: total.astype(grad.dtype), (query_grad, visiting_grads))
        return Operands(grads[0], *self.split.pass_on(grads[1]))

    def _own_span(self, first: jax.Array | None) -> Span:
        if first is None:
            return Span()
        rank = self.split.rank
        own = jnp.concatenate([self._first_of(first, _EARLY), self._first_of(first, _LATE)], axis=1)
        return Span(self._keys_before(own, rank, _EARLY) + self._keys_before(own, rank, _LATE))

    def _pairs(self, distance: jax.Array, first: jax.Array | None) -> list[_Pair]:
        """Returns the two pairs to compute with the keys that have come this far."""
        other = (self.split.rank - distance) % self.split.devices
        both = jnp.where(other < self.split.rank, _EARLY, _LATE)
        pairs = []
        for queries, keys in ((_LATE, _EARLY), (both, both)):
            hidden = None if first is None else self._keys_before(self._first_of(first, queries), other, keys)
            pairs.append(_Pair(queries, keys, Span(hidden, causal=False)))
        return pairs

    def _start(self, rank: jax.Array, which: Any) -> jax.Array:
        """Returns where in the row that device's early or late piece starts."""
        return self.piece * jnp.where(which == _EARLY, rank, 2 * self.split.devices - 1 - rank)

    def _first_of(self, first: jax.Array, which: Any) -> jax.Array:
        return lax.dynamic_slice_in_dim(first, self._start(self.split.rank, which), self.piece, axis=1)

    def _keys_before(self, positions: jax.Array, rank: jax.Array, which: Any) -> jax.Array:
        return jnp.clip(positions - self._start(rank, which), 0, self.piece)

    def _operands(self, query: jax.Array, visiting: tuple[jax.Array, jax.Array], pair: _Pair) -> Operands:
        return Operands(self._get(query, pair.queries), *(self._get(x, pair.keys) for x in visiting))

    def _attended(self, attended: Attended, which: Any) -> Attended:
        return Attended(self._get(attended.output, which), self._get(attended.logsumexp, which, axis=2))

    def _get(self, x: jax.Array, which: Any, axis: int = 1) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, which * self.piece, self.piece, axis)

    def _put(self, x: jax.Array, which: Any, piece: jax.Array, axis: int = 1) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(x, piece, which * self.piece, axis)

    def _add(self, x: jax.Array, which: Any, piece: jax.Array) -> jax.Array:
        return self._put(x, which, self._get(x, which) + piece)


def _without_blind_queries(part: Attended, span: Span) -> Attended:
    """Gives no weight to the queries whose document or window starts after the piece of keys."""
    if span.first is None:
        return part
    sees = span.first < span.first.shape[1]
    return Attended(jnp.where(sees[..., None, None], part.output, 0), jnp.where(sees[:, None], part.logsumexp, MASKED))


def _merged(first: Attended, second: Attended) -> Attended:
    logsumexp = jnp.logaddexp(first.logsumexp, second.logsumexp)
    return Attended(first.share(logsumexp) + second.share(logsumexp), logsumexp)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(ring: _Ring, operands: Operands, first: jax.Array | None, sinks: jax.Array | None) -> jax.Array:
    return _forward(ring, operands, first, sinks)[0]


def _forward(ring: _Ring, operands: Operands, first: jax.Array | None, sinks: jax.Array | None) -> Any:
    output, logsumexp = fused.with_sinks(ring.forward(operands, first), sinks)
    attended = name_context(Attended(output.astype(operands.query.dtype), logsumexp))
    return attended.output, (operands, first, sinks, attended)


def _backward(ring: _Ring, saved: Any, grad: jax.Array) -> tuple[Any, ...]:
    operands, first, sinks, attended = saved
    return ring.backward(operands, first, attended, grad), None, fused.sink_grad(attended, sinks, grad)


_attend.defvjp(_forward, _backward)
