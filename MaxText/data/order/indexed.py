"""Batches from tokens with random access. Batch n is a function of the seed and n, so the state is tiny."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from MaxText import storage
from MaxText.data import grain_ops
from MaxText.data.batch import Batch, Batches, BatchWithState, HostShard, MixedSource, Origin, State
from MaxText.data.formats.files import File
from MaxText.data.formats.records import Cursor
from MaxText.data.order.mixing import Interleaving
from MaxText.data.order.packing import Piece, Sequences
from MaxText.data.order.remainder import repacked
from MaxText.data.permutation import first_shuffled, hash_seed, shuffled, spread
from MaxText.data.usage import usage_metrics

_FORMAT = 1
_FORMAT_WITH_STARTS = 2
_FORMAT_WITH_REMAINDERS = 3
_REMOTE_BATCHES_AT_ONCE = 8
_epoch_key = functools.lru_cache(1024)(hash_seed)  # It is the same for a whole epoch of a corpus.


class _Start(NamedTuple):
    """Where a corpus stood when the mixture began."""

    slot: int  # Seeds its shuffles. It is its index in the first mixture that had it.
    shuffles: int = 0  # That it began at other lengths.
    epochs: float = 0.0  # That it gave at those.
    given: int = 0  # Sequences of today's length.
    # If the length changed within an epoch: each earlier length, its shuffle's number, and the sequences that it gave.
    earlier: Sequence[Sequence[int]] = ()
    left: float = 0.0  # The share of that epoch which those have left.

    def saved(self) -> list[Any]:
        return list(self) if self.earlier else list(self[:4])


class _Reading:
    """One corpus's sequences in their order: what other lengths have left of an epoch, and then whole epochs."""

    def __init__(self, sequences: Sequences, start: _Start, seed: int | None, is_spread: bool) -> None:
        self.start = start
        self._sequences = sequences
        self._seed = seed
        self._is_spread = is_spread
        self._remainder = sequences
        served = None
        for length, shuffle, given in start.earlier:
            self._remainder = repacked(self._remainder, length, served)
            served = np.zeros(len(self._remainder), bool)
            count = _shuffled_count(self._remainder)
            served[: min(given, count) if seed is None else 0] = True
            if (key := self._key(shuffle)) is not None:
                for numbers in first_shuffled(min(given, count), count, key):
                    served[numbers] = True
        if start.earlier:
            self._remainder = repacked(self._remainder, sequences.packing.length, served)
        self._left = len(self._remainder) if start.earlier else 0  # Sequences.

    def write(self, number: int, batch: Batch, row: int) -> list[Piece]:
        """Writes the `number`-th sequence that the corpus gives, counted over all epochs. Returns its pieces."""
        if number < self._left:
            sequences, shuffle, index = self._remainder, self.start.shuffles, number
        else:
            epoch, index = divmod(number - self._left, len(self._sequences))
            sequences, shuffle = self._sequences, self.start.shuffles + bool(self.start.earlier) + epoch
        count = _shuffled_count(sequences)
        if index < count and self._seed is None and self._is_spread:
            index = spread(index, count)
        elif index < count:
            index = shuffled(index, count, self._key(shuffle))
        return sequences.write(index, batch, row)

    def limit(self, epochs: int) -> int:
        """Returns the number of sequences after which the corpus has been read this often."""
        return self._left + round((epochs - self.start.epochs - self.start.left) * len(self._sequences))

    def epochs(self, count: int) -> float:
        if count < self._left:
            return self.start.epochs + self.start.left * count / self._left
        return self.start.epochs + self.start.left + (count - self._left) / len(self._sequences)

    def tokens(self, count: int) -> float:
        """Returns the targets in the first `count` sequences."""
        of_remainder = _targets(self._remainder, min(count, self._left)) if self._left else 0
        return of_remainder + _targets(self._sequences, max(count - self._left, 0))

    def position(self, count: int) -> State:
        start = self.start._replace(given=count).saved()
        position = {"start": start, "length": self._sequences.packing.length, "sequences": len(self._sequences)}
        return position | {"remainder": self._left} if self.start.earlier else position

    def _key(self, shuffle: int) -> int | None:
        return None if self._seed is None else _epoch_key(self._seed, self.start.slot, shuffle)


def _shuffled_count(sequences: Sequences) -> int:
    """A padded last sequence stays last, which keeps the count of tokens exact."""
    last_is_padded = sequences.is_full and sequences.targets % sequences.packing.length > 0
    return len(sequences) - 1 if last_is_padded else len(sequences)


def _targets(sequences: Sequences, count: int) -> float:
    # Where sequences have padding, a part of an epoch is counted by its mean sequence.
    per_sequence = sequences.packing.length if sequences.is_full else sequences.targets / len(sequences)
    whole_epochs, rest = divmod(count, len(sequences))
    return whole_epochs * sequences.targets + rest * per_sequence


