"""Streams over corpora that are tokenized as they are read.

The origin of a buffer, which is saved, has these fields:

    buffer    Its number in the stream, which seeds its order.
    sources   For each corpus: the `position` of its next entry, the `amount` that it has given in the mixture's unit,
              and its epochs so far, as `passes`. After a change of the mixture, also the spans that `served.py` keeps.
    begun     The corpus whose next entry was partly served in the buffer before, if there is one.
    skip      The units of that entry that were served.
    limit     The `num_epoch` with which the buffer was made.
    ordered   Its shuffle keeps each corpus's epochs in their order. Runs with data_rules=1 lack this field.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from MaxText.data.batch import State
from MaxText.data.corpus.corpus import Corpus, Position
from MaxText.data.corpus.documents import Document, joined_loss_mask
from MaxText.data.corpus.tokenize import Encoder, TokenizedEntry, tokenize_entries
from MaxText.data.formats import table
from MaxText.data.formats.files import File
from MaxText.data.formats.records import Cursor, TokenShard
from MaxText.data.order import served
from MaxText.data.order.packing import PackedSequences, Packing
from MaxText.data.order.streaming import Buffer
from MaxText.data.permutation import hash_seed, shuffled
from MaxText.errors import Refusal

_MAX_STREAMS = 64
_MIN_ROWS_PER_STREAM = 8
_MIN_BYTES_PER_STREAM = 2**20
_LONG_DOCUMENT = 2**18  # Tokens.
_MAX_ENTRIES_WITHOUT_TARGET = 100_000  # In a row. A corpus of single tokens would give such entries for ever.


class SampledEntry(NamedTuple):
    """An entry that the mixture has taken from one of its corpora."""

    source: int
    entry: TokenizedEntry
    units: int  # As the packer counts them.
    amount: int  # As the mixture's weights count it: documents or targets.
    size: int  # Its tokens as they were read, before any that had been served were taken out.
    starts: Sequence[int] | None = None  # The place of each document among those, if any were.


@dataclasses.dataclass(frozen=True)
class _EndToEnd:
    """Stands for the documents' arrays joined, without a copy. A slice must lie within one of them."""

    arrays: Sequence[Any]
    starts: Sequence[int]

    def __getitem__(self, wanted: slice) -> np.ndarray:
        index = bisect.bisect_right(self.starts, wanted.start) - 1
        return self.arrays[index][wanted.start - self.starts[index] : wanted.stop - self.starts[index]]


