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
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from MaxText.data.batch import Batch
from MaxText.errors import Refusal

_GROUP = 64  # Documents for each entry of the index.
_SCAN = _GROUP * 1024  # Documents that are read at a time to build the index.


class TokenShard(NamedTuple):
    """Documents laid end to end. The arrays need only a length and slices, so they may lie in a file."""

    tokens: Any  # Integers, [tokens].
    bounds: Any  # int64 [documents + 1]: the place of each document's first token, and the end of the last.
    loss_mask: Any = None  # bool [tokens], true where a token has a loss as a target. None: all have.
    name: str = ""  # For messages.
    keeps: Callable[[np.ndarray], np.ndarray] | None = None  # From documents' first places to whether each counts.

    def sizes(self, bounds: np.ndarray) -> np.ndarray:
        """Returns the sizes of the documents between some of the bounds. One that does not count has size 0."""
        sizes = bounds[1:] - bounds[:-1]
        return np.where(self.keeps(bounds[:-1]), sizes, 0) if self.keeps else sizes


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

    @property
    def has_segments(self) -> bool:
        """Whether a sequence may have more than one segment."""
        return self.packing and self.separate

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
        return sizes if self.joined else np.maximum(sizes - 1, 0)

    def units(self, sizes: np.ndarray) -> np.ndarray:
        """Returns the number of units in documents of these sizes."""
        targets = self.targets(sizes)
        return targets if self.packing else (targets + self.length - 1) // self.length

    def token_range(self, size: int, first_unit: int, units: int) -> tuple[int, int]:
        """Returns where some units of a document begin and end among its `size` tokens."""
        if self.joined:
            return first_unit, first_unit + units
        if self.packing:
            return first_unit, first_unit + units + 1  # The targets, and the input of the first.
        start = first_unit * self.length
        return start, min(start + self.length + 1, size)


class _Piece(NamedTuple):
    """The part of one document that is in one sequence."""

    document: int  # Its number in its shard.
    tokens: np.ndarray  # [size]
    loss_mask: np.ndarray | None  # [size]


