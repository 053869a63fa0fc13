"""Batches from tokens with random access. Batch n is a function of the seed and n, so the state is tiny."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from MaxText.data import grain_ops
from MaxText.data.batch import Batch, Batches, BatchWithState, HostShard, Source, State
from MaxText.data.order.mixing import Interleaving
from MaxText.data.order.packing import PackedSequences
from MaxText.data.order.permutation import hash_seed, shuffled
from MaxText.data.usage import usage_metrics

_FORMAT = 1
_epoch_key = functools.lru_cache(1024)(hash_seed)  # It is the same for a whole epoch of a corpus.


@dataclasses.dataclass
class IndexedSource(Source):
    """A mixture of corpora whose packed sequences can be read by number, each shuffled anew in every epoch.

    Its state has `rows`, the number of sequences read; `passes`, the `num_epoch` that they were read with; and
    `before`, what each corpus had given when `num_epoch` last changed.
    """

    corpora: Mapping[str, PackedSequences]  # By name.
    weights: Sequence[float]  # Of each corpus, in sequences.
    seed: int | None  # None keeps the order.
    epochs: int  # 0 repeats for ever.
    workers: int = 0

    def __post_init__(self) -> None:
        self._names = list(self.corpora)
        self._sequences = list(self.corpora.values())
        self._packing = self._sequences[0].packing
        self.packed = self._packing.has_segments

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        saved: State = {"rows": 0, "passes": self.epochs, "before": []} | (states[0] if states else {})
        start = saved["rows"]
        before = saved["before"]
        mixture = self._mixture(self.epochs, before)
        # Another num_epoch changes when corpora drop out, so the mixture goes on from what each has given.
        given = self._mixture(saved["passes"], before).counts(start)
        if start > mixture.total or given != mixture.counts(start):
            before = given
            mixture = self._mixture(self.epochs, before)

        def load(end: int, numbers: Sequence[int]) -> BatchWithState:
            batch = Batch.padding(len(numbers), self._packing.length)
            for row, number in enumerate(numbers):
                if number < mixture.total:
                    corpus, number_in_corpus = mixture.locate(number)
                    self._sequences[corpus].write(self._shuffled(corpus, number_in_corpus), batch, row)
            done = min(end, mixture.total)
            state = {"format": _FORMAT, "rows": done, "passes": self.epochs, "before": before}
            ended = end - shard.total >= mixture.total
            return BatchWithState(batch, state, self._metrics(mixture.counts(done)), ended)

        yield from grain_ops.host_batches(shard, start, load, self.workers)

    def _mixture(self, epochs: int, before: Sequence[int]) -> Interleaving:
        limits = [epochs * len(sequences) for sequences in self._sequences] if epochs else None
        return Interleaving(self.weights, limits, before)

    def _shuffled(self, corpus: int, number: int) -> int:
        """Returns which of a corpus's sequences is the `number`-th that it gives, counted over all epochs."""
        sequences = self._sequences[corpus]
        epoch, index = divmod(number, len(sequences))
        # A padded last sequence stays last, which keeps the count of tokens exact.
        last_is_padded = self._packing.packing and sequences.targets % self._packing.length > 0
        count = len(sequences) - 1 if last_is_padded else len(sequences)
        if self.seed is None or index >= count:
            return index
        return shuffled(index, count, _epoch_key(self.seed, corpus, epoch))

    def _metrics(self, counts: Sequence[int]) -> dict[str, float]:
        """Returns the metrics after `counts` sequences of each corpus."""
        tokens = []
        epochs = []
        for sequences, count in zip(self._sequences, counts, strict=True):
            # Without packing, a part of an epoch is counted by its mean sequence.
            per_sequence = self._packing.length if self._packing.packing else sequences.targets / len(sequences)
            whole_epochs, rest = divmod(count, len(sequences))
            tokens.append(whole_epochs * sequences.targets + rest * per_sequence)
            epochs.append(count / len(sequences))
        return usage_metrics(self._names, tokens, epochs)
