"""Random tokens, for timing and for tests."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from MaxText.data.batch import Batch, Batches, BatchWithState, HostShard, Source, State


@dataclasses.dataclass
class SyntheticSource(Source):
    """One fixed batch of random tokens, again and again. Its loss falls by memorisation."""

    vocab_size: int
    length: int
    seed: int
    once: bool = False  # For evaluation: other tokens than training's, and the data ends after one batch.

    reads_files = False

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        tokens = np.stack([self._tokens(row) for row in shard.rows])  # [rows, length + 1]
        shape = (len(shard.rows), self.length)
        batch = Batch(
            inputs=tokens[:, :-1],
            targets=tokens[:, 1:],
            positions=np.tile(np.arange(self.length, dtype=np.int32), (len(shard.rows), 1)),
            segment_ids=np.ones(shape, np.int32),
            loss_weights=np.ones(shape, np.float32),
        )
        yield BatchWithState(batch, {}, {})
        while True:
            yield BatchWithState(Batch.padding(*shape) if self.once else batch, {}, {}, ended=self.once)

    def _tokens(self, row: int) -> np.ndarray:
        generator = np.random.default_rng([self.seed, self.once, row])
        return generator.integers(self.vocab_size, size=self.length + 1, dtype=np.int32)
