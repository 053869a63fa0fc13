"""One fixed batch of random tokens, for timing and for tests. Its loss falls by memorisation."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from MaxText.data.batch import Batch, BatchWithState, HostShard, State


@dataclasses.dataclass
class SyntheticSource:
    vocab_size: int
    length: int
    seed: int
    once: bool = False
    packed: bool = False

    def batches(self, share: HostShard, states: Sequence[State] = ()) -> Iterator[BatchWithState]:
        generators = (np.random.default_rng([self.seed, self.once, row]) for row in share.rows)
        tokens = np.stack([rng.integers(self.vocab_size, size=self.length + 1, dtype=np.int32) for rng in generators])
        ones = np.ones((len(tokens), self.length), np.int32)
        batch = Batch(tokens[:, :-1], tokens[:, 1:], ones.cumsum(1, np.int32) - 1, ones, ones.astype(np.float32))
        yield BatchWithState(batch, {}, {})
        yield from itertools.repeat(BatchWithState(Batch.padding(*ones.shape) if self.once else batch, {}, {}))
