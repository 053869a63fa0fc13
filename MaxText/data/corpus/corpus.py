"""A named set of files, and one stream's way through them."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence, Sized
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from MaxText import activity
from MaxText.data.corpus.changes import Fingerprint, Watch, check_unchanged
from MaxText.data.corpus.documents import MASK_COLUMNS, Document, as_documents, as_text
from MaxText.data.corpus.left_out import LeftOut
from MaxText.data.formats import table
from MaxText.data.formats.files import File, content_digest
from MaxText.data.formats.records import Columns, Cursor, Part, Record, TokenShard, check_ids
from MaxText.data.formats.text import LongText
from MaxText.data.permutation import hash_seed, shuffled
from MaxText.errors import Refusal
from MaxText.tokenizer.chat.encoder import ChatEncoder

_MIN_BLOCK = 2**18  # Bytes of a file that are read in order, where the file allows jumps.
_BLOCKS = 4096  # Of one stream's share, at most.
_LARGE_DOCUMENT = 1 / 20  # A file of one document with more of its corpus than this is split by a holdout.
_COLUMNAR = ("parquet", "arrow", "hf")


class Position(NamedTuple):
    """Where a stream is in a corpus: between two records. States and caches save it as a list."""

    epoch: int = 0
    block: int = 0  # In the stream's order for that epoch.
    offset: int = 0  # This and `number` are the `Cursor` in the block's file.
    number: int = 0

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.offset, self.number)


class Entry(NamedTuple):
    """The content of one record, as read."""

    content: str | LongText | list[Document]  # A text, or the documents of a record of ids.
    after: Position
    progress: float  # In epochs.
    file: File


class Reader(Protocol):
    """Makes documents of ids from records that are more than a text, such as conversations."""

    def describe(self) -> dict[str, object]:
        """Returns all that decides the documents, besides the records."""

    def documents(self, columns: Columns, cells: Sequence[Any], is_columnar: bool) -> list[Document]:
        """Returns a record's documents. A refusal begins in the middle of a sentence."""


