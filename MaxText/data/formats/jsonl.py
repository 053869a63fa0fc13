"""JSON, where an object is a document: one on each line, or those of an array."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from MaxText.data.formats import decoding
from MaxText.data.formats.decoding import TextFile
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Cursor, Part, Record, too_large
from MaxText.errors import Refusal

_ARRAY = re.compile(rb'\s*\[\s*[{"\]]')
_INDENTED_OBJECT = re.compile(rb"\s*\{[ \t]*[\r\n]")
_SEPARATORS = re.compile(r"[\s,\x1a]*")
_DECODER = json.JSONDecoder(strict=False)  # It takes a raw tab in a string, and NaN, as people and pandas write them.
_LONGEST_WORD = 16  # Of JSON, such as -Infinity or the escapes of one character.


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    file = part.file
    if file.reading:  # Its content made it JSON, and not its name.
        columns = columns._replace(other_fix="; grain_file_type=text would train on the file as it stands")
    with decoding.open_text(file) as text:
        is_named_for_ranges = file.format == "jsonl" and not decoding.COMPRESSED_NAME.search(file.path)
        if not is_named_for_ranges:
            yield from _read_from_start(text, part, columns, cursor)
        elif has_lines(text) and text.has_random_access:
            yield from _read_lines(text, part, columns, cursor, by_range=True)
        elif not part.start:  # Its name promised random access, so it has many parts. The first one takes it all.
            for record in _read_from_start(text, Part(file, 0, file.size), columns, cursor):
                yield record._replace(progress=record.progress * part.size / file.size)


def has_lines(text: TextFile) -> bool:
    """Returns whether each record is a line, and not a part of an array or spread over several."""
    return not _ARRAY.match(text.head) and not _INDENTED_OBJECT.match(text.head)


def values(text: TextFile) -> Iterator[tuple[Any, int]]:
    """Yields the values of an array, or those that follow each other, each with about the offset after it.

    ijson is no substitute: it silently turns half a surrogate pair into `?` or into another character, and refuses
    the NaN and the 64-bit hashes that Python's own writer puts into other columns.
    """
    window = _Window(text)
    is_array = window.next_character() == "["
    if is_array:
        window.start += 1
    while (character := window.next_character()) and not (is_array and character == "]"):
        yield window.next_value(), window.offset
    if is_array:
        if not character:
            raise Refusal(f"{text.file.path} opens a JSON array that is never closed. It may have been cut short.")
        window.start += 1
        if window.next_character():
            raise Refusal(f"{window.place(window.start)} goes on after the JSON array. Put an object on each line.")


def _read_from_start(text: TextFile, part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    if has_lines(text):
        return _read_lines(text, part, columns, cursor, by_range=False)
    return _read_values(text, part, columns, cursor)


def _read_lines(text: TextFile, part: Part, columns: Columns, cursor: Cursor, by_range: bool) -> Iterator[Record]:
    """With `by_range`, a line belongs to the part that holds its first byte. Otherwise its number decides."""
    if by_range and part.start and not cursor.offset:
        lines = text.lines(part.start - 1)
        next(lines, None)  # The rest of the line before.
    else:
        lines = text.lines(cursor.offset)
    total = 0 if by_range else text.size()

    def place() -> str:
        return decoding.place(part.file, text.offset)

    for number, line in enumerate(lines, cursor.number):
        if by_range and text.offset - len(line) >= part.stop:
            return
        if not by_range and not part.takes(number):
            continue
        content = text.decode(line).strip().strip("\x1a")  # DOS ends a file with Ctrl-Z.
        if not content:
            continue
        try:
            row = _DECODER.decode(content)
        except json.JSONDecodeError as error:
            cause = f"{error.msg}, column {error.colno}, at {content[error.pos : error.pos + 20]!r}"
            raise Refusal(f"{place()} is not JSON: {cause}. Mend or remove it{columns.other_fix}.") from None
        except (ValueError, RecursionError):
            raise Refusal(f"{place()} has a value too large or too deep. Mend or remove it.") from None
        progress = text.offset / part.file.size if by_range else part.progress_at(text.offset, total)
        yield Record(columns.cells_of(row, place), Cursor(text.offset, number + 1), progress)


def _read_values(text: TextFile, part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    """Yields the records that are no lines. A position is a count of them."""
    total = text.size()
    for number, (row, offset) in enumerate(itertools.islice(values(text), cursor.number, None), cursor.number):
        if part.takes(number):
            place = functools.partial("{}, record {}".format, text.file.path, number + 1)
            cells = columns.cells_of_item(row, place) if isinstance(row, str) else columns.cells_of(row, place)
            yield Record(cells, Cursor(0, number + 1), part.progress_at(offset, total))


class _Window:
    """The part of a JSON text that is in memory."""

    def __init__(self, text: TextFile) -> None:
        self.start = 0  # Of what has not been parsed.
        self._text = text
        self._blocks = text.blocks()
        self._content = ""
        self._characters_before = 0
        self._lines_before = 0

    @property
    def offset(self) -> int:
        """About the offset of `start` in the file's bytes."""
        read = self._characters_before + len(self._content)
        return self._text.offset * (self._characters_before + self.start) // read

    def next_character(self) -> str:
        """Moves past white space and commas. Returns the character there, or nothing at the end of the file."""
        while True:
            self.start = _SEPARATORS.match(self._content, self.start).end()  # type: ignore[union-attr]
            if self.start < len(self._content) or not self._read_more():
                return self._content[self.start : self.start + 1]

    def next_value(self) -> Any:
        while True:
            try:
                value, self.start = _DECODER.raw_decode(self._content, self.start)
                return value
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._content) - _LONGEST_WORD
                place = self.place(error.pos)
                if may_go_on and len(self._content) - self.start > MAX_RECORD_BYTES:
                    raise too_large(self.place(self.start)) from None
                if not may_go_on or not self._read_more():
                    raise Refusal(f"{place} is not JSON: {error.msg.removesuffix(' starting at')}. Mend it.") from None

    def place(self, index: int) -> str:
        line = self._lines_before + self._content.count("\n", 0, index) + 1
        return f"{self._text.file.path}, line {line}"

    def _read_more(self) -> bool:
        """At least doubles what is left to parse, up to the limit, so that a long record is parsed only a few times."""
        left = self._content[self.start :]
        added = []
        size = len(left)
        for block in self._blocks:
            added.append(block)
            size += len(block)
            if size > min(2 * len(left), MAX_RECORD_BYTES):
                break
        self._characters_before += self.start
        self._lines_before += self._content.count("\n", 0, self.start)
        self._content = left + "".join(added)
        self.start = 0
        return size > len(left)
