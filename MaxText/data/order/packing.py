"""Packs documents into sequences of a fixed length, any of which can be read without those before it.

The documents are laid end to end and counted in *units*. Sequence n is then simply the n-th run of units:

    Packing                    A unit is                     Documents ABC and defgh, at length 4 (inputs > targets)
    segments (the default)     a target                      AB|de > BC|ef    fg.. > gh..
    joined documents           a token                       ABCd > BCde      efg. > fgh.
    none                       a sequence of one document    AB.. > BC..      defg > efgh

So nothing is padded but the last sequence, each target is in exactly one sequence, and a long document mixes as well
as many short ones. An index of the units before every 64th document finds where a sequence begins.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from MaxText.data.batch import Batch
from MaxText.data.formats.records import TokenShard, check_ids
from MaxText.errors import Refusal

_GROUP = 64  # Documents for each entry of the index.
_SCAN = _GROUP * 1024  # Documents that are read at a time to build the index.


@dataclasses.dataclass(frozen=True)
class Packing:
    """The rules by which documents become sequences."""

    length: int
    packing: bool = True  # A sequence may hold several documents.
    separate: bool = True  # Each of them is a segment of its own.
    truncated: bool = False  # A document ends after its first `length` targets.

    @functools.cached_property
    def joined(self) -> bool:
        """Whether documents run into each other, so that the end of one predicts the start of the next."""
        return self.packing and not self.separate

    @functools.cached_property
    def units_per_sequence(self) -> int:
        return self.length if self.packing else 1

    @functools.cached_property
    def overlap(self) -> int:
        """The units that a sequence shares with the next. Where they are tokens, its last target is the next input."""
        return 1 if self.joined else 0

    def targets(self, sizes: np.ndarray) -> np.ndarray:
        """Returns the number of targets in documents of these sizes."""
        if self.truncated:
            sizes = np.minimum(sizes, self.length + 1)
        return sizes if self.joined else sizes - np.sign(sizes)  # An empty document has none either.

    def units(self, sizes: np.ndarray) -> np.ndarray:
        """Returns the number of units in documents of these sizes."""
        targets = self.targets(sizes)
        return targets if self.packing else (targets + self.length - 1) // self.length

    def token_span(self, start: int, stop: int, first_unit: int, units: int) -> slice:
        """Returns the tokens that some units need, of a document whose tokens reach from `start` to `stop`."""
        if self.joined:
            return slice(start + first_unit, start + first_unit + units)
        if self.packing:
            return slice(start + first_unit, start + first_unit + units + 1)  # The targets, and the first one's input.
        start += first_unit * self.length
        return slice(start, min(start + self.length + 1, stop))


class _Group(NamedTuple):
    """The documents between two entries of the index."""

    shard_index: int
    first_document: int  # Its number in the shard.
    token_bounds: list[int]  # Where each document begins among the shard's tokens, and where the last ends.
    unit_bounds: Sequence[int]  # The same among all units.


class Piece(NamedTuple):
    """The part of one document that is in one sequence."""

    document: int  # Its number in its shard.
    tokens: np.ndarray  # [size]
    loss_mask: np.ndarray | None  # [size]
    shard: int = 0
    start: int = 0  # The place of its first token in that shard.


class Sequences(Protocol):
    """Sequences that can be read by their numbers."""

    packing: Packing
    documents: int
    tokens: int
    targets: int
    is_remote: bool
    is_full: bool  # Whether none but the last has padding.

    def __len__(self) -> int: ...

    def write(self, number: int, batch: Batch, row: int) -> list[Piece]:
        """Writes sequence `number` into a row of the batch that is still padding. Returns what it is made of."""

    def targets_of(self, pieces: Sequence[Piece]) -> list[int]:
        """Returns how many of a sequence's targets each of its pieces has."""


