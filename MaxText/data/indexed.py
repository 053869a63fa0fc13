"""Batches from tokens with random access. Batch n is a function of the seed and n, so the state is one number.

Rows are cut from the list of all targets, not of all tokens. Every slot of a row is then a prediction, each target
is in exactly one row, and a long document mixes as well as many short ones.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import grain
import numpy as np

from MaxText import console
from MaxText.data.batch import Batch, Delivery, Share, State
from MaxText.errors import Refusal

_FORMAT = 1


class TokenRows:
    """The rows of a corpus, in file order. The last one is padded."""

    def __init__(self, documents: Iterable[np.ndarray], length: int, masked: bool) -> None:
        kept = [document for document in documents if len(document) > masked]
        if sum(map(len, kept)) < 2:
            raise Refusal("The data has no two tokens in a row to learn from. Check the files and the column.")
        self.tokens, self.length, self.packed = np.concatenate(kept), length, masked
        sizes = [len(document) - 1 for document in kept] if masked else [len(self.tokens) - 1]
        self._first_targets = np.cumsum([0, *sizes])

    def __len__(self) -> int:
        return -(-int(self._first_targets[-1]) // self.length)

    def __getitem__(self, row: int) -> Batch:
        slots = np.arange(row * self.length, min((row + 1) * self.length, self._first_targets[-1]))
        document = np.searchsorted(self._first_targets, slots, side="right") - 1
        index = slots + document  # Each earlier document has one token that is no target.
        positions = slots - np.maximum(self._first_targets[document], slots[0])
        values = self.tokens[index], self.tokens[index + 1], positions, document - document[0] + 1, 1
        batch = Batch.padding(1, self.length)
        for array, value in zip(batch, values, strict=True):
            array[0, : len(slots)] = value
        return batch


class IndexedSource:
    def __init__(self, rows: TokenRows, seed: int | None, passes: int, workers: int = 0) -> None:
        """`seed` None keeps the order; `passes` 0 repeats for ever."""
        self.packed, self._rows, self._passes, self._workers = rows.packed, rows, passes, workers
        ordered = grain.MapDataset.source(rows)
        self._dataset = (ordered if seed is None else ordered.shuffle(seed=seed)).repeat()

    def batches(self, share: Share, states: Sequence[State] = ()) -> Iterator[Delivery]:
        if states and states[0].get("format") != _FORMAT:
            raise Refusal("The checkpoint's data position does not belong to this kind of data. Use a new run_name.")
        start, count = states[0]["rows"] if states else 0, len(self._rows)
        end = self._passes * count or np.inf

        def deliver(index: int) -> Delivery:
            first = start + index * share.total
            rows = (self._row(first + row, end) for row in share.rows)
            done = int(min(first + share.total, max(end, start)))
            batch = Batch(*map(np.concatenate, zip(*rows, strict=True)))
            return Delivery(batch, {"format": _FORMAT, "rows": done}, {"data/passes": done / count})

        options = grain.ReadOptions(num_threads=self._workers, prefetch_buffer_size=self._workers)
        deliveries = grain.MapDataset.range(2**62).map(deliver).to_iter_dataset(options)
        for before, delivery in zip(itertools.count(start, share.total), deliveries):
            if not self._passes and (finished := delivery.state["rows"] // count) > before // count:
                console.say(f"data: pass {finished} is read; the next one begins")
            yield delivery

    def _row(self, index: int, end: float) -> Batch:
        return self._dataset[index] if index < end else Batch.padding(1, self._rows.length)
