"""Ring attention: each device keeps its queries, while the keys and values pass from one device to the next.

A device holds an early and a late piece of each row, as `sequence.py` deals them. Its own two pieces are one causal
problem. Of the four pairs of pieces with another device, two lie wholly below the diagonal and two wholly above it:

    the late queries see the other's early keys;
    if the other's rank is lower, the early queries see its early keys, and if not, the late queries see its late keys.

So every device does the same work in every step, and its memory does not grow with the ring.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from MaxText.kernels.attention import fused
from MaxText.kernels.attention.fused import Attended, BackEnd, Operands
from MaxText.kernels.attention.options import MASKED, AttentionOptions, Span, first_visible_key, name_context
from MaxText.kernels.attention.sequence import SequenceSplit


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


class _Halves(NamedTuple):
    """A device's two pieces of an array, or of a tree of arrays."""

    early: Any
    late: Any

    @classmethod
    def of(cls, x: jax.Array, axis: int = 1) -> "_Halves":
        return cls(*jnp.split(x, 2, axis))

    def either(self, early: jax.Array) -> Any:
        return jax.tree.map(functools.partial(jnp.where, early), self.early, self.late)

    def joined(self, axis: int = 1) -> jax.Array:
        return jnp.concatenate(self, axis)

    def plus(self, early: jax.Array, x: jax.Array) -> "_Halves":
        """Adds to the early piece or to the late one."""
        return _Halves(self.early + jnp.where(early, x, 0), self.late + jnp.where(early, 0, x))


class _Step(NamedTuple):
    """The two pairs of pieces that a device computes with another's keys."""

    is_early: jax.Array  # Whether the second pair is of the early pieces, and not of the late ones.
    operands: tuple[Operands, Operands]
    spans: tuple[Span, Span]