class PackedSequences:
    """The sequences that some shards of documents make, in order."""

    def __init__(
        self,
        shards: Sequence[TokenShard],
        packing: Packing,
        skip: int = 0,
        vocab_size: int = 0,
        scan: Callable[..., Iterable[Any]] = map,
    ) -> None:
        """The first `skip` units are left out. With a `vocab_size`, the ids are checked as they are read.

        `scan` works as `map` does, and may share out the reading of the documents' bounds.
        """
        self.packing = packing
        self.documents = 0
        self.tokens = 0
        self.targets = 0
        self.shards = shards
        self._skip = skip
        self.vocab_size = vocab_size

        self.is_full = packing.packing
        self.is_remote = any(shard.is_remote for shard in shards)

        groups = [-(-(len(shard.bounds) - 1) // _GROUP) for shard in shards]
        self._first_groups = [0, *itertools.accumulate(groups[:-1])]  # The number of each shard's first group.
        stretches = [(shard, first) for shard in shards for first in range(0, len(shard.bounds) - 1, _SCAN)]
        group_units = [np.zeros(1, np.int64)]
        for documents, tokens, targets, units in scan(self._scanned, stretches):
            self.documents += documents
            self.tokens += tokens
            self.targets += targets
            group_units.append(np.asarray(units, np.int64))
        # The index, [groups + 1]. Its memoryview gives Python's integers, which are much quicker to search and add.
        self._units_before = np.concatenate(group_units).cumsum().data
        self._total_units = self._units_before[-1]

        if packing.joined:  # The very first token is no target.
            self.targets = max(self.targets - 1, 0)
        units = max(self._total_units - skip - packing.overlap, 0)
        self._count = -(-units // packing.units_per_sequence)

    def __len__(self) -> int:
        return self._count

    def _scanned(self, stretch: tuple[TokenShard, int]) -> tuple[int, int, int, list[int]]:
        """Returns the documents, tokens and targets in a stretch of a shard, and the units in each of its groups."""
        shard, first = stretch
        sizes = shard.sizes(shard.bounds[first : first + _SCAN + 1])
        units = np.add.reduceat(self.packing.units(sizes), np.arange(0, len(sizes), _GROUP))
        return int(np.count_nonzero(sizes)), int(sizes.sum()), int(self.packing.targets(sizes).sum()), units.tolist()

    def write(self, number: int, batch: Batch, row: int) -> list[Piece]:
        """Writes sequence `number` into a row of the batch that is still padding. Returns what it is made of."""
        pieces = self._pieces(number)
        write_segments([_concatenated(pieces)] if self.packing.joined else pieces, [array[row] for array in batch])
        return pieces

    def targets_of(self, pieces: Sequence[Piece]) -> list[int]:
        """Returns how many of a sequence's targets each of its pieces has. A segment's first token is none."""
        if self.packing.joined:
            return [len(pieces[0].tokens) - 1] + [len(piece.tokens) for piece in pieces[1:]]
        return [len(piece.tokens) - 1 for piece in pieces]

    def _pieces(self, number: int) -> list[Piece]:
        """Returns the pieces of documents that make up a sequence."""
        packing = self.packing
        unit = self._skip + number * packing.units_per_sequence
        end = min(unit + packing.units_per_sequence + packing.overlap, self._total_units)
        pieces: list[Piece] = []
        checked = 0
        while unit < end:
            shard_index, first_document, token_bounds, unit_bounds = self._group_with(unit)
            shard = self.shards[shard_index]
            spans = []
            end_in_group = min(end, unit_bounds[-1])
            while unit < end_in_group:
                # The piece reaches from `unit` to the end of the document that has it, or else of the sequence.
                index = bisect.bisect_right(unit_bounds, unit) - 1
                units = min(unit_bounds[index + 1], end) - unit
                span = packing.token_span(
                    token_bounds[index], token_bounds[index + 1], unit - unit_bounds[index], units
                )
                loss_mask = None if shard.loss_mask is None else shard.loss_mask[span]
                pieces.append(Piece(first_document + index, shard.tokens[span], loss_mask, shard_index, span.start))
                spans.append(span)
                unit += units
            if shard.verify:
                shard.verify(spans[0].start, spans[-1].stop)
            if self.vocab_size:
                self._check(pieces[checked:], shard)
                checked = len(pieces)
        return pieces

    def _check(self, pieces: Sequence[Piece], shard: TokenShard) -> None:
        """Checks the ids of all the pieces at once, as a call for each would take longer than reading them."""
        try:
            check_ids(np.concatenate([piece.tokens for piece in pieces]), self.vocab_size, shard.name)
        except Refusal:
            for piece in pieces:
                check_ids(piece.tokens, self.vocab_size, f"{shard.name}, document {piece.document + 1}")

    def _group_with(self, unit: int) -> _Group:
        """Returns the group of documents that has a unit."""
        group = bisect.bisect_right(self._units_before, unit) - 1
        shard_index = bisect.bisect_right(self._first_groups, group) - 1
        shard = self.shards[shard_index]
        if shard.watch:
            shard.watch()
        first_document = (group - self._first_groups[shard_index]) * _GROUP
        bounds = shard.bounds[first_document : first_document + _GROUP + 1]
        units = np.empty(len(bounds), np.int64)
        units[0] = self._units_before[group]
        units[1:] = self.packing.units(shard.sizes(bounds))
        return _Group(shard_index, first_document, bounds.tolist(), np.add.accumulate(units).tolist())


def write_segments(segments: Sequence[Piece], arrays: Sequence[np.ndarray]) -> None:
    """Writes segments into the arrays of one sequence, each [length], which are still padding."""
    inputs, targets, positions, segment_ids, loss_weights = arrays
    counting = _counting(len(inputs))
    # A segment of n tokens fills n - 1 slots: all but its last token are inputs, all but its first are targets.
    loss_weights.fill(1)
    start = 0
    for segment_id, (_, tokens, loss_mask, _, _) in enumerate(segments, 1):
        size = len(tokens) - 1
        slots = slice(start, start + size)
        inputs[slots] = tokens[:-1]
        targets[slots] = tokens[1:]
        positions[slots] = counting[:size]
        segment_ids[slots] = segment_id
        if loss_mask is not None:
            loss_weights[slots] = loss_mask[1:]
        start += size
    if start < len(loss_weights):
        loss_weights[start:] = 0


@functools.cache
def _counting(length: int) -> np.ndarray:
    return np.arange(length, dtype=np.int32)


def _concatenated(pieces: Sequence[Piece]) -> Piece:
    tokens = np.concatenate([piece.tokens for piece in pieces])
    if all(piece.loss_mask is None for piece in pieces):
        return Piece(pieces[0].document, tokens, None)
    masks = [np.ones(len(piece.tokens), bool) if piece.loss_mask is None else piece.loss_mask for piece in pieces]
    return Piece(pieces[0].document, tokens, np.concatenate(masks))
