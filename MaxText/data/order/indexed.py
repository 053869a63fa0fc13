"""Batches from tokens with random access. Batch n is a function of the seed and n, so the state is tiny."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from MaxText.data.ahead import map_ahead
from MaxText.data.batch import Batch, BatchWithState, HostShard, State
from MaxText.data.order.mixing import Interleaving
from MaxText.data.order.packing import TokenRows
from MaxText.data.order.permutation import hash_seed, shuffled
from MaxText.data.usage import usage_metrics

_FORMAT = 1


@dataclasses.dataclass
class IndexedSource:
    rows: Mapping[str, TokenRows]  # By the name of their source.
    weights: Sequence[float]  # In rows.
    seed: int | None  # None keeps the order.
    passes: int  # 0 repeats for ever.
    workers: int = 0

    def __post_init__(self) -> None:
        self._rows = list(self.rows.values())
        self._packing = self._rows[0].packing
        self.packed = self._packing.packing and self._packing.masked

    def batches(self, share: HostShard, states: Sequence[State] = ()) -> Iterator[BatchWithState]:
        state: State = {"rows": 0, "passes": self.passes, "before": []} | (states[0] if states else {})
        start, before, turns = state["rows"], state["before"], self._turns(self.passes, state["before"])
        # Another num_epoch changes when sources drop out, so the turns go on from the rows that each has given.
        given = self._turns(state["passes"], before).counts(start)
        if start > turns.total or given != turns.counts(start):
            before, turns = given, self._turns(self.passes, given)

        def deliver(first: int) -> BatchWithState:
            batch = Batch.padding(len(share.rows), self._packing.length)
            for place, row in enumerate(share.rows):
                if first + row < turns.total:
                    self._write(*turns.locate(first + row), batch, place)
            done = min(first + share.total, turns.total)
            counts = list(zip(self._rows, turns.counts(done), strict=True))
            tokens = [self._targets(rows, count) for rows, count in counts]
            metrics = usage_metrics(list(self.rows), tokens, [count / len(rows) for rows, count in counts])
            return BatchWithState(
                batch, {"format": _FORMAT, "rows": done, "passes": self.passes, "before": before}, metrics
            )

        # The caller is a thread already, and one more would only wait for the interpreter's lock.
        with ThreadPoolExecutor(self.workers, "rows") if self.workers > 1 else contextlib.nullcontext() as pool:
            yield from map_ahead(deliver, itertools.count(start, share.total), pool, self.workers)

    def _turns(self, passes: int, before: Sequence[int]) -> Interleaving:
        return Interleaving(self.weights, [passes * len(rows) for rows in self._rows] if passes else None, before)

    def _write(self, source: int, number: int, batch: Batch, place: int) -> None:
        rows = self._rows[source]
        turn, index = divmod(number, len(rows))
        full = len(rows) - (self._packing.packing and rows.targets % self._packing.length > 0)
        if self.seed is not None and index < full:  # A padded last row stays last, which keeps the counts exact.
            index = shuffled(index, full, hash_seed(self.seed, source, turn))
        rows.write(index, batch, place)

    def _targets(self, rows: TokenRows, count: int) -> float:
        """In the first `count` rows. Without packing, a part of a pass is counted by its mean row."""
        turns, rest = divmod(count, len(rows))
        return turns * rows.targets + rest * (
            self._packing.length if self._packing.packing else rows.targets / len(rows)
        )