@dataclasses.dataclass(frozen=True)
class CorpusStreams:
    """The `Streams` of a mixture of corpora. Each stream reads its own share of every corpus."""

    corpora: Sequence[Corpus]
    encoder: Encoder | None
    packing: Packing
    seed: int | None  # None keeps the order.
    epochs: int  # 0 repeats for ever.
    by_token: bool  # The weights count targets, not documents.
    buffer_sequences: int  # Of all streams together.
    wanted_streams: int  # 0 leaves their number open.
    # What later phases bring. The number of streams stays for the run's life, so it must suit them too.
    later_rows: Sequence[int] = ()
    later_corpora: Sequence[Corpus] = ()
    orders_epochs: bool = True  # False under data_rules=1.

    @property
    def names(self) -> list[str]:
        return [corpus.name for corpus in self.corpora]

    def count(self, rows: int, saved: int | None) -> int:
        wanted = self.wanted_streams
        if saved and wanted not in (0, saved):
            raise Refusal(f"data_streams={wanted}, but this run began with {saved}. Set data_streams={saved}.")
        for size in (rows, *self.later_rows):
            if wanted and size % wanted:
                raise Refusal(f"A batch of {size} rows cannot be shared by data_streams={wanted}. Make it a multiple.")
        if count := saved or wanted:
            return count
        if self.seed is None:
            return 1
        corpora = [*self.corpora, *self.later_corpora]
        most = min(_MAX_STREAMS, max([rows, *self.later_rows]) // _MIN_ROWS_PER_STREAM, *map(_max_streams, corpora))
        rows = math.gcd(rows, *self.later_rows)
        return max((count for count in range(1, most + 1) if rows % count == 0), default=1)

    def first_served(self, index: int) -> int:
        return 0

    def origin_at(self, positions: Sequence[State | None]) -> State:
        first = {"position": list(Position()), "amount": 0, "passes": 0.0}
        sources = [first | (position or {}) | {"amount": 0} for position in positions]
        return {"buffer": 0, "begun": None, "skip": 0, "limit": self.epochs, "sources": sources} | self._rules

    @property
    def _rules(self) -> State:
        """An origin says by which rules its buffer is made, since a branch may go on in one of an older run."""
        return {"ordered": True} if self.orders_epochs else {}

    def buffers(self, index: int, count: int, origin: State | None, workers: int) -> Iterator[Buffer]:
        origin = origin or self.origin_at([None] * len(self.corpora))
        if origin["limit"] != self.epochs:
            # num_epoch has changed, but the buffer that is partly served must be made as it was.
            earlier = dataclasses.replace(self, epochs=origin["limit"])._buffers(index, count, origin, workers)
            buffer = next(earlier)
            if buffer.order:
                yield buffer
                origin = next(earlier).origin
            del earlier  # This closes its files.
            origin = origin | {"limit": self.epochs}
        yield from self._buffers(index, count, origin, workers)

    def _buffers(self, index: int, count: int, origin: State, workers: int) -> Iterator[Buffer]:
        capacity = max(self.buffer_sequences // count, 1)
        per_sequence = self.packing.units_per_sequence
        draws = self._draws(index, count, origin, workers)
        waiting = collections.deque[SampledEntry]()  # Drawn, and not yet served in full.
        while True:
            units, data_ended = self._fill(waiting, draws, origin["skip"], capacity * per_sequence)
            sequences, sources = self._pack(waiting, origin["skip"])
            # A last sequence that is not full waits for the next buffer, unless there is no more data.
            size = min(capacity, len(sequences) if data_ended else units // per_sequence)
            key = None if self.seed is None else hash_seed(self.seed, index, origin["buffer"])
            order = [shuffled(number, size, key) for number in range(size)]
            if origin.get("ordered"):
                order = self._with_epochs_in_order(order, waiting, origin["skip"])
            is_last = data_ended and size == len(sequences)
            entries = list(waiting)
            positions_after = functools.partial(self._positions_after, origin, entries)
            following = self._advance(origin, waiting, size * per_sequence, is_last)
            epochs = epochs_at(origin), epochs_at(following)
            yield Buffer(origin, sequences, order, sources, *epochs, positions_after, records=records_of(entries))
            origin = following

    def _with_epochs_in_order(self, order: list[int], entries: Sequence[SampledEntry], skip: int) -> list[int]:
        """Returns a buffer's shuffle, changed so that no corpus begins an epoch before it has ended the one before.

        Each sequence may move only as far as the ends of the epochs that it has tokens of. One without any tokens of a
        small corpus is so still shuffled with the whole buffer.
        """
        size = len(order)
        per_sequence = self.packing.units_per_sequence
        stretches: dict[tuple[int, int], list[range]] = {}  # The sequences of each entry, by its corpus and epoch.
        unit = -skip - self.packing.overlap
        for drawn in entries:
            numbers = range(max(unit // per_sequence, 0), min((unit + drawn.units - 1) // per_sequence + 1, size))
            if drawn.units and numbers:
                stretches.setdefault((drawn.source, drawn.entry.after.epoch), []).append(numbers)
            unit += drawn.units

        earliest = np.zeros(size)
        latest = np.full(size, float(size))
        for before, after in itertools.pairwise(sorted(stretches)):
            if before[0] == after[0]:
                turn = stretches[after][0].start
                for numbers in stretches[before]:
                    latest[numbers.start : numbers.stop].clip(max=turn, out=latest[numbers.start : numbers.stop])
                for numbers in stretches[after]:
                    earliest[numbers.start : numbers.stop].clip(min=turn, out=earliest[numbers.start : numbers.stop])
        times = earliest + (latest - earliest) * (np.argsort(order) + 0.5) / max(size, 1)
        return np.argsort(times, kind="stable").tolist()

    def _fill(
        self, waiting: collections.deque[SampledEntry], draws: Iterator[SampledEntry], skip: int, wanted: int
    ) -> tuple[int, bool]:
        """Draws entries into `waiting` until it has `wanted` units after the first `skip`.

        Returns the units that this buffer may use, and whether the data has ended.
        """
        left_over = collections.deque(waiting)
        units = -skip - self.packing.overlap
        epoch = None
        entries_without_target = 0
        while units < wanted:
            if left_over:
                drawn = left_over.popleft()
            elif following := next(draws, None):
                drawn = following
                waiting.append(drawn)
            else:
                return units, True
            # A single corpus is not shuffled across its epochs, once the buffer has a sequence to serve.
            starts_epoch = len(self.corpora) == 1 and drawn.entry.after.epoch != epoch
            if starts_epoch and units >= self.packing.units_per_sequence:
                break
            units += drawn.units
            epoch = drawn.entry.after.epoch
            entries_without_target = 0 if drawn.units or drawn.starts is not None else entries_without_target + 1
            if entries_without_target > _MAX_ENTRIES_WITHOUT_TARGET:
                raise self.corpora[drawn.source].empty()
        return units, False

    def _pack(self, waiting: Sequence[SampledEntry], skip: int) -> tuple[PackedSequences, list[int]]:
        """Returns the sequences of the waiting entries, and the source of each of their documents."""
        documents = [document for drawn in waiting for document in drawn.entry.documents]
        sources = [drawn.source for drawn in waiting for _ in drawn.entry.documents]
        return PackedSequences([as_shard(documents)], self.packing, skip), sources

    def _advance(self, origin: State, waiting: collections.deque[SampledEntry], units: int, is_last: bool) -> State:
        """Takes the entries out of `waiting` that a buffer of `units` serves in full. Returns the next origin."""
        sources = list(origin["sources"])
        skip = origin["skip"] + units
        passed = [0] * len(sources)  # Tokens.
        while waiting and (is_last or waiting[0].units <= skip):
            drawn = waiting.popleft()
            skip -= drawn.units
            passed[drawn.source] += drawn.size
            sources[drawn.source] = {
                "position": list(drawn.entry.after),
                "amount": sources[drawn.source]["amount"] + drawn.amount,
                "passes": drawn.entry.progress,
            }
        for source, before in enumerate(origin["sources"]):
            if spans := served.after(before.get("served", ()), passed[source]):
                sources[source] = sources[source] | {"served": spans}
        if is_last:
            sources = [source | {"passes": float(self.epochs)} for source in sources]
            skip = 0
        begun = waiting[0].source if skip else None
        return origin | self._rules | {"buffer": origin["buffer"] + 1, "begun": begun, "skip": skip, "sources": sources}

    def _draws(self, index: int, count: int, origin: State, workers: int) -> Iterator[SampledEntry]:
        """Yields the mixture's entries, each from the corpus furthest behind its weight, so no generator is saved."""
        readers = []
        for corpus, saved in zip(self.corpora, origin["sources"], strict=True):
            entries = corpus.entries(Position(*saved["position"]), self.epochs, self.seed, index, count)
            readers.append(tokenize_entries(corpus, entries, self.encoder, workers))
        amounts = [saved["amount"] for saved in origin["sources"]]
        # The time at which each corpus that has not ended is due.
        due = {source: (amounts[source] + 0.5) / corpus.weight for source, corpus in enumerate(self.corpora)}
        spans = [saved.get("served") for saved in origin["sources"]]
        read = [0] * len(self.corpora)  # Tokens, since the origin.
        begun = origin["begun"]
        while due:
            source = min(due, key=due.__getitem__) if begun is None else begun
            begun = None
            entry = next(readers[source], None)
            if entry is None:
                del due[source]
                continue
            sizes = [len(document.tokens) for document in entry.documents]
            size = sum(sizes)
            starts = None
            if spans[source] and read[source] < spans[source][-1][1]:
                starts, documents = self._unserved(entry.documents, spans[source], read[source])
                entry = entry._replace(documents=documents)
                sizes = [len(document.tokens) for document in documents]
            read[source] += size
            amount = max(sum(map(self._targets, sizes)), 1) if self.by_token else len(sizes)
            amounts[source] += amount
            due[source] = (amounts[source] + 0.5) / self.corpora[source].weight
            yield SampledEntry(source, entry, sum(map(self._units, sizes)), amount, size, starts)

    def _unserved(
        self, documents: Sequence[Document], spans: Sequence[served.Span], first: int
    ) -> tuple[list[int], list[Document]]:
        """Returns the parts of an entry that the spans leave, and their places. Its own first token is `first`."""
        starts = []
        parts = []
        offset = 0
        for document in documents:
            own_spans = list(served.within(spans, first + offset, first + offset + len(document.tokens)))
            for start, part in served.unserved(document, own_spans, self.packing):
                starts.append(offset + start)
                parts.append(part)
            offset += len(document.tokens)
        return starts, parts

    def _positions_after(self, origin: State, entries: Sequence[SampledEntry], sequences: Sequence[int]) -> list[State]:
        """Returns each corpus's position at the origin, with all that is served once these sequences are."""
        per_sequence = self.packing.units_per_sequence
        first = origin["skip"] + self.packing.overlap
        runs = [(first + number * per_sequence, first + (number + 1) * per_sequence) for number in sequences]
        served_units = served.merged([(0, first if sequences or origin["buffer"] else 0), *runs])
        spans = [list(source.get("served", ())) for source in origin["sources"]]
        read = [0] * len(spans)
        unit = 0
        for drawn in entries:
            sizes = [len(document.tokens) for document in drawn.entry.documents]
            for size, start in zip(sizes, drawn.starts or itertools.accumulate(sizes, initial=0), strict=False):
                units = self._units(size)
                offset = read[drawn.source] + start
                for own_units in served.within(served_units, unit, unit + units):
                    low, high = served.as_tokens(own_units, units, size, self.packing)
                    spans[drawn.source].append((offset + low, offset + high))
                unit += units
            read[drawn.source] += drawn.size
        return [source | {"served": served.merged(own)} for source, own in zip(origin["sources"], spans, strict=True)]

    # The packer's rules are for arrays, and slow for one number. Few sizes occur, so the answers are kept.
    @functools.cached_property
    def _targets(self) -> Callable[[int], int]:
        return functools.cache(lambda size: int(self.packing.targets(np.array(size))))

    @functools.cached_property
    def _units(self) -> Callable[[int], int]:
        return functools.cache(lambda size: int(self.packing.units(np.array(size))))


def as_shard(documents: Sequence[Document]) -> TokenShard:
    ids = [document.tokens for document in documents]
    is_masked = any(document.loss_mask is not None for document in documents)
    bounds = np.cumsum([0, *map(len, ids)])
    # A long document waits through many buffers, and copying it for each would take quadratic time.
    if any(len(each) > _LONG_DOCUMENT or not isinstance(each, np.ndarray) for each in ids):
        masks = [np.broadcast_to(True, len(tokens)) if mask is None else mask for tokens, mask in documents]
        starts = bounds.tolist()
        return TokenShard(_EndToEnd(ids, starts), bounds, _EndToEnd(masks, starts) if is_masked else None)
    tokens = np.concatenate([*ids, []], dtype=np.int32, casting="unsafe")
    return TokenShard(tokens, bounds, joined_loss_mask(documents) if is_masked else None)


def records_of(entries: Sequence[SampledEntry]) -> Callable[[], list[tuple[File, Cursor]]]:
    """Returns the `records` of a buffer, which are listed only if they are asked for."""

    @functools.cache
    def records() -> list[tuple[File, Cursor]]:
        return [(drawn.entry.file, drawn.entry.after.cursor) for drawn in entries for _ in drawn.entry.documents]

    return records


def epochs_at(origin: State) -> list[float]:
    return [source["passes"] for source in origin["sources"]]


def _max_streams(corpus: Corpus) -> int:
    """Returns how many streams can each get a fair share of the corpus."""
    largest = max((file.size for file in corpus.files if table.is_one_document(file)), default=0)  # It is never split.
    streams = corpus.size // max(_MIN_BYTES_PER_STREAM, 8 * largest)
    if any(table.access(file) is table.Access.SEQUENTIAL for file in corpus.files):  # Those who share it read it all.
        return min(streams, 2 * len(corpus.files))
    return streams