@dataclasses.dataclass(frozen=True)
class Holdout:
    """One side of a seeded split of a corpus."""

    fraction: float  # The share that is held out.
    seed: int
    held: bool  # True for the evaluation's side.

    def keeps(self, content: bytes) -> bool:
        """Returns whether a document is on this side. Its content decides, so all its copies land together."""
        return self._keeps_hash(xxhash.xxh3_64_intdigest(content, hash_seed(self.seed)))

    def keeps_text(self, text: str | LongText) -> bool:
        """Returns what `keeps` does for the text's UTF-8."""
        if isinstance(text, str):
            return self.keeps(text.encode())
        digest = xxhash.xxh3_64(seed=hash_seed(self.seed))
        for block in text.blocks():
            digest.update(block.encode())
        return self._keeps_hash(digest.intdigest())

    def keeps_stored(self, salt: int, starts: np.ndarray) -> np.ndarray:
        """Returns which documents of a token file are on this side, as bool [documents].

        `starts` has the place of each one's first token. That decides, so a large file need not be read.
        """
        hashed = (starts.astype(np.uint64) + np.uint64(hash_seed(self.seed, salt))) * np.uint64(0x9E3779B97F4A7C15)
        hashed = (hashed ^ (hashed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
        is_held_out = hashed < np.uint64(self.fraction * 2**64)
        return is_held_out == self.held

    def cut(self, size: int) -> slice:
        """Returns this side of a document that is too large a part of its corpus to be held out whole."""
        split = size - round(size * self.fraction)
        return slice(split, size) if self.held else slice(0, split)

    def _keeps_hash(self, hashed: int) -> bool:
        is_held_out = hashed < self.fraction * 2**64
        return is_held_out == self.held


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The files of one source, and how to read them."""

    name: str  # Empty outside a mixture.
    key: str  # The key that names the files, for messages.
    files: tuple[File, ...]
    columns: Columns
    vocab_size: int  # Positive if the column holds ids, which must lie below it. 0 for text.
    weight: float = 1.0
    member: str = ""  # Its own tokenizer in a superset.
    holdout: Holdout | None = None
    known_digest: str = ""  # Where the content cannot be hashed as files, or has been already.
    reader: Reader | None = None  # With one, the corpus counts as one of ids.
    is_whole: bool = False  # No document is split between sequences.
    fim_rate: float = 0.0  # The share of its texts that are rewritten to fill in the middle.
    left_out: LeftOut | None = None

    @property
    def has_token_files(self) -> bool:
        """Whether its files are tokens with an index, which need no cache."""
        return all(map(table.is_token_file, self.files))

    @property
    def is_text(self) -> bool:
        return not self.vocab_size

    @functools.cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the content, wherever it lies."""
        if self.known_digest:
            return self.known_digest
        digest = content_digest([*self.files, *(side for file in self.files for side in file.side_files)])
        # A slice, or another version of a plug-in's reader, gives other records from the same bytes.
        readings = [(file.records, table.reader_version(file)) for file in self.files]
        if all(reading == (None, None) for reading in readings):
            return digest
        return xxhash.xxh3_128_hexdigest(repr([digest, readings]).encode())

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of(list(filter(_is_stored, self.files)))

    @functools.cached_property
    def has_mask_columns(self) -> bool:
        """Whether its first record has a cell that masks tokens."""
        if self.is_text or self.has_token_files or self.reader:
            return False
        for _, cells in itertools.islice(self.records(), 1):
            optional = dict(zip(self.columns.optional, cells[len(self.columns.names) :], strict=True))
            return any(isinstance(optional[name], Sized) for name in MASK_COLUMNS)  # A lone label is a class.
        return False

    def records(self) -> Iterator[tuple[str, list[Any]]]:
        """Yields every record in file order: where it is, for messages, and its cells."""
        for file in self.files:
            if file.size:
                for number, record in enumerate(table.read(Part(file, 0, file.size), self.columns, Cursor()), 1):
                    yield f"{file.path}, record {number}", record.cells

    def entries(
        self, start: Position, epochs: int, seed: int | None, stream: int = 0, streams: int = 1
    ) -> Iterator[Entry]:
        """Yields what one of several streams reads from `start` on, for `epochs` or, if that is 0, for ever.

        The streams take equal shares of the bytes. They swap shares with each epoch, so that one with few records is
        not seen more often. A `seed` shuffles the files and the blocks of a share.
        """
        empty_epochs = 0
        for epoch in range(start.epoch, epochs or 2**62):
            blocks = self._blocks((stream + epoch) % streams, streams, seed)
            key = None if seed is None else hash_seed(seed, epoch, stream)
            blocks = [blocks[shuffled(index, len(blocks), key)] for index in range(len(blocks))]
            empty_epochs += 1
            for entry in self._read_blocks(blocks, start if epoch == start.epoch else Position(epoch)):
                empty_epochs = 0
                yield entry
            if empty_epochs > streams:  # Every share has been tried.
                raise self.empty()

    def entries_of(self, file: File) -> Iterator[Entry]:
        """Yields the entries of one of its files, in their order."""
        return self._read_blocks([Part(file, 0, file.size)] if file.size else [], Position())

    def token_shard(self, file: File) -> TokenShard:
        """Returns the documents of a token file that are on this side of the holdout, and not left out."""
        shard = table.open_tokens(file)._replace(watch=Watch.of([file, *file.side_files]), is_remote=file.remote)
        tests = [functools.partial(self.left_out.keeps_stored, file)] if self.left_out else []
        if self.holdout and self._is_cut(file):
            kept = self.holdout.cut(len(shard.tokens))
            shard = shard._replace(bounds=np.array([kept.start, kept.stop]))
        elif self.holdout:
            tests.append(functools.partial(self.holdout.keeps_stored, file.size))
        if not tests:
            return shard
        return shard._replace(keeps=lambda starts: np.logical_and.reduce([test(starts) for test in tests]))

    def empty(self) -> Refusal:
        """Returns the refusal for a corpus that has nothing to learn from."""
        if self.holdout:
            fix = "Raise" if self.holdout.held else "Lower"
            return Refusal(f"With eval_holdout_fraction={self.holdout.fraction}, {self.key} is empty. {fix} it.")
        others = " or its other files" if len(self.files) > 1 else ""
        return Refusal(
            f"{self.key} has no two tokens in a row to learn from, in {self.files[0].path}{others}. "
            "Check the files and the column."
        )

    def _read_blocks(self, blocks: list[Part], start: Position) -> Iterator[Entry]:
        bytes_before = [0, *itertools.accumulate(block.size for block in blocks)]
        for index in range(start.block, len(blocks)):
            block = blocks[index]
            cursor = start.cursor if index == start.block else Cursor()
            for record in self._unchanged_records(block, cursor):
                activity.advance()
                if self.left_out and self.left_out.has(block.file, record.after):
                    continue
                if content := self._content(block.file, record):
                    bytes_read = min(max(record.progress * block.file.size - block.start, 0), block.size)
                    progress = start.epoch + (bytes_before[index] + bytes_read) / bytes_before[-1]
                    yield Entry(content, Position(start.epoch, index, *record.after), progress, block.file)

    def _unchanged_records(self, block: Part, cursor: Cursor) -> Iterator[Record]:
        """A file that has been cut would simply end early, and a rewritten one would be read from a wrong place."""
        check = check_unchanged if _is_stored(block.file) else lambda file: None
        check(block.file)
        try:
            yield from table.read(block, self.columns, cursor)
        except Refusal:
            check(block.file)  # That would be the true cause.
            raise
        check(block.file)

    def _blocks(self, share: int, shares: int, seed: int | None) -> list[Part]:
        """Returns the parts of files that make up one of `shares` equal runs of the corpus's bytes."""
        files, starts = self._end_to_end(seed)
        low = self.size * share // shares
        high = self.size * (share + 1) // shares
        block_size = max((high - low) // _BLOCKS, _MIN_BLOCK)
        blocks = []
        for index in range(bisect.bisect_right(starts, low) - 1, bisect.bisect_left(starts, high)):
            file = files[index]
            start = max(low - starts[index], 0)
            stop = min(high - starts[index], file.size)
            is_shuffled = seed is not None and table.access(file) is table.Access.RANDOM
            step = block_size if is_shuffled else max(stop - start, 1)
            blocks += [Part(file, first, min(first + step, stop)) for first in range(start, stop, step)]
        return blocks

    def _end_to_end(self, seed: int | None) -> tuple[list[File], list[int]]:
        """Returns the files in the seed's order, and the number of bytes before each."""
        if seed not in self._file_orders:
            key = None if seed is None else hash_seed(seed)
            files = [self.files[shuffled(index, len(self.files), key)] for index in range(len(self.files))]
            self._file_orders[seed] = files, [0, *itertools.accumulate(file.size for file in files)]
        return self._file_orders[seed]

    @functools.cached_property
    def _file_orders(self) -> dict[int | None, tuple[list[File], list[int]]]:
        return {}

    def _is_cut(self, file: File) -> bool:
        """Returns whether a holdout takes the end of the file, which is one document."""
        return table.is_one_document(file) and file.size > _LARGE_DOCUMENT * self.size

    def _content(self, file: File, record: Record) -> str | LongText | list[Document]:
        """Returns a record's content. It is empty if it has no tokens, or is on the other side of the holdout."""
        try:
            if self.reader:
                return self._read(self.reader, file, record)
            return self._text(file, record) if self.is_text else self._documents(file, record)
        except Refusal as refusal:
            raise Refusal(f"{table.place(file, record.after)}{refusal}") from None

    def _text(self, file: File, record: Record) -> str | LongText:
        cell = record.cells[0]
        text = cell if isinstance(cell, LongText) else as_text(cell)
        if not self.holdout:
            return text
        if self._is_cut(file):
            return text[self.holdout.cut(len(text))]
        return text if self.holdout.keeps_text(text) else ""

    def _read(self, reader: Reader, file: File, record: Record) -> list[Document]:
        documents = reader.documents(self.columns, record.cells, is_columnar=file.format in _COLUMNAR)
        for document in documents:
            check_ids(document.tokens, self.vocab_size, "")
        content = b"".join(document.tokens.tobytes() for document in documents)
        return documents if not self.holdout or self.holdout.keeps(content) else []

    def _documents(self, file: File, record: Record) -> list[Document]:
        documents = as_documents(record.cells)
        for document in documents:
            check_ids(document.tokens, self.vocab_size, "")
        if not self.holdout:
            return documents
        if table.is_token_file(file) and self._is_cut(file):
            return [document.part(self.holdout.cut(len(document.tokens))) for document in documents]
        if table.is_token_file(file):
            return documents if self.holdout.keeps_stored(file.size, np.array([record.after.offset]))[0] else []
        return [document for document in documents if self.holdout.keeps(document.tokens.tobytes())]


def _is_stored(file: File) -> bool:
    """Returns whether the file is one on a disk or in a bucket, and does not stand for a part of a data set."""
    return file.format not in ("hf", "dataset")


def chat_encoder_in(corpora: Sequence[Corpus]) -> ChatEncoder | None:
    """Returns the encoder that some of the corpora are read with, if any is."""
    return next(filter(None, (getattr(corpus.reader, "chat", None) for corpus in corpora)), None)
