"""Batches from a fixed number of logical streams, dealt to whichever hosts there are.

Stream k fills the k-th equal run of rows in every batch. It makes a buffer of sequences, serves them in a shuffled
order and makes the next. Its state is its position before the current buffer, and how much of that is served.
Should the batch change to a size that the streams do not divide, they take turns row by row.
"""

import contextlib
import dataclasses
import functools
import resource
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from MaxText import console
from MaxText.data import grain_ops
from MaxText.data.batch import Batch, Batches, BatchWithState, HostShard, MixedSource, Origin, State
from MaxText.data.formats.files import File
from MaxText.data.formats.records import Cursor
from MaxText.data.order.packing import Piece, Sequences
from MaxText.data.usage import TOO_LONG, usage_metrics
from MaxText.errors import Refusal

_FORMAT = 1
_FORMAT_AFTER_A_CHANGE = 2  # Its origins may have `served`, and it may have `turn`.
_SPARE_FILES = 512  # Descriptors for all that is not data.


class Buffer(NamedTuple):
    """The sequences that a stream shuffles together."""

    origin: State  # The position from which this buffer is made again.
    sequences: Sequences
    order: Sequence[int]  # The sequences to serve. Empty at the end of the data.
    sources: Sequence[int]  # The source of each document.
    epochs_before: Sequence[float]  # Of each source.
    epochs_after: Sequence[float]
    # Gives each source's position once these sequences are served. None where sources cannot start anywhere.
    positions_after: Callable[[Sequence[int]], list[State]] | None = None
    too_long: int = 0  # The records up to its end that did not fit a sequence whole.
    records: Callable[[], Sequence[tuple[File, Cursor]]] | None = None  # Gives the record of each document.


class Streams(Protocol):
    """The maker of each stream's buffers."""

    @property
    def names(self) -> Sequence[str]:
        """The names of the sources."""

    def count(self, rows: int, saved: int | None) -> int:
        """Returns the number of streams for a batch of `rows`. `saved` is that of a resumed run."""

    def first_served(self, index: int) -> int:
        """Returns how many sequences of its first buffer a new stream passes over."""

    def buffers(self, index: int, count: int, origin: State | None, workers: int) -> Iterator[Buffer]:
        """Yields the buffers of one of `count` streams for ever, from a saved origin or from the start."""

    def origin_at(self, positions: Sequence[State | None]) -> State:
        """Returns the origin of a stream whose sources go on at these positions. With None, one starts."""


