"""Preference pairs that are held in memory, and their batches."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from MaxText.data import grain_ops, usage
from MaxText.data.batch import Batch, Batches, BatchWithState, HostShard, Source, State
from MaxText.data.corpus.corpus import Corpus
from MaxText.data.permutation import hash_seed, shuffled
from MaxText.errors import Refusal

_FORMAT = 1


class Pair(NamedTuple):
    """The ids of a preferred and of a rejected answer. Both begin with the same prompt."""

    chosen: np.ndarray
    rejected: np.ndarray
    prompt_length: int


def pairs_of(corpus: Corpus) -> Iterator[tuple[str, Pair]]:
    """Yields each pair of a corpus of plain texts in file order, after its place."""
    assert corpus.reader is not None
    for place, cells in corpus.records():
        try:
            documents = corpus.reader.documents(corpus.columns, cells, is_columnar=False)
        except Refusal as refusal:
            raise Refusal(f"{place}{refusal}") from None
        if documents:
            (chosen, has_loss), (rejected, _) = documents
            assert has_loss is not None
            yield place, Pair(chosen, rejected, prompt_length=len(has_loss) - int(has_loss.sum()))


def hold_out(pairs: Sequence[Pair], fraction: float, seed: int) -> tuple[list[Pair], list[Pair]]:
    """Returns the pairs to train on and those to evaluate. A pair's number decides its side."""
    training = []
    evaluation = []
    for number, pair in enumerate(pairs):
        if hash_seed(seed, number) < fraction * 2**64:
            evaluation.append(pair)
        else:
            training.append(pair)
    return training, evaluation


def digest(pairs: Sequence[Pair]) -> str:
    """Returns a hash of the pairs' tokens."""
    hasher = xxhash.xxh3_128()
    for pair in pairs:
        hasher.update(np.concatenate([[pair.prompt_length, len(pair.chosen)], pair.chosen, pair.rejected]).tobytes())
    return hasher.hexdigest()


@dataclasses.dataclass
class PairSource(Source):
    """Batches of pairs that are held in memory, [rows, 2 * length]: the chosen sequence, then the rejected one.

    Its state has `pairs`, the number of pairs read.
    """

    pairs: Sequence[Pair]
    length: int  # Of one sequence.
    seed: int | None  # None keeps the order.
    epochs: int  # 0 repeats for ever.

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        start = states[0]["pairs"] if states else 0
        total = max(self.epochs * len(self.pairs), start) if self.epochs else 2**63

        def load(end: int, numbers: Sequence[int]) -> BatchWithState:
            batch = Batch.padding(len(numbers), 2 * self.length)
            for row, number in enumerate(numbers):
                if number < total:
                    pair = self._shuffled(number)
                    _write(pair.chosen, pair.prompt_length, batch, row, start=0)
                    _write(pair.rejected, pair.prompt_length, batch, row, start=self.length)
            done = min(end, total)
            ended = end - shard.total >= total
            return BatchWithState(
                batch, {"format": _FORMAT, "pairs": done}, {usage.EPOCHS: done / len(self.pairs)}, ended
            )

        yield from grain_ops.host_batches(shard, start, load)

    def _shuffled(self, number: int) -> Pair:
        epoch, index = divmod(number, len(self.pairs))
        key = None if self.seed is None else hash_seed(self.seed, epoch)
        return self.pairs[shuffled(index, len(self.pairs), key)]


def _write(ids: np.ndarray, prompt_length: int, batch: Batch, row: int, start: int) -> None:
    """Writes one sequence into a row, from column `start` on. Only the answer's tokens have a loss."""
    positions = np.arange(len(ids) - 1)
    columns = slice(start, start + len(positions))
    batch.inputs[row, columns] = ids[:-1]
    batch.targets[row, columns] = ids[1:]
    batch.positions[row, columns] = positions
    batch.segment_ids[row, columns] = 1
    batch.loss_weights[row, columns] = positions + 1 >= prompt_length
