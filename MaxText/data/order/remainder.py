"""What is left of an epoch when the length changes, packed anew, so that no token comes again before the epoch ends.

The sequences that have been served leave holes in the corpus. What lies between the holes stays in its order, so a
longer sequence gets as much of a document as is left in one piece.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from MaxText.data.formats.records import TokenShard
from MaxText.data.order.packing import PackedSequences, Packing, Sequences
from MaxText.data.order.whole import PairSequences, WholeSequences


def repacked(sequences: Sequences, length: int, served: np.ndarray | None = None) -> Sequences:
    """Returns the same tokens in rows of this length, without the `served` ones, a bool for each sequence."""
    packing = dataclasses.replace(sequences.packing, length=length)
    if isinstance(sequences, WholeSequences):
        shard = sequences.shard
        if served is not None:
            bounds = np.asarray(shard.bounds[:])
            is_kept = shard.sizes(bounds) > 0
            is_kept[sequences.documents_of(served)] = False
            shard = _keeping(shard, bounds, is_kept)
        if isinstance(sequences, PairSequences):
            return PairSequences(shard, dataclasses.replace(packing, length=length // 2))
        return WholeSequences(shard, packing)

    assert isinstance(sequences, PackedSequences)
    shards = sequences.shards if served is None else _unserved(sequences, served)
    return PackedSequences(shards, packing, vocab_size=sequences.vocab_size)


def _unserved(sequences: PackedSequences, served: np.ndarray) -> list[TokenShard]:
    packing = sequences.packing
    edges = np.flatnonzero(np.diff(served, prepend=False, append=False)) * packing.units_per_sequence
    # Where documents are joined, a sequence's first unit is only an input.
    starts = edges[::2] + packing.overlap * (edges[::2] > 0)
    stops = edges[1::2]
    shards = []
    units_before = 0
    for shard in sequences.shards:
        bounds = np.asarray(shard.bounds[:])
        sizes = shard.sizes(bounds)
        unit_bounds = units_before + np.concatenate([[0], packing.units(sizes).cumsum()])
        own = slice(np.searchsorted(stops, units_before), np.searchsorted(starts, unit_bounds[-1]))
        # The token before a part's first target stays with that part, as its input.
        hole_starts = _token_places(starts[own], unit_bounds, bounds, packing, after_input=True)
        hole_stops = _token_places(stops[own], unit_bounds, bounds, packing, after_input=False)
        units_before = int(unit_bounds[-1])

        cut = functools.reduce(np.union1d, [bounds, hole_starts, hole_stops])
        is_in_hole = np.searchsorted(hole_starts, cut[:-1], "right") > np.searchsorted(hole_stops, cut[:-1], "right")
        is_kept = ~is_in_hole & (sizes[np.searchsorted(bounds, cut[:-1], "right") - 1] > 0)
        if packing.joined:
            shard = shard._replace(loss_mask=_WithoutLossAt(hole_stops, shard.loss_mask))
        shards.append(_keeping(shard, cut, is_kept))
    return shards


def _token_places(
    units: np.ndarray, unit_bounds: np.ndarray, bounds: np.ndarray, packing: Packing, after_input: bool
) -> np.ndarray:
    """Returns where each of these units begins among a shard's tokens: at its first input, or at its first target."""
    units = np.clip(units, unit_bounds[0], unit_bounds[-1])
    documents = np.searchsorted(unit_bounds, units, "right") - 1
    offsets = (units - unit_bounds[documents]) * (1 if packing.packing else packing.length)
    return bounds[documents] + offsets + (after_input and not packing.joined) * (offsets > 0)


def _keeping(shard: TokenShard, bounds: np.ndarray, is_kept: np.ndarray) -> TokenShard:
    """Returns a shard with these documents, of which only some count. An empty one shares its place with the next."""
    is_kept = np.append(is_kept, False)
    return shard._replace(bounds=bounds, keeps=lambda starts: is_kept[np.searchsorted(bounds, starts, "right") - 1])


@dataclasses.dataclass(frozen=True)
class _WithoutLossAt:
    """A loss mask that leaves out tokens which have been targets already. Each of them begins a document."""

    places: np.ndarray  # Ascending.
    mask: Any

    def __getitem__(self, span: slice) -> np.ndarray:
        values = np.ones(span.stop - span.start, bool) if self.mask is None else np.array(self.mask[span])
        index = np.searchsorted(self.places, span.start)
        if index < len(self.places) and self.places[index] == span.start:
            values[0] = False
        return values
