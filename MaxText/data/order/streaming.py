"""Batches from a fixed number of logical streams, dealt to whichever hosts there are.

Stream k fills the k-th equal run of rows in every batch. It makes a buffer of rows, serves them in a shuffled order
and makes the next. Its state is its position before the current buffer, and how many rows of that are served.
"""

import contextlib
import dataclasses
import functools
import resource
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np

from MaxText.data.batch import Batch, Batches, BatchWithState, HostShard, Source, State
from MaxText.data.order.packing import TokenRows
from MaxText.data.usage import usage_metrics
from MaxText.errors import Refusal

_FORMAT = 1


class Buffer(NamedTuple):
    origin: State  # Makes this buffer again.
    rows: TokenRows
    order: Sequence[int]  # The rows to serve. Empty at the end of the data.
    sources: Sequence[int]  # Of each document.
    passes: tuple[Sequence[float], Sequence[float]]  # Of each source, before and after.


class Streams(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Of the sources."""

    def count(self, rows: int, saved: int | None) -> int:
        """The number of streams for a batch of `rows`, which it divides. `saved` is that of a resumed run."""

    def open(self, index: int, count: int, origin: State | None, pool: Executor | None) -> tuple[Iterator[Buffer], int]:
        """The endless buffers of a stream, and the rows of the first to pass over if `origin` is None."""


@dataclasses.dataclass
class StreamedSource(Source):
    streams: Streams
    length: int
    packed: bool
    workers: int

    ends_unevenly = True

    def batches(self, share: HostShard, states: Sequence[State] = ()) -> Batches:
        count = self.streams.count(share.total, states[0]["count"] if states else None)
        while not share.rows:
            yield BatchWithState(Batch.padding(0, self.length), {}, {}, ended=True)
        each, places = share.total // count, {row: place for place, row in enumerate(share.rows)}
        own = sorted({row // each for row in share.rows})
        saved = {index: one for state in states for index, one in state["streams"].items()}
        if states and (missing := [index for index in own if str(index) not in saved]):
            raise Refusal(f"The checkpoint lacks the position of data stream {missing[0]}. Resume from another.")
        _allow_open_files(2 * len(own) * len(self.streams.names))
        with contextlib.ExitStack() as stack:
            # Workers that have no stream of their own help to tokenize. The fillers are stopped first.
            helpers = self._pool(stack, "tokenizer") if self.workers > len(own) else None
            fillers, served = self._pool(stack, "stream") if self.workers else None, {}
            for index in own:
                state = saved.get(str(index))
                buffers, skip = self.streams.open(index, count, state and state["origin"], helpers)
                start = state or {"served": skip, "tokens": [0] * len(self.streams.names)}
                served[index] = _Served(buffers, start, fillers)
            while True:
                batch = Batch.padding(len(share.rows) + 1, self.length)  # The last row takes those of other hosts.
                for index, stream in served.items():
                    for row in range(index * each, (index + 1) * each):
                        stream.write(batch, places.get(row, -1))
                # A host sees only its own streams, which stand for the others.
                tokens = np.sum([stream.tokens for stream in served.values()], 0) * count / len(own)
                passes = np.mean([stream.passes() for stream in served.values()], 0)
                positions = {str(index): stream.state() for index, stream in served.items()}
                yield BatchWithState(
                    Batch(*(array[:-1] for array in batch)),
                    {"format": _FORMAT, "count": count, "streams": positions},
                    usage_metrics(self.streams.names, tokens.tolist(), passes.tolist()),
                    ended=not batch.segment_ids.any(),
                )

    def _pool(self, stack: contextlib.ExitStack, name: str) -> Executor:
        pool = ThreadPoolExecutor(self.workers, name)
        stack.callback(pool.shutdown, cancel_futures=True)
        return pool


class _Served:
    """One stream, row by row. With a pool, its next buffer is made while this one is served."""

    def __init__(self, buffers: Iterator[Buffer], state: State, pool: Executor | None) -> None:
        self.tokens: list[int] = list(state["tokens"])
        self._buffers, self._pool, self._served = buffers, pool, state["served"]
        self._next = self._order_next()

    @functools.cached_property
    def _buffer(self) -> Buffer:
        return self._take()

    def write(self, batch: Batch, place: int) -> None:
        if 0 < len(self._buffer.order) <= self._served:
            self._buffer, self._served = self._take(), 0
        if len((buffer := self._buffer).order):
            for document, targets in buffer.rows.write(int(buffer.order[self._served]), batch, place):
                self.tokens[buffer.sources[document]] += targets
            self._served += 1

    def state(self) -> State:
        return {"origin": self._buffer.origin, "served": self._served, "tokens": list(self.tokens)}

    def passes(self) -> list[float]:
        done = self._served / len(self._buffer.order) if len(self._buffer.order) else 1
        return [after * done + before * (1 - done) for before, after in zip(*self._buffer.passes, strict=True)]

    def _take(self) -> Buffer:
        buffer = self._next()
        self._next = self._order_next()
        return buffer

    def _order_next(self) -> Callable[[], Buffer]:
        return self._pool.submit(self._buffers.__next__).result if self._pool else self._buffers.__next__


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < count + 512:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count + 512 if hard < 0 else min(count + 512, hard), hard))
