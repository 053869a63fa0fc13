"""JSON, where an object is a document: one on each line, or those of an array."""

import codecs
import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from MaxText.data.corpus.files import File
from MaxText.data.formats import decoding
from MaxText.data.formats.decoding import TextFile
from MaxText.data.formats.records import Columns, Cursor, Part, Record, too_large
from MaxText.errors import Refusal

_ARRAY = re.compile(rb"\s*\[\s*[{\]]")
_INDENTED_OBJECT = re.compile(rb"\s*\{[ \t]*[\r\n]")
_SEPARATORS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)  # It takes a raw tab in a string, and NaN, as people and pandas write them.


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    file = part.file
    with decoding.open_text(file.path, file.encoding) as text:
        has_lines = not _ARRAY.match(text.head) and not _INDENTED_OBJECT.match(text.head)
        by_range = False
        if not decoding.COMPRESSED_NAME.search(file.path):
            by_range = has_lines and text.has_random_access
            if not by_range:  # Its name promised random access, so it has many parts. The first one takes it all.
                if part.start:
                    return
                part = Part(file, 0, file.size)
        if has_lines:
            yield from _read_lines(text, part, columns, cursor, by_range)
        else:
            yield from _read_values(text, part, columns, cursor)


def _read_lines(text: TextFile, part: Part, columns: Columns, cursor: Cursor, by_range: bool) -> Iterator[Record]:
    """With `by_range`, a line belongs to the part that holds its first byte. Otherwise its number decides."""
    if by_range and part.start and not cursor.offset:
        lines = text.lines(part.start - 1)
        next(lines, None)  # The rest of the line before.
    else:
        lines = text.lines(cursor.offset)

    def place() -> str:
        return text.place(text.offset)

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
            raise Refusal(f"{place()} is not JSON: {error.msg}, column {error.colno}. Mend or remove it.") from None
        except (ValueError, RecursionError):
            raise Refusal(f"{place()} has a value too large or too deep. Mend or remove it.") from None
        progress = text.offset / part.file.size if by_range else 0.0
        yield Record(columns.cells_of(row, place), Cursor(text.offset, number + 1), progress)


def _read_values(text: TextFile, part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    """Yields the objects of an array, or indented ones that follow each other. A position is a count of them."""
    content = text.whole_if_small()
    if content is not None:
        rows = _values(content, text.path)
    elif _ARRAY.match(text.head):
        rows = _values_of_large_array(part.file)
    else:
        raise too_large(text.path)
    for number, row in enumerate(itertools.islice(rows, cursor.number, None), cursor.number):
        if part.takes(number):
            place = functools.partial("{}, record {}".format, text.path, number + 1)
            yield Record(columns.cells_of(row, place), Cursor(0, number + 1))


def _values(content: str, path: str) -> Iterator[Any]:
    """Yields the values of a text in memory. Unlike ijson, this takes NaN and a trailing comma, and names lines."""
    content = content.rstrip()
    if content.lstrip().startswith("["):
        if not content.endswith("]"):
            raise Refusal(f"{path} opens a JSON array that is never closed. It may have been cut short.")
        content = content[:-1].replace("[", " ", 1)
    end = 0
    while (start := _SEPARATORS.match(content, end).end()) < len(content):  # type: ignore[union-attr]
        try:
            value, end = _DECODER.raw_decode(content, start)
        except json.JSONDecodeError as error:
            raise Refusal(f"{path}, line {error.lineno} is not JSON: {error.msg}. Mend it.") from None
        yield value


def _values_of_large_array(file: File) -> Iterator[Any]:
    """Yields the values of an array of any size, which must be strict JSON in a form of Unicode."""
    import ijson

    count = 0
    with decoding.open_text(file.path, file.encoding) as text:
        blocks = iter(functools.partial(text.stream.read, 2**16), b"")
        encoding = "utf-8-sig" if text.encoding == "utf-8" else text.encoding
        utf8 = (block.encode() for block in codecs.iterdecode(blocks, encoding))
        try:
            for value in ijson.items(ijson.from_iter(utf8), "item", use_float=True):
                count += 1
                yield value
        except ijson.JSONError as error:
            cause = str(error).partition("\n")[0]
            raise Refusal(f"{file.path} is not JSON after record {count}: {cause} Mend it, or use JSONL.") from None
