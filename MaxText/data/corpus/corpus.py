"""A named set of files, and one stream's way through them."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from MaxText import console
from MaxText.data.corpus.files import File, content_digest
from MaxText.data.corpus.holdout import Holdout
from MaxText.data.formats import reading, token_files
from MaxText.data.formats.records import Columns, Mark, Part, Record
from MaxText.data.order.packing import check_ids
from MaxText.data.order.permutation import hash_seed, shuffled
from MaxText.errors import Refusal

_MIN_BLOCK, _BLOCKS = 2**18, 4096
_LARGE_TEXT = 1 / 20  # Of the corpus.


class Position(NamedTuple):
    """Of a stream in a corpus, between two records."""

    passes: int = 0
    block: int = 0
    offset: int = 0
    number: int = 0


class Entry(NamedTuple):
    content: str | list[np.ndarray]  # A text, or the documents of a record as ids.
    after: Position
    progress: float  # In passes.


@dataclasses.dataclass(frozen=True)
class Corpus:
    name: str
    key: str  # The key that names the files.
    files: tuple[File, ...]
    columns: Columns
    vocab_size: int  # Positive if the column holds ids, which must lie below it.
    weight: float = 1.0
    member: str = ""  # Its own tokenizer in a superset.
    holdout: Holdout | None = None
    known_digest: str = ""

    @property
    def is_stored(self) -> bool:
        """Its files are tokens with an index, and need no cache."""
        return all(file.format in token_files.FORMATS for file in self.files)

    @property
    def is_text(self) -> bool:
        return not self.vocab_size

    @functools.cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @functools.cached_property
    def digest(self) -> str:
        indexes = [file.detail for file in self.files if file.format == "megatron"]
        return self.known_digest or content_digest([*self.files, *indexes])

    def entries(
        self, start: Position, passes: int, seed: int | None, stream: int = 0, streams: int = 1
    ) -> Iterator[Entry]:
        """Streams take equal shares of the bytes. They swap with each pass, so that a short share is not seen more."""
        empty_passes = 0
        for turn in range(start.passes, passes or 2**62):
            blocks = self._blocks((stream + turn) % streams, streams, seed)
            key = None if seed is None else hash_seed(seed, turn, stream)
            blocks = [blocks[shuffled(index, len(blocks), key)] for index in range(len(blocks))]
            sizes = [0, *itertools.accumulate(part.stop - part.start for part in blocks)]
            first, mark = (start.block, Mark(*start[2:])) if turn == start.passes else (0, Mark())
            empty_passes += 1
            for index, part in enumerate(blocks[first:], first):
                for record in reading.read_part(part, self.columns, mark if index == first else Mark()):
                    if content := self._content(part.file, record):
                        within = min(max(record.through * part.file.size - part.start, 0), part.stop - part.start)
                        progress, empty_passes = turn + (sizes[index] + within) / sizes[-1], 0
                        yield Entry(content, Position(turn, index, *record.after), progress)
            if empty_passes > streams:
                raise self.empty()

    def empty(self) -> Refusal:
        if self.holdout:
            fix = "Raise" if self.holdout.held else "Lower"
            return Refusal(f"With eval_holdout_fraction={self.holdout.fraction}, {self.key} is empty. {fix} it.")
        return Refusal(
            f"{self.key} has no two tokens in a row to learn from, in {self.files[0].path}"
            f"{' or its other files' * (len(self.files) > 1)}. Check the files and the column."
        )

    def _blocks(self, share: int, shares: int, seed: int | None) -> list[Part]:
        files, starts = self._laid_out(seed)
        low, high = self.size * share // shares, self.size * (share + 1) // shares
        block, parts = max((high - low) // _BLOCKS, _MIN_BLOCK), []
        for index in range(bisect.bisect_right(starts, low) - 1, bisect.bisect_left(starts, high)):
            file = files[index]
            start, stop = max(low - starts[index], 0), min(high - starts[index], file.size)
            step = block if seed is not None and reading.has_random_access(file) else max(stop - start, 1)
            parts += [Part(file, at, min(at + step, stop)) for at in range(start, stop, step)]
        return parts

    @functools.cached_property
    def _layouts(self) -> dict[int | None, tuple[list[File], list[int]]]:
        return {}

    def _laid_out(self, seed: int | None) -> tuple[list[File], list[int]]:
        if seed not in self._layouts:
            count, key = len(self.files), None if seed is None else hash_seed(seed)
            files = [self.files[shuffled(index, count, key)] for index in range(count)]
            self._layouts[seed] = files, [0, *itertools.accumulate(file.size for file in files)]
        return self._layouts[seed]

    def _content(self, file: File, record: Record) -> str | list[np.ndarray]:
        """Empty for a record without tokens, or on the other side of the holdout."""
        holdout = self.holdout
        try:
            if self.is_text:
                text = reading.as_text(record.cells[0])
                if holdout and file.format == "text" and file.size > _LARGE_TEXT * self.size:
                    return holdout.cut(text)
                return text if not holdout or holdout.keeps(text.encode()) else ""
            documents = _unpack(reading.as_ids(record.cells[0]), record.cells[1])
            for ids in documents:
                check_ids(ids, self.vocab_size, "")
        except Refusal as refusal:
            raise Refusal(f"{reading.place(file, record.after)}{refusal}") from None
        if holdout and file.format in token_files.FORMATS:
            return documents if holdout.keeps_stored(file.size, np.array([record.after.offset]))[0] else []
        return [ids for ids in documents if not holdout or holdout.keeps(ids.tobytes())]


def _unpack(ids: np.ndarray, cu_seqlens: object) -> list[np.ndarray]:
    """The documents of a record. Its bounds end at the first -1, and a repeated one is an empty document."""
    if cu_seqlens is None:
        return [ids] if len(ids) else []
    stated = reading.as_ids(cu_seqlens).tolist()
    bounds = stated[: stated.index(-1)] if -1 in stated else stated
    if bounds[:1] != [0] or bounds != sorted(bounds) or bounds[-1] > len(ids):
        raise Refusal(f" has cu_seqlens={stated!s:.80}, which should rise from 0 to at most its {len(ids)} tokens.")
    documents = [document for document in np.split(ids, bounds[1:]) if len(document)]
    # Writers add the padding as one more segment, or leave it after the last bound.
    if len(documents) > 1 and len(documents[-1]) > 1 and (documents[-1] == ids[-1]).all():
        console.warn_once(f"Packed rows that end in a segment of only id {ids[-1]} have that left out, as padding.")
        documents.pop()
    return documents
