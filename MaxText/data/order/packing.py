"""Cuts documents into rows, with random access.

Rows are cut from the list of all targets, not of all tokens. Every slot of a row is then a prediction, each target
is in exactly one row, and a long document mixes as well as many short ones.
"""

import bisect
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from MaxText.data.batch import Batch
from MaxText.errors import Refusal

_GROUP = 64  # Documents for each entry of the index that is kept in memory.
_SCAN = _GROUP * 1024


class Shard(NamedTuple):
    """`tokens` and `bounds` need only a length and slices."""

    tokens: Any
    bounds: Any  # The first token of each document, and the end of the last.
    name: str = ""
    keeps: Callable[[np.ndarray], np.ndarray] | None = None  # From first tokens' places to which documents count.


@dataclasses.dataclass(frozen=True)
class Packing:
    length: int
    packing: bool = True
    masked: bool = True
    truncated: bool = False

    @property
    def joined(self) -> bool:
        """Documents run into each other. A row then needs one unit more than it advances by."""
        return self.packing and not self.masked

    @property
    def units_per_row(self) -> int:
        return self.length if self.packing else 1

    def targets(self, size: Any) -> Any:
        """Of a document of `size` tokens, or of an array of such sizes."""
        if self.truncated:
            size = size - (size > self.length + 1) * (size - self.length - 1)
        return size if self.joined else size - (size > 0)

    def units(self, size: Any) -> Any:
        """What rows are counted off in: targets, or whole rows where each has one document."""
        return self.targets(size) if self.packing else -(-self.targets(size) // self.length)


class TokenRows:
    """The rows of some shards, in order, after their first `skip` units. The last row is padded."""

    def __init__(self, shards: Sequence[Shard], packing: Packing, skip: int = 0, vocab_size: int = 0) -> None:
        """A `vocab_size` has the ids checked as they are read."""
        self.packing, self._shards, self._skip, self._vocab_size = packing, shards, skip, vocab_size
        self.documents = self.tokens = self.targets = 0
        self._first_groups, counts, groups = [], [np.zeros(1, np.int64)], 0
        for shard in shards:
            self._first_groups.append(groups)
            for first in range(0, len(shard.bounds) - 1, _SCAN):
                sizes = _sizes(shard, shard.bounds[first : first + _SCAN + 1])
                counts.append(np.add.reduceat(packing.units(sizes), np.arange(0, len(sizes), _GROUP)))
                groups += len(counts[-1])
                self.documents += int(np.count_nonzero(sizes))
                self.tokens += int(sizes.sum())
                self.targets += int(packing.targets(sizes).sum())
        self._units_before = np.concatenate(counts).cumsum()
        self.targets = max(self.targets - packing.joined, 0)
        self._count = max(-(-(int(self._units_before[-1]) - skip - packing.joined) // packing.units_per_row), 0)
        self._positions = np.arange(packing.length, dtype=np.int32)

    def __len__(self) -> int:
        return self._count

    def write(self, row: int, batch: Batch, place: int) -> list[tuple[int, int]]:
        """Fills a padded row of `batch`. Returns its documents' numbers in their shards, each with its targets."""
        packing, filled, last, written = self.packing, 0, 0, list[tuple[int, int]]()
        inputs, targets, positions, segment_ids, weights = (array[place] for array in batch)
        spans = self._spans(self._skip + row * packing.units_per_row, packing.units_per_row + packing.joined)
        for shard, document, start, stop, offset, count in spans:
            if not packing.packing:
                offset *= packing.length
                count = min(packing.length, stop - start - 1 - offset)
            tokens = shard.tokens[start + offset : start + offset + count + (not packing.joined)]
            if self._vocab_size:
                check_ids(tokens, self._vocab_size, f"{shard.name}, document {document + 1}")
            if packing.joined and written:
                inputs[filled], inputs[filled + 1 : filled + count] = last, tokens[:-1]
                targets[filled : filled + count] = tokens
            else:
                count = len(tokens) - 1
                inputs[filled : filled + count], targets[filled : filled + count] = tokens[:-1], tokens[1:]
            written.append((document, count))
            if packing.joined:
                last = tokens[-1]
            else:
                positions[filled : filled + count] = self._positions[:count]
                segment_ids[filled : filled + count] = len(written)
            filled += count
        if packing.joined:
            positions[:filled], segment_ids[:filled] = self._positions[:filled], 1
        weights[:filled] = 1
        return written

    def _spans(self, unit: int, wanted: int) -> Iterator[tuple[Shard, int, int, int, int, int]]:
        """For each document with some of `wanted` units from `unit` on: its place and bounds, and which units."""
        while wanted and unit < self._units_before[-1]:
            group = int(self._units_before.searchsorted(unit, "right")) - 1
            number = bisect.bisect_right(self._first_groups, group) - 1
            shard, first = self._shards[number], (group - self._first_groups[number]) * _GROUP
            bounds = shard.bounds[first : first + _GROUP + 1]
            offset, starts = unit - int(self._units_before[group]), bounds.tolist()
            for index, units in enumerate(self.packing.units(_sizes(shard, bounds)).tolist()):
                if offset >= units:
                    offset -= units
                    continue
                count = min(units - offset, wanted)
                yield shard, first + index, starts[index], starts[index + 1], offset, count
                offset, unit, wanted = 0, unit + count, wanted - count
                if not wanted:
                    return


def check_ids(ids: np.ndarray, vocab_size: int, place: str) -> None:
    """A gather in JAX would take an id that is out of range without a word."""
    if len(ids) and (ids.max() >= vocab_size or ids.min() < 0):
        wrong = ids.min() if ids.min() < 0 else ids.max()
        advice = "Ids cannot be negative" if wrong < 0 else f"Set vocab_size={int(wrong) + 1} or more"
        raise Refusal(f"{place} has the token id {wrong}, but vocab_size={vocab_size}. {advice}.")


def _sizes(shard: Shard, bounds: np.ndarray) -> np.ndarray:
    sizes = bounds[1:] - bounds[:-1]
    return sizes * shard.keeps(bounds[:-1]) if shard.keeps else sizes
