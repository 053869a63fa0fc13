"""Plain text, where a file is one document."""

import dataclasses
from collections.abc import Iterator

from MaxText.data.formats import decoding
from MaxText.data.formats.files import File
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Cursor, Part, Record, too_large
from MaxText.errors import Refusal

_LONG_BYTES = 2**21


@dataclasses.dataclass(frozen=True)
class LongText:
    """A run of a file's characters, which is read a block at a time whenever it is needed."""

    file: File
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, wanted: slice) -> "LongText":
        start, stop, _ = wanted.indices(len(self))
        return LongText(self.file, self.start + start, self.start + stop)

    def __str__(self) -> str:
        return "".join(self.blocks())

    def blocks(self) -> Iterator[str]:
        before = 0
        for block in _blocks(self.file):
            if before >= self.stop:
                return
            yield block[max(self.start - before, 0) : self.stop - before]
            before += len(block)


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    file = part.file
    if len(columns.names) > 1:
        raise Refusal(f"{file.path} is plain text, which has no columns {', '.join(columns.names)}. Use JSONL.")
    if part.start or cursor.number:  # The document belongs to the part with the first byte, and comes once.
        return
    with decoding.open_text(file) as text:
        if file.size > MAX_RECORD_BYTES:
            raise too_large(file.path)
        whole = text.whole(MAX_RECORD_BYTES if columns.hold_ids else _LONG_BYTES)
    content = LongText(file, 0, sum(map(len, _blocks(file)))) if whole is None else whole.replace("\r\n", "\n")
    yield Record(columns.only(content), Cursor(0, 1), 1.0)


def _blocks(file: File) -> Iterator[str]:
    """Yields the file's text, with LF for CRLF."""
    held = ""  # A CR, whose LF may begin the next block.
    with decoding.open_text(file) as text:
        for block in text.blocks():
            if text.offset > MAX_RECORD_BYTES:
                raise too_large(file.path)
            block = held + block
            held = "\r" if block.endswith("\r") else ""
            yield block.removesuffix("\r").replace("\r\n", "\n")
    yield held
