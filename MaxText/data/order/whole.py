"""Sequences in which no conversation is split: packed side by side, or as the two halves of a preference pair."""

import bisect
import dataclasses
from collections.abc import Sequence

import numpy as np

from MaxText.data.batch import Batch
from MaxText.data.formats.records import TokenShard
from MaxText.data.order.packing import Packing, Piece, write_segments
from MaxText.errors import Refusal

# More would waste less, but move a document further from its neighbours where the order is to be kept.
_OPEN_SEQUENCES = 64


class WholeSequences:
    """The sequences of a shard's documents, each of which goes to the fullest open sequence that has room for it.

    One that is too long for a sequence is left out, or cut if `packing.truncated`. Those for which `may_split` is
    true, such as plain texts in a mixture, go on in further pieces instead.
    """

    is_full = False

    def __init__(self, shard: TokenShard, packing: Packing, may_split: np.ndarray | bool = False) -> None:
        self.packing = packing
        self.is_remote = shard.is_remote
        self.shard = shard
        bounds = np.asarray(shard.bounds[:])
        targets = np.maximum(shard.sizes(bounds) - 1, 0)
        self.tokens = int(shard.sizes(bounds).sum())
        self.longest = int(targets[~np.broadcast_to(may_split, len(targets))].max(initial=0))  # Of those kept whole.
        self.too_long, counts = self._pieces_per_document(targets, may_split)
        self.documents = int(np.count_nonzero(counts))

        # Each of these has an entry for each piece.
        self._document = np.repeat(np.arange(len(counts)), counts)
        nth = np.arange(len(self._document)) - np.repeat(np.cumsum(counts) - counts, counts)
        self._offset = nth * self._room  # In its document.
        self._first_token = bounds[self._document] + self._offset
        self._targets = np.minimum(targets[self._document] - self._offset, self._room)
        self.targets = int(self._targets.sum())

        sequence_of_piece = self._places()
        self._order = np.argsort(sequence_of_piece, kind="stable")
        self._bounds = np.concatenate([[0], np.bincount(sequence_of_piece).cumsum()])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def write(self, number: int, batch: Batch, row: int) -> list[Piece]:
        pieces = self._read(number)
        write_segments(pieces, [array[row] for array in batch])
        return pieces

    def targets_of(self, pieces: Sequence[Piece]) -> list[int]:
        return [max(len(piece.tokens) - 1, 0) for piece in pieces]

    def spans(self, number: int) -> list[tuple[int, int, int]]:
        """Returns each piece of a sequence as its document, and the start and stop of its tokens in that."""
        own = self._order[self._bounds[number] : self._bounds[number + 1]]
        starts = self._offset[own]
        stops = starts + self._targets[own] + 1
        return list(zip(self._document[own].tolist(), starts.tolist(), stops.tolist(), strict=True))

    def documents_of(self, chosen: np.ndarray) -> np.ndarray:
        """Returns the documents in the sequences for which `chosen`, bool [sequences], is true."""
        return self._document[self._order[np.repeat(chosen, np.diff(self._bounds))]]

    @property
    def _room(self) -> int:
        """The most targets of one piece."""
        return self.packing.length

    def _pieces_per_document(self, targets: np.ndarray, may_split: np.ndarray | bool) -> tuple[int, np.ndarray]:
        """Also returns how many documents are too long."""
        needed = -(-targets // self._room)
        is_too_long = (needed > 1) & ~np.asarray(may_split)
        counts = np.minimum(needed, 1) if self.packing.truncated else np.where(is_too_long, 0, needed)
        return int(is_too_long.sum()), counts

    def _places(self) -> np.ndarray:
        """Returns the number of each piece's sequence."""
        if not self.packing.packing:
            return np.arange(len(self._targets))
        places = []
        open_sequences: list[tuple[int, int]] = []  # The room left in each, and its number. Sorted.
        count = 0
        for size in self._targets.tolist():
            index = bisect.bisect_left(open_sequences, (size, 0))
            if index < len(open_sequences):
                room, number = open_sequences.pop(index)
            else:
                room, number = self._room, count
                count += 1
                if len(open_sequences) == _OPEN_SEQUENCES:
                    open_sequences.pop(0)
            places.append(number)
            bisect.insort(open_sequences, (room - size, number))
        return np.array(places, np.int64)

    def _read(self, number: int) -> list[Piece]:
        shard = self.shard
        if shard.watch:
            shard.watch()
        pieces = []
        for index in self._order[self._bounds[number] : self._bounds[number + 1]].tolist():
            start = int(self._first_token[index])
            span = slice(start, start + int(self._targets[index]) + 1)
            if shard.verify:
                shard.verify(span.start, span.stop)
            mask = None if shard.loss_mask is None else shard.loss_mask[span]
            pieces.append(Piece(int(self._document[index]), shard.tokens[span], mask, start=start))
        return pieces


class PairSequences(WholeSequences):
    """Rows of twice the length: a chosen document, then the rejected one that follows it in the shard."""

    def __init__(self, shard: TokenShard, packing: Packing) -> None:
        super().__init__(shard, as_pairs(packing))

    def write(self, number: int, batch: Batch, row: int) -> list[Piece]:
        pieces = self._read(number)
        for piece, half in zip(pieces, (slice(self._room), slice(self._room, None)), strict=True):
            write_segments([piece], [array[row, half] for array in batch])
        return pieces

    @property
    def _room(self) -> int:
        return self.packing.length // 2

    def _pieces_per_document(self, targets: np.ndarray, may_split: np.ndarray | bool) -> tuple[int, np.ndarray]:
        longest = targets.reshape(-1, 2).max(axis=1, initial=0)
        is_too_long = longest > self._room
        is_kept = (~is_too_long | self.packing.truncated) & (longest > 0)
        return int(is_too_long.sum()), np.repeat(is_kept, 2).astype(np.int64)

    def _places(self) -> np.ndarray:
        return np.arange(len(self._targets)) // 2


def as_pairs(packing: Packing) -> Packing:
    """Returns the packing of rows that hold a pair of such sequences."""
    return dataclasses.replace(packing, length=2 * packing.length, packing=False)


def report_too_long(count: str, sequences: WholeSequences, may_skip: bool) -> str:
    """Returns the warning for `count` records that do not fit, or refuses them if no key says what is to happen."""
    are_pairs = isinstance(sequences, PairSequences)
    length = sequences.packing.length // 2 if are_pairs else sequences.packing.length
    what = f"{count} {'pairs' if are_pairs else 'conversations'} do not fit max_target_length={length}"
    if sequences.packing.truncated:
        return f"{what}, and use_truncation cuts them."
    if not may_skip:
        raise too_long(what, sequences.longest)
    return f"{what}, and are left out."


def too_long(cause: str, longest: int) -> Refusal:
    return Refusal(
        f"{cause}.\nSet max_target_length={longest} or more, add too_long to skip_records to leave such records out, "
        "or set use_truncation=true to cut them."
    )