@dataclasses.dataclass
class StreamedSource(MixedSource):
    """Batches from streams. A host's state has `count`, the number of streams, and the states of its own `streams`."""

    streams: Streams
    length: int
    workers: int  # Threads that make buffers ahead of their use. With 0, the caller makes them.

    ends_unevenly = True
    kind = "streams"

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        saved = states[0] if states else {}
        count = self.streams.count(shard.total, saved.get("count"))
        while not shard.rows:
            yield BatchWithState(Batch.padding(0, self.length), {}, {}, ended=True)
        rows_per_stream, uneven = divmod(shard.total, count)
        lasting = {"format": _FORMAT_AFTER_A_CHANGE if uneven else saved.get("format", _FORMAT), "count": count}
        if uneven:
            console.warn_once(
                f"The data's {count} streams cannot share {shard.total} rows evenly, so every host reads them all. "
                f"A multiple of {count} rows, or restart_data=true, avoids that."
            )
        own = range(count) if uneven else sorted({row // rows_per_stream for row in shard.rows})
        turn = saved.get("turn", 0)  # The stream of the next row, where they take turns.
        # A stream may have rows of another host too. Those are written to a spare row, which is then left out.
        spare_row = len(shard.rows)
        local_rows = {row: local for local, row in enumerate(shard.rows)}

        with contextlib.ExitStack() as stack:
            streams = self._open(own, count, states, stack)
            while True:
                batch = Batch.padding(spare_row + 1, self.length)
                written = {}
                for index, stream in streams.items():
                    run_of_rows = range(index * rows_per_stream, (index + 1) * rows_per_stream)
                    for row in range((index - turn) % count, shard.total, count) if uneven else run_of_rows:
                        written[row] = stream.write(batch, local_rows.get(row, spare_row))
                state = lasting | {"streams": {str(index): stream.state() for index, stream in streams.items()}}
                if uneven:
                    turn = (turn + shard.total) % count
                    state["turn"] = turn
                progress = {str(index): stream.progress for index, stream in streams.items()}
                yield BatchWithState(
                    Batch(*(array[:spare_row] for array in batch)),
                    state,
                    self._metrics(list(streams.values()), count),
                    ended=all(stream.has_ended for stream in streams.values()) and not batch.segment_ids[:, 0].any(),
                    places=functools.partial(_positions, progress),
                    origins=functools.partial(self._origins, [written[row] for row in shard.rows]),
                )

    def state_at(self, positions: Sequence[State | None], rows: int) -> State:
        count = self.streams.count(rows, next((len(position) for position in positions if position), None))
        streams = {}
        for index in map(str, range(count)):
            origin = self.streams.origin_at([position and position[index] for position in positions])
            streams[index] = {"origin": origin, "served": 0, "tokens": [0] * len(positions)}
        return {"format": _FORMAT_AFTER_A_CHANGE, "count": count, "streams": streams}

    def _open(
        self, own: Sequence[int], count: int, states: Sequence[State], stack: contextlib.ExitStack
    ) -> dict[int, "_Stream"]:
        saved = {int(index): stream for state in states for index, stream in state["streams"].items()}
        if states and (missing := [index for index in own if index not in saved]):
            raise Refusal(f"The checkpoint lacks the position of data stream {missing[0]}. Resume from another.")
        _allow_open_files(2 * len(own) * len(self.streams.names))
        permits = threading.Semaphore(self.workers)
        tokenizers = self.workers // len(own)  # Workers that have no stream of their own help to tokenize.
        streams = {}
        for index in own:
            fresh = {
                "origin": None,
                "served": self.streams.first_served(index),
                "tokens": [0] * len(self.streams.names),
            }
            state: State = saved.get(index, fresh)
            buffers = self.streams.buffers(index, count, state["origin"], tokenizers)
            if self.workers:
                buffers = stack.enter_context(contextlib.closing(_OneAhead(buffers, permits)))
            streams[index] = _Stream(buffers, state["served"], state["tokens"])
        return streams

    def _origins(self, written: Sequence[tuple[Buffer, Sequence[Piece]]]) -> list[list[Origin]]:
        by_row = []
        for buffer, pieces in written:
            origins = []
            for piece, targets in zip(pieces, buffer.sequences.targets_of(pieces) if pieces else (), strict=True):
                file, after = buffer.records()[piece.document] if buffer.records else (None, None)
                origins.append(Origin(self.streams.names[buffer.sources[piece.document]], targets, file, after))
            by_row.append(origins)
        return by_row

    def _metrics(self, streams: Sequence["_Stream"], count: int) -> dict[str, float]:
        """A host sees only its own streams, which stand for the others."""
        tokens = np.array([stream.tokens for stream in streams]).sum(axis=0) * count / len(streams)
        epochs = np.array([stream.epochs() for stream in streams]).sum(axis=0) / len(streams)
        metrics = usage_metrics(self.streams.names, tokens.tolist(), epochs.tolist())
        if too_long := sum(stream.progress[0].too_long for stream in streams):
            metrics[TOO_LONG] = too_long * count / len(streams)
        return metrics


def _positions(progress: dict[str, tuple[Buffer, int]]) -> list[State]:
    """Returns each source's position in each stream, from the streams' buffers and how much of each is served."""
    by_stream = {
        index: buffer.positions_after(buffer.order[:served]) if buffer.positions_after else []
        for index, (buffer, served) in progress.items()
    }
    return [dict(zip(by_stream, own, strict=True)) for own in zip(*by_stream.values(), strict=True)]


class _Stream:
    """One stream, served a sequence at a time."""

    def __init__(self, buffers: Iterator[Buffer], served: int, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)  # The targets that each source has given.
        self._buffers = buffers
        self._served = served  # Of the current buffer's sequences.
        self._current: Buffer | None = None

    def write(self, batch: Batch, row: int) -> tuple[Buffer, list[Piece]]:
        """Writes the next sequence into a row of the batch, and returns what it is made of.

        After the end of the data, the row stays padding.
        """
        if 0 < len(self._buffer.order) <= self._served:
            self._current = next(self._buffers)
            self._served = 0
        buffer = self._buffer
        if not buffer.order:
            return buffer, []
        pieces = buffer.sequences.write(buffer.order[self._served], batch, row)
        for piece, targets in zip(pieces, buffer.sequences.targets_of(pieces), strict=True):
            self.tokens[buffer.sources[piece.document]] += targets
        self._served += 1
        return buffer, pieces

    @property
    def progress(self) -> tuple[Buffer, int]:
        """The current buffer, and how many of its sequences are served."""
        return self._buffer, self._served

    @property
    def has_ended(self) -> bool:
        return not self._buffer.order

    def state(self) -> State:
        return {"origin": self._buffer.origin, "served": self._served, "tokens": list(self.tokens)}

    def epochs(self) -> list[float]:
        """Returns how far each source is read, as if the current buffer had been read as it was served."""
        buffer = self._buffer
        done = self._served / len(buffer.order) if buffer.order else 1
        ends = zip(buffer.epochs_before, buffer.epochs_after, strict=True)
        return [after * done + before * (1 - done) for before, after in ends]

    @property
    def _buffer(self) -> Buffer:
        if self._current is None:  # It is not taken before its use, so that all streams make their first at once.
            self._current = next(self._buffers)
        return self._current


class _OneAhead(Iterator[Buffer]):
    """Buffers, each of which is made in the background while the one before it is served."""

    def __init__(self, buffers: Iterator[Buffer], permits: threading.Semaphore) -> None:
        self._buffers = buffers
        self._permits = permits  # Shared by the streams, so that no more than `workers` of them are busy.
        # Without this, two buffers would be held ahead, one queued and one in the making, and they are large.
        self._is_wanted = threading.Semaphore(1)
        self._is_closed = False
        self._made = grain_ops.prefetch(self._make(), depth=1)

    def __next__(self) -> Buffer:
        buffer = next(self._made)
        self._is_wanted.release()
        return buffer

    def close(self) -> None:
        self._is_closed = True
        self._is_wanted.release()
        self._made.close()

    def _make(self) -> Iterator[Buffer]:
        while True:
            self._is_wanted.acquire()
            with self._permits:
                if self._is_closed:
                    return
                buffer = next(self._buffers)
            yield buffer


def _allow_open_files(count: int) -> None:
    """Raises the process's limit on open files, as far as the system lets it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + _SPARE_FILES
    if soft != resource.RLIM_INFINITY and soft < wanted:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
