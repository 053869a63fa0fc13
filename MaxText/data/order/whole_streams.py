"""Streams in which no conversation is split. A buffer serves its entries in full, so none is carried over.

Its origin is that of `corpus_streams.py`, and also counts the records before it that were `too_long`.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from MaxText import console
from MaxText.data.batch import State
from MaxText.data.order import served
from MaxText.data.order.corpus_streams import CorpusStreams, SampledEntry, as_shard, epochs_at, records_of
from MaxText.data.order.streaming import Buffer
from MaxText.data.order.whole import PairSequences, WholeSequences, report_too_long
from MaxText.data.permutation import hash_seed, shuffled
from MaxText.errors import Refusal

_MOST_UNFIT_IN_A_ROW = 10_000


@dataclasses.dataclass(frozen=True)
class WholeStreams(CorpusStreams):
    """The `Streams` of a mixture with conversations, or of preference pairs."""

    are_pairs: bool = False
    may_skip: bool = False  # A record that is too long is left out, and not refused.

    def _buffers(self, index: int, count: int, origin: State, workers: int) -> Iterator[Buffer]:
        draws = self._draws(index, count, origin, workers)
        following = next(draws, None)
        while True:
            capacity = max(self.buffer_sequences // count, 1)
            entries, following = self._take(following, draws, capacity, origin.get("ordered", False))
            sequences, sources = self._sequences(entries)
            key = None if self.seed is None else hash_seed(self.seed, index, origin["buffer"])
            order = [shuffled(number, len(sequences), key) for number in range(len(sequences))]
            after = self._advance(origin, collections.deque(entries), _units(entries), is_last=following is None)
            after["too_long"] = self._counted(origin.get("too_long", 0), sequences)
            positions_after = functools.partial(self._served_positions, origin, entries, sequences)
            epochs = epochs_at(origin), epochs_at(after)
            yield Buffer(
                origin, sequences, order, sources, *epochs, positions_after, after["too_long"], records_of(entries)
            )
            origin = after

    def _take(
        self, drawn: SampledEntry | None, draws: Iterator[SampledEntry], capacity: int, is_ordered: bool
    ) -> tuple[list[SampledEntry], SampledEntry | None]:
        """Returns the entries of about `capacity` sequences, from `drawn` on, and the one that follows them."""
        entries: list[SampledEntry] = []
        filled = 0.0
        unfit = 0
        epochs: dict[int, int] = {}  # Of each corpus's last entry.
        while drawn and filled < capacity:
            # No corpus is shuffled across its epochs.
            epoch = drawn.entry.after.epoch
            if filled and (is_ordered or len(self.corpora) == 1) and epochs.get(drawn.source, epoch) != epoch:
                break
            epochs[drawn.source] = epoch
            share = self._share(drawn)
            unfit = 0 if share or drawn.starts is not None else unfit + 1
            if unfit > _MOST_UNFIT_IN_A_ROW:
                raise Refusal(report_too_long(f"{unfit:,} successive", self._sequences(entries)[0], may_skip=False))
            entries.append(drawn)
            filled += share
            drawn = next(draws, None)
        return entries, drawn

    def _share(self, drawn: SampledEntry) -> float:
        """Returns how many sequences an entry fills."""
        length = self.packing.length
        targets = [max(len(document.tokens) - 1, 0) for document in drawn.entry.documents]
        if self.corpora[drawn.source].is_whole and not self.packing.truncated:
            if self.are_pairs and max(targets, default=0) > length:
                return 0
            targets = [size for size in targets if size <= length]
        if self.are_pairs:
            return min(sum(targets), 1)
        return sum(size / length if self.packing.packing else -(-size // length) for size in targets)

    def _sequences(self, entries: Sequence[SampledEntry]) -> tuple[WholeSequences, list[int]]:
        """Returns the entries' sequences, and the source of each of their documents."""
        shard = as_shard([document for drawn in entries for document in drawn.entry.documents])
        sources = [drawn.source for drawn in entries for _ in drawn.entry.documents]
        if self.are_pairs:
            return PairSequences(shard, self.packing), sources
        may_split = np.array([not self.corpora[source].is_whole for source in sources], bool)
        return WholeSequences(shard, self.packing, may_split), sources

    def _counted(self, before: int, sequences: WholeSequences) -> int:
        """Returns the new count of records that are too long. It is told each time that it has doubled."""
        total = before + sequences.too_long
        if sequences.too_long:
            report = report_too_long(f"So far, {total:,} of a stream's", sequences, self.may_skip)
            if total.bit_length() > before.bit_length():
                console.warn_once(report)
        return total

    def _served_positions(
        self, origin: State, entries: Sequence[SampledEntry], sequences: WholeSequences, numbers: Sequence[int]
    ) -> list[State]:
        """Returns each corpus's position at the origin, with all that is served once these sequences are."""
        documents = []  # Each one's source, its first token's place among that source's, and its size.
        read = [0] * len(self.corpora)
        for drawn in entries:
            sizes = [len(document.tokens) for document in drawn.entry.documents]
            starts = drawn.starts or itertools.accumulate(sizes, initial=0)
            documents += [
                (drawn.source, read[drawn.source] + own, size) for own, size in zip(starts, sizes, strict=False)
            ]
            read[drawn.source] += drawn.size
        spans = [list(source.get("served", ())) for source in origin["sources"]]
        for number in numbers:
            for document, start, stop in sequences.spans(number):
                source, offset, size = documents[document]
                # A later piece begins with the last token of the one before it.
                spans[source].append(
                    (offset + start + (start > 0), offset + (size if self.packing.truncated else stop))
                )
        return [source | {"served": served.merged(own)} for source, own in zip(origin["sources"], spans, strict=True)]


def _units(entries: Sequence[SampledEntry]) -> int:
    return sum(drawn.units for drawn in entries)
