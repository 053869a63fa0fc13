"""Streams over corpora that are tokenized as they are read."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from MaxText.data.batch import State
from MaxText.data.corpus.corpus import Corpus, Position
from MaxText.data.corpus.tokenize import Encoded, Encoder, encode_entries
from MaxText.data.formats import reading
from MaxText.data.order.packing import Packing, Shard, TokenRows
from MaxText.data.order.permutation import hash_seed, shuffled
from MaxText.data.order.streaming import Buffer
from MaxText.errors import Refusal

_MAX_STREAMS, _ROWS_PER_STREAM, _BYTES_PER_STREAM = 64, 8, 2**20
_MAX_FRUITLESS = 100_000  # Records in a row without a target, which a corpus of single tokens would give for ever.


class _Drawn(NamedTuple):
    source: int
    record: Encoded
    units: int
    amount: int  # What the mixture's weights count.


@dataclasses.dataclass(frozen=True)
class CorpusStreams:
    corpora: Sequence[Corpus]
    encoder: Encoder | None
    packing: Packing
    seed: int | None  # None keeps the order.
    passes: int  # 0 repeats for ever.
    by_token: bool
    buffer_rows: int  # Of all streams together.
    wanted: int  # 0 leaves the number of streams open.
    workers: int

    @property
    def names(self) -> list[str]:
        return [corpus.name for corpus in self.corpora]

    def count(self, rows: int, saved: int | None) -> int:
        if saved and self.wanted not in (0, saved):
            raise Refusal(f"data_streams={self.wanted}, but this run began with {saved}. Set data_streams={saved}.")
        if (count := saved or self.wanted) and rows % count:
            raise Refusal(f"A batch of {rows} rows cannot be shared by data_streams={count}. Make it a multiple.")
        most = 1 if self.seed is None else min(_MAX_STREAMS, rows // _ROWS_PER_STREAM, *map(_room, self.corpora))
        return count or max(number for number in range(1, max(most, 1) + 1) if rows % number == 0)

    def open(self, index: int, count: int, origin: State | None, pool: Executor | None) -> tuple[Iterator[Buffer], int]:
        start = {"position": list(Position()), "amount": 0, "passes": 0.0}
        origin = origin or {
            "buffer": 0,
            "begun": None,
            "skip": 0,
            "limit": self.passes,
            "sources": [start] * len(self.corpora),
        }
        return (self._buffers if origin["limit"] == self.passes else self._relimited)(index, count, origin, pool), 0

    def _relimited(self, index: int, count: int, origin: State, pool: Executor | None) -> Iterator[Buffer]:
        """After a change of num_epoch. The buffer that is partly served must be made as it was."""
        earlier = dataclasses.replace(self, passes=origin["limit"])._buffers(index, count, origin, pool)
        if (buffer := next(earlier)).order:
            yield buffer
            origin = next(earlier).origin
        yield from self._buffers(index, count, origin | {"limit": self.passes}, pool)

    def _buffers(self, index: int, count: int, origin: State, pool: Executor | None) -> Iterator[Buffer]:
        per_row, size = self.packing.units_per_row, max(self.buffer_rows // count, 1)
        draws, waiting = self._draws(index, count, origin, pool), collections.deque[_Drawn]()
        while True:
            skip = origin["skip"]
            units, ended = self._gather(waiting, draws, -skip - self.packing.joined, size * per_row)
            documents = [ids for drawn in waiting for ids in drawn.record.documents]
            owners = [drawn.source for drawn in waiting for _ in drawn.record.documents]
            tokens = np.concatenate([*documents, []], dtype=np.int32, casting="unsafe")
            rows = TokenRows([Shard(tokens, np.cumsum([0, *map(len, documents)]))], self.packing, skip)
            served = min(size, len(rows) if ended else units // per_row)
            key = None if self.seed is None else hash_seed(self.seed, index, origin["buffer"])
            sources, skip = list(origin["sources"]), skip + served * per_row
            exhausted = ended and served == len(rows)
            while waiting and (exhausted or waiting[0].units <= skip):
                source, record, own_units, amount = waiting.popleft()
                amount, skip = sources[source]["amount"] + amount, skip - own_units
                sources[source] = {"position": list(record.after), "amount": amount, "passes": record.progress}
            if exhausted:
                sources, skip = [source | {"passes": float(self.passes)} for source in sources], 0
            before, after = ([source["passes"] for source in each] for each in (origin["sources"], sources))
            yield Buffer(origin, rows, [shuffled(row, served, key) for row in range(served)], owners, (before, after))
            begun = waiting[0].source if skip else None
            origin = origin | {"begun": begun, "buffer": origin["buffer"] + 1, "skip": skip, "sources": sources}

    def _gather(
        self, waiting: collections.deque[_Drawn], draws: Iterator[_Drawn], units: int, wanted: int
    ) -> tuple[int, bool]:
        """Adds to `waiting` until it has `wanted` units. Returns those for this buffer, and whether the data ended."""
        known, place, fruitless, turn = list(waiting), 0, 0, None
        while units < wanted:
            if place < len(known):
                drawn = known[place]
            elif following := next(draws, None):
                waiting.append(drawn := following)
            else:
                return units, True
            # A single corpus is not shuffled across its passes.
            if len(self.corpora) == 1 and drawn.record.after.passes != turn and units >= self.packing.units_per_row:
                break
            units, place, turn = units + drawn.units, place + 1, drawn.record.after.passes
            if (fruitless := 0 if drawn.units else fruitless + 1) > _MAX_FRUITLESS:
                raise self.corpora[drawn.source].empty()
        return units, False

    def _draws(self, index: int, count: int, origin: State, pool: Executor | None) -> Iterator[_Drawn]:
        """The next record comes from the source that is furthest behind its weight, so no generator is saved."""
        readers, amounts = {}, [source["amount"] for source in origin["sources"]]
        for source, corpus in enumerate(self.corpora):
            entries = corpus.entries(
                Position(*origin["sources"][source]["position"]), self.passes, self.seed, index, count
            )
            readers[source] = encode_entries(corpus, entries, self.encoder, pool, self.workers)
        due = {source: (amounts[source] + 0.5) / corpus.weight for source, corpus in enumerate(self.corpora)}
        begun = origin["begun"]  # The source whose next record is partly served.
        while due:
            source, begun = min(due, key=due.__getitem__) if begun is None else begun, None
            if not (record := next(readers[source], None)):
                del due[source]
                continue
            sizes = [len(ids) for ids in record.documents]
            amount = max(sum(map(self.packing.targets, sizes)), 1) if self.by_token else len(sizes)
            amounts[source] += amount
            due[source] = (amounts[source] + 0.5) / self.corpora[source].weight
            yield _Drawn(source, record, sum(map(self.packing.units, sizes)), amount)


def _room(corpus: Corpus) -> int:
    """How many streams get a fair share of the corpus. A text file cannot be shared, and some only at a cost."""
    largest = max((file.size for file in corpus.files if file.format == "text"), default=0)
    room = corpus.size // max(_BYTES_PER_STREAM, 8 * largest)
    return min(room, 2 * len(corpus.files)) if any(map(reading.is_read_from_start, corpus.files)) else room