@dataclasses.dataclass(frozen=True)
class _Ring:
    """Both passes on one device. `first` [batch, whole length] is each query's first key, or None for key 0."""

    back_end: BackEnd
    options: AttentionOptions
    split: SequenceSplit
    piece: int  # In tokens.

    def forward(self, operands: Operands, first: jax.Array | None) -> Attended:
        own = self.back_end.forward(operands, self._own_span(first), self.options)
        queries = _Halves.of(operands.query)

        def visit(carry: Any, distance: jax.Array) -> tuple[Any, None]:
            (early, late), visiting = carry
            step = self._step(distance, queries, visiting, first)

            def attend() -> list[Attended]:
                return [
                    self.back_end.forward(*pair, self.options) for pair in zip(step.operands, step.spans, strict=True)
                ]

            arriving, parts = self._passing_on(visiting, attend)
            across, along = map(_without_blind_queries, parts, step.spans)
            early = _merged(early, _only_if(step.is_early, along))
            late = _merged(_merged(late, across), _only_if(~step.is_early, along))
            return (_Halves(early, late), arriving), None

        totals = _halves_of(Attended(own.output.astype(jnp.float32), own.logsumexp))
        start = totals, self.split.pass_on((operands.key, operands.value))
        ((early, late), _), _ = lax.scan(visit, start, jnp.arange(1, self.split.devices))
        return Attended(_Halves(early.output, late.output).joined(), _Halves(early.logsumexp, late.logsumexp).joined(2))

    def backward(self, operands: Operands, first: jax.Array | None, attended: Attended, grad: jax.Array) -> Operands:
        """The gradients of keys and values follow them round the ring a step behind, and end where they began."""
        own = self.back_end.backward(operands, self._own_span(first), self.options, attended, grad)
        queries = _Halves.of(operands.query)
        results = _Halves(*zip(_halves_of(attended), _Halves.of(grad), strict=True))

        def visit(carry: Any, distance: jax.Array) -> tuple[Any, None]:
            query_grad, visiting, finished_grads = carry
            step = self._step(distance, queries, visiting, first)

            def differentiate() -> list[Operands]:
                pairs = zip(step.operands, step.spans, (results.late, results.either(step.is_early)), strict=True)
                return [self.back_end.backward(pair, span, self.options, *result) for pair, span, result in pairs]

            (arriving, (key_grad, value_grad)), (across, along) = self._passing_on(
                (visiting, finished_grads), differentiate
            )
            query_grad = query_grad._replace(late=query_grad.late + across.query).plus(step.is_early, along.query)
            key_grad = key_grad._replace(early=key_grad.early + across.key).plus(step.is_early, along.key)
            value_grad = value_grad._replace(early=value_grad.early + across.value).plus(step.is_early, along.value)
            return (query_grad, arriving, (key_grad, value_grad)), None

        query_grad, key_grad, value_grad = (_Halves.of(x.astype(jnp.float32)) for x in own)
        start = query_grad, self.split.pass_on((operands.key, operands.value)), (key_grad, value_grad)
        (query_grad, _, (key_grad, value_grad)), _ = lax.scan(visit, start, jnp.arange(1, self.split.devices))
        grads = Operands(*(halves.joined().astype(grad.dtype) for halves in (query_grad, key_grad, value_grad)))
        return Operands(grads.query, *self.split.pass_on((grads.key, grads.value)))

    def _passing_on(self, arrays: Any, work: Callable[[], Any]) -> tuple[Any, Any]:
        """Returns the arrays of the device before, and the result of the work, during which they travel.

        They go as one message, since the GPU compiler lets only one permute run at a time.
        """
        leaves, structure = jax.tree.flatten(arrays)
        words = [lax.bitcast_convert_type(leaf, jnp.uint16) for leaf in leaves]
        message = self.split.pass_on(jnp.concatenate([own.ravel() for own in words]))
        message, result = lax.optimization_barrier((message, work()))
        arrived = jnp.split(message, np.cumsum([own.size for own in words[:-1]]))
        restored = [
            lax.bitcast_convert_type(part.reshape(own.shape), leaf.dtype)
            for part, own, leaf in zip(arrived, words, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, restored), result

    def _own_span(self, first: jax.Array | None) -> Span:
        if first is None:
            return Span()
        own = self._first_keys(first).joined()
        early, late = self._starts(self.split.rank)
        return Span(self._keys_before(own, early) + self._keys_before(own, late))

    def _step(self, distance: jax.Array, queries: _Halves, visiting: Any, first: jax.Array | None) -> _Step:
        """`visiting` are the keys and the values that have come this far."""
        other = (self.split.rank - distance) % self.split.devices
        is_early = other < self.split.rank
        keys, values = map(_Halves.of, visiting)
        across = Operands(queries.late, keys.early, values.early)
        along = Operands(queries.either(is_early), keys.either(is_early), values.either(is_early))
        if first is None:
            return _Step(is_early, (across, along), (Span(causal=False), Span(causal=False)))
        firsts = self._first_keys(first)
        starts = self._starts(other)
        across_span = Span(self._keys_before(firsts.late, starts.early), causal=False)
        along_span = Span(self._keys_before(firsts.either(is_early), starts.either(is_early)), causal=False)
        return _Step(is_early, (across, along), (across_span, along_span))

    def _starts(self, rank: jax.Array) -> _Halves:
        """Returns where in the row that device's pieces start."""
        return _Halves(rank * self.piece, (2 * self.split.devices - 1 - rank) * self.piece)

    def _first_keys(self, first: jax.Array) -> _Halves:
        starts = self._starts(self.split.rank)
        return _Halves(*(lax.dynamic_slice_in_dim(first, start, self.piece, axis=1) for start in starts))

    def _keys_before(self, positions: jax.Array, start: jax.Array) -> jax.Array:
        """Counts the keys of the piece that starts there which lie before each position."""
        return jnp.clip(positions - start, 0, self.piece)


def _halves_of(attended: Attended) -> _Halves:
    return _Halves(*map(Attended, _Halves.of(attended.output), _Halves.of(attended.logsumexp, axis=2)))


def _only_if(condition: jax.Array, part: Attended) -> Attended:
    return Attended(part.output, jnp.where(condition, part.logsumexp, MASKED))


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
