"""Batches from tokens with random access. Batch n is a function of the seed and n, so the state is tiny."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from MaxText import console, storage
from MaxText.data import grain_ops
from MaxText.data.batch import Batch, Batches, BatchWithState, HostShard, MixedSource, State
from MaxText.data.order.mixing import Interleaving
from MaxText.data.order.packing import Sequences
from MaxText.data.order.permutation import hash_seed, shuffled, spread
from MaxText.data.usage import usage_metrics

_FORMAT = 1
_FORMAT_WITH_STARTS = 2
_REMOTE_BATCHES_AT_ONCE = 8
_epoch_key = functools.lru_cache(1024)(hash_seed)  # It is the same for a whole epoch of a corpus.


class _Start(NamedTuple):
    """Where a corpus stood when the mixture began. States save it as a list."""

    slot: int  # Seeds its shuffles. It is its index in the first mixture that had it.
    shuffles: int = 0  # That it began at other lengths.
    epochs: float = 0.0  # That it gave at those.
    given: int = 0  # Sequences of today's length.


@dataclasses.dataclass
class IndexedSource(MixedSource):
    """A mixture of corpora whose packed sequences can be read by number, each shuffled anew in every epoch.

    Its state has `rows`, the number of sequences read; `passes`, the `num_epoch` that they were read with; and
    `before`, what each corpus had given when that or the mixture last changed. After the latter it also has `starts`.
    """

    corpora: Mapping[str, Sequences]  # By name.
    weights: Sequence[float]  # Of each corpus, in sequences.
    seed: int | None  # None keeps the order.
    epochs: int  # 0 repeats for ever.
    workers: int = 0
    is_spread: bool = False  # Without a seed: however few sequences are read, they come from all over a corpus.

    kind = "rows"

    def __post_init__(self) -> None:
        self._names = list(self.corpora)
        self._sequences = list(self.corpora.values())
        self._packing = self._sequences[0].packing
        self.packed = self._packing.has_segments

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        saved: State = {"rows": 0, "passes": self.epochs, "before": []} | (states[0] if states else {})
        first = saved["rows"]
        before = saved["before"]
        starts = [_Start(slot) for slot in range(len(self._names))]
        lasting: State = {"format": _FORMAT}
        if "starts" in saved:
            starts = [_Start(*start) for start in saved["starts"]]
            lasting = {"format": _FORMAT_WITH_STARTS, "starts": saved["starts"]}
        mixture = self._mixture(self.epochs, before, starts)
        # Another num_epoch changes when corpora drop out, so the mixture goes on from what each has given.
        given = self._mixture(saved["passes"], before, starts).counts(first)
        if first > mixture.total or given != mixture.counts(first):
            before = given
            mixture = self._mixture(self.epochs, before, starts)

        # A row in a bucket takes several requests in turn, and one that fails is tried again only after a second.
        is_remote = any(sequences.is_remote for sequences in self._sequences)
        workers = max(self.workers, _REMOTE_BATCHES_AT_ONCE) if is_remote else self.workers

        def load(end: int, numbers: Sequence[int]) -> BatchWithState:
            batch = Batch.padding(len(numbers), self._packing.length)
            write = functools.partial(self._write, mixture, starts, batch)
            if is_remote:
                storage.each(lambda row: write(row, numbers[row]), range(len(numbers)))
            else:
                for row, number in enumerate(numbers):
                    write(row, number)
            done = min(end, mixture.total)
            state = lasting | {"rows": done, "passes": self.epochs, "before": before}
            ended = end - shard.total >= mixture.total
            counts = mixture.counts(done)
            return BatchWithState(
                batch, state, self._metrics(counts, starts), ended, lambda: self._positions(counts, starts)
            )

        yield from grain_ops.host_batches(shard, first, load, workers)

    def _write(self, mixture: Interleaving, starts: Sequence[_Start], batch: Batch, row: int, number: int) -> None:
        if number < mixture.total:
            corpus, number_in_corpus = mixture.locate(number)
            self._sequences[corpus].write(self._shuffled(corpus, starts[corpus], number_in_corpus), batch, row)

    def state_at(self, positions: Sequence[State | None], rows: int) -> State:
        starts = [self._start_at(slot, position) for slot, position in enumerate(positions)]
        if any(position and position["length"] != self._packing.length for position in positions):
            console.say(
                "data: the new max_target_length makes other sequences, so a new shuffle starts. "
                "Tokens of the epoch so far may come again."
            )
        given = [start.given for start in starts]
        return {"rows": sum(given), "passes": self.epochs, "before": given, "starts": list(map(list, starts))}

    def _start_at(self, slot: int, position: State | None) -> _Start:
        if position is None:
            return _Start(slot)
        start = _Start(*position["start"])
        if position["length"] == self._packing.length:
            return start
        epochs = start.given / position["sequences"]
        return _Start(start.slot, start.shuffles + math.ceil(epochs), start.epochs + epochs)

    def _positions(self, counts: Sequence[int], starts: Sequence[_Start]) -> list[State]:
        return [
            {"start": list(start._replace(given=count)), "length": self._packing.length, "sequences": len(sequences)}
            for start, count, sequences in zip(starts, counts, self._sequences, strict=True)
        ]

    def _mixture(self, epochs: int, before: Sequence[int], starts: Sequence[_Start]) -> Interleaving:
        corpora = zip(starts, self._sequences, strict=True)
        limits = [round((epochs - start.epochs) * len(sequences)) for start, sequences in corpora]
        return Interleaving(self.weights, limits if epochs else None, before)

    def _shuffled(self, corpus: int, start: _Start, number: int) -> int:
        """Returns which of a corpus's sequences is the `number`-th that it gives, counted over all epochs."""
        sequences = self._sequences[corpus]
        epoch, index = divmod(number, len(sequences))
        # A padded last sequence stays last, which keeps the count of tokens exact.
        last_is_padded = sequences.is_full and sequences.targets % self._packing.length > 0
        count = len(sequences) - 1 if last_is_padded else len(sequences)
        if index >= count:
            return index
        if self.seed is None:
            return spread(index, count) if self.is_spread else index
        return shuffled(index, count, _epoch_key(self.seed, start.slot, start.shuffles + epoch))

    def _metrics(self, counts: Sequence[int], starts: Sequence[_Start]) -> dict[str, float]:
        """Returns the metrics after `counts` sequences of each corpus."""
        tokens = []
        epochs = []
        for sequences, count, start in zip(self._sequences, counts, starts, strict=True):
            tokens.append(self._tokens(sequences, count) - self._tokens(sequences, start.given))
            epochs.append(start.epochs + count / len(sequences))
        return usage_metrics(self._names, tokens, epochs)

    def _tokens(self, sequences: Sequences, count: int) -> float:
        # Where sequences have padding, a part of an epoch is counted by its mean sequence.
        per_sequence = self._packing.length if sequences.is_full else sequences.targets / len(sequences)
        whole_epochs, rest = divmod(count, len(sequences))
        return whole_epochs * sequences.targets + rest * per_sequence