def _at_another_length(position: State) -> _Start:
    """Returns the start from which a corpus goes on with what it has not served of its epoch."""
    start = _Start(*position["start"])
    remainder = position.get("remainder", 0)
    if start.given < remainder:
        done = start.left * start.given / remainder
        earlier = [*start.earlier, [position["length"], start.shuffles, start.given]]
        return _Start(start.slot, start.shuffles + 1, start.epochs + done, 0, earlier, start.left - done)
    whole_epochs, given = divmod(start.given - remainder, position["sequences"])
    shuffle = start.shuffles + bool(start.earlier) + whole_epochs
    epochs = start.epochs + start.left + whole_epochs
    if not given:
        return _Start(start.slot, shuffle, epochs)
    done = given / position["sequences"]
    return _Start(start.slot, shuffle + 1, epochs + done, 0, [[position["length"], shuffle, given]], 1 - done)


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
    finishes_epochs: bool = True  # Under data_rules=1, another length starts a new shuffle of all tokens instead.
    # From a corpus's name and a piece of it to the piece's file, and the place after its record.
    find_record: Callable[[str, Piece], tuple[File, Cursor]] | None = None

    kind = "rows"

    def __post_init__(self) -> None:
        self._names = list(self.corpora)
        self._sequences = list(self.corpora.values())
        self._packing = self._sequences[0].packing

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        saved: State = {"rows": 0, "passes": self.epochs, "before": []} | (states[0] if states else {})
        first = saved["rows"]
        before = saved["before"]
        starts = [_Start(slot) for slot in range(len(self._names))]
        lasting: State = {"format": _FORMAT}
        if "starts" in saved:
            starts = [_Start(*start) for start in saved["starts"]]
            version = _FORMAT_WITH_REMAINDERS if any(start.earlier for start in starts) else _FORMAT_WITH_STARTS
            lasting = {"format": version, "starts": saved["starts"]}
        corpora = zip(self._sequences, starts, strict=True)
        readings = [_Reading(sequences, start, self.seed, self.is_spread) for sequences, start in corpora]
        mixture = self._mixture(self.epochs, before, readings)
        # Another num_epoch changes when corpora drop out, so the mixture goes on from what each has given.
        given = self._mixture(saved["passes"], before, readings).counts(first)
        if first > mixture.total or given != mixture.counts(first):
            before = given
            mixture = self._mixture(self.epochs, before, readings)

        # A row in a bucket takes several requests in turn, and one that fails is tried again only after a second.
        is_remote = any(sequences.is_remote for sequences in self._sequences)
        workers = max(self.workers, _REMOTE_BATCHES_AT_ONCE) if is_remote else self.workers

        def origins_of(number: int) -> list[Origin]:
            if number >= mixture.total:
                return []
            corpus, number_in_corpus = mixture.locate(number)
            pieces = readings[corpus].write(number_in_corpus, Batch.padding(1, self._packing.length), 0)
            return self._origins(corpus, pieces)

        def load(end: int, numbers: Sequence[int]) -> BatchWithState:
            batch = Batch.padding(len(numbers), self._packing.length)

            def write(row: int) -> None:
                if numbers[row] < mixture.total:
                    corpus, number_in_corpus = mixture.locate(numbers[row])
                    readings[corpus].write(number_in_corpus, batch, row)

            if is_remote:
                storage.each(write, range(len(numbers)))
            else:
                for row in range(len(numbers)):
                    write(row)
            done = min(end, mixture.total)
            state = lasting | {"rows": done, "passes": self.epochs, "before": before}
            ended = end - shard.total >= mixture.total
            read = list(zip(readings, mixture.counts(done), strict=True))
            tokens = [reading.tokens(count) - reading.tokens(reading.start.given) for reading, count in read]
            metrics = usage_metrics(self._names, tokens, [reading.epochs(count) for reading, count in read])
            return BatchWithState(
                batch,
                state,
                metrics,
                ended,
                lambda: [reading.position(count) for reading, count in read],
                lambda: list(map(origins_of, numbers)),
            )

        yield from grain_ops.host_batches(shard, first, load, workers)

    def state_at(self, positions: Sequence[State | None], rows: int) -> State:
        starts = [self._start_at(slot, position) for slot, position in enumerate(positions)]
        given = [start.given for start in starts]
        saved = [start.saved() for start in starts]
        return {"rows": sum(given), "passes": self.epochs, "before": given, "starts": saved}

    def _origins(self, corpus: int, pieces: Sequence[Piece]) -> list[Origin]:
        name = self._names[corpus]
        origins = []
        for piece, targets in zip(pieces, self._sequences[corpus].targets_of(pieces), strict=True):
            file, after = self.find_record(name, piece) if self.find_record else (None, None)
            origins.append(Origin(name, targets, file, after))
        return origins

    def _start_at(self, slot: int, position: State | None) -> _Start:
        if position is None:
            return _Start(slot)
        start = _Start(*position["start"])
        if position["length"] == self._packing.length:
            return start
        if self.finishes_epochs:
            return _at_another_length(position)
        epochs = start.given / position["sequences"]
        return _Start(start.slot, start.shuffles + math.ceil(epochs), start.epochs + epochs)

    def _mixture(self, epochs: int, before: Sequence[int], readings: Sequence[_Reading]) -> Interleaving:
        limits = [reading.limit(epochs) for reading in readings]
        return Interleaving(self.weights, limits if epochs else None, before)
