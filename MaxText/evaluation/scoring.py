"""The log-probabilities of given tokens, for texts of any length, with two compiled programs for each row length.

A text that is longer than the context is cut into windows. Windows are packed whole into rows, and those with the
same inputs, such as the choices of one letter after a question, share their place. One program runs the layers over a
batch of rows. The other runs the head, and only where a target is asked for.
"""

import bisect
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from MaxText.errors import RunFailure
from MaxText.evaluation.progress import EvalProgress
from MaxText.inference.engine import bucket
from MaxText.inference.quantized import dequantize_tree
from MaxText.kernels.cross_entropy import CHUNK_LOGITS
from MaxText.model.execution import RESIDUAL, Context
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.parallel import hosts

_KERNEL = ("embed", "vocab")  # The axes of the head's matrix.


class Query(NamedTuple):
    """A text, and the part of it to score."""

    tokens: np.ndarray  # int32 [size]
    first_target: int  # At least 1. The tokens before it are only context.


class Scores(NamedTuple):
    """The answer to a query. Each array has an entry for each of its targets."""

    logprobs: np.ndarray
    is_likeliest: np.ndarray  # Whether no other token had a higher probability.


class BatchSize(NamedTuple):
    """How rows make a batch."""

    context: int  # The longest row.
    shortest: int  # Rows are as long as the longest window needs: a power of two from this on, or the context.
    rows: int  # A batch has a multiple of this many,
    tokens: int = 0  # and as many such multiples as fit in this many tokens.

    def shape(self, longest_window: int) -> tuple[int, int]:
        length = min(bucket(longest_window, self.shortest), self.context)
        return max(self.tokens // length // self.rows, 1) * self.rows, length


@dataclasses.dataclass
class _Segment:
    """Inputs that take one stretch of a row, and the targets that are asked for after them."""

    inputs: np.ndarray
    asked: list[tuple[int, np.ndarray]]  # The number of the first among all targets, and those that end the segment.


class _Programs(NamedTuple):
    layers: Any
    head: Any
    chunk: int  # The targets of each row that one call of `head` scores.


class Scorer:
    """Scores queries on the model's mesh. Every host must ask the same, and gets all the answers."""

    def __init__(self, model: Transformer, size: BatchSize, compile: Callable[[Callable[[], Any]], Any]) -> None:
        """`compile` takes a function that traces a program, and returns that program compiled."""
        self.context = size.context
        self._model = model
        self._size = size
        self._compile = compile
        self._compiled: dict[tuple[int, int], _Programs] = {}
        self._kernel = jax.jit(self._head_kernel)

    def __call__(self, params: Tree, queries: Sequence[Query], progress: EvalProgress, title: str) -> list[Scores]:
        bounds = np.cumsum([0, *(len(query.tokens) - query.first_target for query in queries)])
        segments = _segments(queries, bounds, self.context)
        _check_hosts_agree(segments, title)
        rows, length = self._size.shape(max((len(segment.inputs) for segment in segments), default=1))
        packed = _pack(segments, length)
        programs = self.programs(params, rows, length)
        kernel = self._kernel(params)

        logprobs = np.zeros(bounds[-1], np.float64)
        is_likeliest = np.zeros(bounds[-1], bool)
        starts = range(0, len(packed), rows)
        for start in progress(starts, title, len(starts)):
            inputs, asked = _batch(packed[start : start + rows], rows, length, programs.chunk)
            hidden = programs.layers(params, *map(self._on_devices, inputs))
            chunks = np.split(asked, asked.shape[-1] // programs.chunk, axis=-1)
            results = [programs.head(kernel, hidden, *map(self._on_devices, chunk[:2])) for chunk in chunks]
            for (_, _, numbers), (own_logprobs, own_is_likeliest) in zip(chunks, jax.device_get(results), strict=True):
                logprobs[numbers[numbers >= 0]] = own_logprobs[numbers >= 0]
                is_likeliest[numbers[numbers >= 0]] = own_is_likeliest[numbers >= 0]
        spans = map(slice, bounds[:-1], bounds[1:])
        return [Scores(logprobs[span], is_likeliest[span]) for span in spans]

    def programs(self, params: Tree, rows: int, length: int) -> _Programs:
        """Returns the compiled programs for one shape of batch. `params` may be abstract."""
        if (rows, length) not in self._compiled:
            self._compiled[rows, length] = self._compile_for(params, rows, length)
        return self._compiled[rows, length]

    def _compile_for(self, params: Tree, rows: int, length: int) -> _Programs:
        model = self._model
        layout = model.execution.layout
        rows_per_device = self._by_row(rows).shard_shape((rows, 1))[0]
        chunk = min(max(CHUNK_LOGITS[layout.platform] // model.spec.padded_vocab_size // rows_per_device, 1), length)
        ids = jax.ShapeDtypeStruct((rows, length), jnp.int32, sharding=self._by_row(rows))
        asked = jax.ShapeDtypeStruct((rows, chunk), jnp.int32, sharding=self._by_row(rows))
        shape = (rows, length, model.spec.embed)
        hidden = jax.ShapeDtypeStruct(shape, model.execution.dtype, sharding=layout.sharding(RESIDUAL, shape))
        matrix = (model.spec.embed, model.spec.padded_vocab_size)
        kernel = jax.ShapeDtypeStruct(matrix, model.head.matmul.dtype, sharding=layout.sharding(_KERNEL, matrix))

        layers = jax.jit(self._layers, out_shardings=hidden.sharding)
        head = jax.jit(self._head, out_shardings=layout.sharding())
        return _Programs(
            self._compile(lambda: layers.trace(params, ids, ids, ids)),
            self._compile(lambda: head.trace(kernel, hidden, asked, asked)),
            chunk,
        )

    def _layers(self, params: Tree, inputs: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
        dtype = self._model.execution.dtype
        hidden, _ = self._model.hidden(dequantize_tree(params, dtype), inputs, Context(positions, segment_ids))
        return hidden.astype(dtype)

    def _head_kernel(self, params: Tree) -> jax.Array:
        model = self._model
        return model.execution.layout.constrain(model.head_kernel(params).astype(model.head.matmul.dtype), _KERNEL)

    def _head(
        self, kernel: jax.Array, hidden: jax.Array, places: jax.Array, targets: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Scores `targets` [rows, chunk], each after the token at its place in its row."""
        model = self._model
        logits = model.head.logits(jnp.take_along_axis(hidden, places[..., None], axis=1), kernel)
        logits = model.execution.layout.constrain(logits, ("activation_batch", None, "activation_vocab"))
        picked = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
        largest = logits.max(-1)
        return picked - largest - jnp.log(jnp.exp(logits - largest[..., None]).sum(-1)), picked == largest

    def _by_row(self, rows: int) -> jax.sharding.NamedSharding:
        return self._model.execution.layout.sharding(("activation_batch", None), (rows, 1))

    def _on_devices(self, array: np.ndarray) -> jax.Array:
        ids = array.astype(np.int32)
        return jax.make_array_from_callback(ids.shape, self._by_row(len(ids)), ids.__getitem__)


def _segments(queries: Sequence[Query], first_numbers: np.ndarray, context: int) -> list[_Segment]:
    segments: dict[bytes, _Segment] = {}
    for query, number in zip(queries, first_numbers.tolist(), strict=False):
        for inputs, targets in _windows(query, context):
            segments.setdefault(inputs.tobytes(), _Segment(inputs, [])).asked.append((number, targets))
            number += len(targets)
    return list(segments.values())


def _windows(query: Query, context: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields inputs and the targets at their end. Each target comes once, and each window is as long as it can be."""
    tokens = query.tokens
    for start in range(query.first_target, len(tokens), context):
        stop = min(start + context, len(tokens))
        yield tokens[max(stop - context - 1, 0) : stop - 1], tokens[start:stop]


def _pack(segments: Sequence[_Segment], length: int) -> list[list[_Segment]]:
    """Puts each segment, longest first, into the fullest row that has room. The batch's size plays no part."""
    rows: list[list[_Segment]] = []
    rooms: list[tuple[int, int]] = []  # The free slots and the number of each row that has any, in rising order.
    for segment in sorted(segments, key=lambda segment: -len(segment.inputs)):
        index = bisect.bisect_left(rooms, (len(segment.inputs), 0))
        if index == len(rooms):
            rooms.append((length, len(rows)))
            rows.append([])
        room, row = rooms.pop(index)
        rows[row].append(segment)
        if room > len(segment.inputs):
            bisect.insort(rooms, (room - len(segment.inputs), row))
    return rows


def _batch(packed: Sequence[Sequence[_Segment]], rows: int, length: int, chunk: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the inputs, positions and segment ids, [3, rows, length]; and what is asked, [3, rows, whole chunks].

    That is each target's place in its row, its id, and its number among all targets, which is -1 for padding.
    """
    most = max(sum(len(targets) for segment in row for _, targets in segment.asked) for row in packed)
    inputs = np.zeros((3, rows, length), np.int32)
    asked = np.zeros((3, rows, -(-most // chunk) * chunk), np.int64)
    asked[2] = -1
    for row, segments in enumerate(packed):
        end = 0
        filled = 0
        for segment_id, segment in enumerate(segments, 1):
            size = len(segment.inputs)
            end += size
            inputs[:, row, end - size : end] = segment.inputs, np.arange(size), np.full(size, segment_id)
            for number, targets in segment.asked:
                count = np.arange(len(targets))
                asked[:, row, filled : filled + len(targets)] = end - len(targets) + count, targets, number + count
                filled += len(targets)
    return inputs, asked


def _check_hosts_agree(segments: Sequence[_Segment], title: str) -> None:
    digest = xxhash.xxh3_64()
    for segment in segments:
        digest.update(segment.inputs.tobytes())
    if len(set(hosts.gather(digest.hexdigest()))) > 1:
        raise RunFailure(f"The hosts have read different texts for {title}. Give them the same files.")
