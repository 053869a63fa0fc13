"""Batches of preference pairs, held in memory. A row has the chosen sequence, then the rejected one, each padded."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from MaxText.data.batch import Batch, BatchWithState, HostShard, State
from MaxText.data.order.permutation import hash_seed, shuffled

_FORMAT = 1


class Pair(NamedTuple):
    chosen: np.ndarray  # Both begin with the prompt.
    rejected: np.ndarray
    prompt_length: int


@dataclasses.dataclass
class PairSource:
    pairs: Sequence[Pair]
    length: int  # Of one sequence.
    seed: int | None  # None keeps the order.
    passes: int  # 0 repeats for ever.
    packed: bool = False

    def batches(self, share: HostShard, states: Sequence[State] = ()) -> Iterator[BatchWithState]:
        start, count = states[0]["pairs"] if states else 0, len(self.pairs)
        end = max(self.passes * count, start) if self.passes else 2**63
        for first in itertools.count(start, share.total):
            batch = Batch.padding(len(share.rows), 2 * self.length)
            for place, row in enumerate(share.rows):
                if first + row < end:
                    turn, index = divmod(first + row, count)
                    key = None if self.seed is None else hash_seed(self.seed, turn)
                    self._write(self.pairs[shuffled(index, count, key)], Batch(*(array[place] for array in batch)))
            done = min(first + share.total, end)
            yield BatchWithState(batch, {"format": _FORMAT, "pairs": done}, {"data/passes": done / count})

    def _write(self, pair: Pair, row: Batch) -> None:
        for start, ids in ((0, pair.chosen), (self.length, pair.rejected)):
            positions = np.arange(len(ids) - 1)
            values = ids[:-1], ids[1:], positions, 1, positions + 1 >= pair.prompt_length
            for array, value in zip(row, values, strict=True):
                array[start : start + len(positions)] = value