class PackedSequences:
    """The sequences that some shards of documents make, in order."""

    def __init__(self, shards: Sequence[TokenShard], packing: Packing, skip: int = 0, vocab_size: int = 0) -> None:
        """The first `skip` units are left out. With a `vocab_size`, the ids are checked as they are read."""
        self.packing = packing
        self.documents = 0
        self.tokens = 0
        self.targets = 0
        self._shards = shards
        self._skip = skip
        self._vocab_size = vocab_size
        self._positions = np.arange(packing.length, dtype=np.int32)

        self._first_groups: list[int] = []  # The number of each shard's first group of documents.
        group_units = [np.zeros(1, np.int64)]
        groups = 0
        for shard in shards:
            self._first_groups.append(groups)
            for first in range(0, len(shard.bounds) - 1, _SCAN):
                sizes = shard.sizes(shard.bounds[first : first + _SCAN + 1])
                group_units.append(np.add.reduceat(packing.units(sizes), np.arange(0, len(sizes), _GROUP)))
                groups += len(group_units[-1])
                self.documents += int(np.count_nonzero(sizes))
                self.tokens += int(sizes.sum())
                self.targets += int(packing.targets(sizes).sum())
        self._units_before = np.concatenate(group_units).cumsum()  # [groups + 1]
        self._total_units = int(self._units_before[-1])

        if packing.joined:  # The very first token is no target.
            self.targets = max(self.targets - 1, 0)
        units = max(self._total_units - skip - packing.overlap, 0)
        self._count = -(-units // packing.units_per_sequence)

    def __len__(self) -> int:
        return self._count

    def write(self, number: int, batch: Batch, row: int) -> list[tuple[int, int]]:
        """Writes sequence `number` into a row of the batch that is still padding.

        Returns, for each document in it, the document's number in its shard and how many of the targets are its own.
        """
        pieces = list(self._pieces(number))
        if self.packing.joined:
            self._write_segment(_concatenated(pieces), batch, row, column=0, segment_id=1)
            first = pieces[0]
            return [(first.document, len(first.tokens) - 1)] + [(x.document, len(x.tokens)) for x in pieces[1:]]
        column = 0
        for segment_id, piece in enumerate(pieces, 1):
            column = self._write_segment(piece, batch, row, column, segment_id)
        return [(piece.document, len(piece.tokens) - 1) for piece in pieces]

    def _write_segment(self, piece: _Piece, batch: Batch, row: int, column: int, segment_id: int) -> int:
        """Writes n tokens as n - 1 pairs of input and target, from `column` on. Returns the column after them."""
        count = len(piece.tokens) - 1
        slots = (row, slice(column, column + count))
        batch.inputs[slots] = piece.tokens[:-1]
        batch.targets[slots] = piece.tokens[1:]
        batch.positions[slots] = self._positions[:count]
        batch.segment_ids[slots] = segment_id
        batch.loss_weights[slots] = 1.0 if piece.loss_mask is None else piece.loss_mask[1:]
        return column + count

    def _pieces(self, number: int) -> Iterator[_Piece]:
        """Yields the pieces of documents that make up a sequence."""
        packing = self.packing
        unit = self._skip + number * packing.units_per_sequence
        end = min(unit + packing.units_per_sequence + packing.overlap, self._total_units)
        while unit < end:
            group = int(self._units_before.searchsorted(unit, "right")) - 1
            shard, first_document = self._locate(group)
            bounds = shard.bounds[first_document : first_document + _GROUP + 1]  # [documents + 1]
            # The unit after each document of the group.
            ends = (packing.units(shard.sizes(bounds)).cumsum() + self._units_before[group]).tolist()
            while unit < min(end, ends[-1]):
                index = bisect.bisect_right(ends, unit)
                document_start = ends[index - 1] if index else int(self._units_before[group])
                units = min(ends[index], end) - unit
                first_token, end_token = bounds[index : index + 2].tolist()
                start, stop = packing.token_range(end_token - first_token, unit - document_start, units)
                yield self._read(shard, first_document + index, slice(first_token + start, first_token + stop))
                unit += units

    def _locate(self, group: int) -> tuple[TokenShard, int]:
        """Returns the shard of a group, and the number there of the group's first document."""
        index = bisect.bisect_right(self._first_groups, group) - 1
        return self._shards[index], (group - self._first_groups[index]) * _GROUP

    def _read(self, shard: TokenShard, document: int, span: slice) -> _Piece:
        tokens = shard.tokens[span]
        if self._vocab_size:
            check_ids(tokens, self._vocab_size, f"{shard.name}, document {document + 1}")
        return _Piece(document, tokens, None if shard.loss_mask is None else shard.loss_mask[span])


def _concatenated(pieces: Sequence[_Piece]) -> _Piece:
    tokens = np.concatenate([piece.tokens for piece in pieces])
    if all(piece.loss_mask is None for piece in pieces):
        return _Piece(pieces[0].document, tokens, None)
    masks = [np.ones(len(piece.tokens), bool) if piece.loss_mask is None else piece.loss_mask for piece in pieces]
    return _Piece(pieces[0].document, tokens, np.concatenate(masks))


def check_ids(ids: np.ndarray, vocab_size: int, place: str) -> None:
    """Refuses an id that is out of range, which a gather in JAX would take without a word."""
    if not len(ids):
        return
    if ids.min() < 0:
        raise Refusal(f"{place} has the token id {ids.min()}, but vocab_size={vocab_size}. Ids cannot be negative.")
    if (largest := int(ids.max())) >= vocab_size:
        advice = f"Set vocab_size={largest + 1} or more."
        raise Refusal(f"{place} has the token id {largest}, but vocab_size={vocab_size}. {advice}")
