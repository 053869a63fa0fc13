"""Plain text, where a file is one document, and JSON, where an object is."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import pydantic_core

from MaxText.data.corpus.files import File
from MaxText.data.formats import decoding
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Mark, Part, Record, too_large
from MaxText.errors import Refusal

_NOT_LINES = re.compile(rb"\s*(\[\s*[{\]]|\{[ \t]*\r?\n)")  # An array of objects, or an indented one.
_NEXT_VALUE = re.compile(r"[^\s,]")


def read_text(part: Part, columns: Columns, mark: Mark) -> Iterator[Record]:
    if len(columns.names) > 1:
        raise Refusal(f"{part.file.path} is plain text, which has no columns {', '.join(columns.names)}. Use JSONL.")
    if part.start or mark.number:
        return
    if part.file.size > MAX_RECORD_BYTES:
        raise too_large(part.file.path)
    with decoding.open_text(part.file.path) as text:
        content = text.whole().replace("\r\n", "\n")
    yield Record([content, *(None for _ in columns.optional)], Mark(0, 1), 1.0)


def has_plain_name(file: File) -> bool:
    return not file.path.lower().endswith((".gz", ".gzip", ".zst", ".zstd"))


def read_json(part: Part, columns: Columns, mark: Mark) -> Iterator[Record]:
    file = part.file
    with decoding.open_text(file.path) as text:
        by_lines = not _NOT_LINES.match(text.head)
        ranged = has_plain_name(file) and by_lines and text.stream.seekable()
        if has_plain_name(file) and not ranged:  # It was cut into many parts by its name, but must be read in one go.
            if part.start:
                return
            part = Part(file, 0, file.size)
        if not by_lines:
            yield from _read_document(text, part, columns, mark)
            return
        # A line belongs to the part that holds its first byte.
        entering = ranged and not mark.offset and part.start > 0
        lines = text.lines(part.start - 1 if entering else mark.offset)
        if entering:
            next(lines, None)

        def place() -> str:
            return decoding.place(file.path, text.offset)

        for number, line in enumerate(lines, mark.number):
            if ranged and text.offset - len(line) >= part.stop:
                return
            if not (ranged or part.takes(number)):
                continue
            try:
                value = pydantic_core.from_json(line, cache_strings="keys")
            except ValueError:
                if not (decoded := text.decode(line).strip().strip("\x1a")):
                    continue
                value = _parse(decoded, place)
            through = text.offset / file.size if ranged else 0.0
            yield Record(cells_of(value, columns, place), Mark(text.offset, number + 1), through)


def cells_of(value: Any, columns: Columns, place: Callable[[], str]) -> list[Any]:
    if not isinstance(value, dict):
        raise Refusal(f'{place()} holds {value!r:.40}, not an object such as {{"{columns.names[0]}": "..."}}. Mend it.')
    try:
        return [value[name] for name in columns.names] + [value.get(name) for name in columns.optional]
    except KeyError:
        pass
    try:
        names = columns.match(value, "")
    except Refusal as refusal:  # Finding the line takes a pass over the file, so it waits for a fault.
        raise Refusal(f"{place()}{refusal}") from None
    return [value.get(name) for name in names]


def _parse(line: str, place: Callable[[], str]) -> Any:
    try:
        value = json.loads(line, strict=False)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise Refusal(f"{place()} is not JSON: {error.msg}, column {error.colno}. Mend or remove it.") from None
    except (ValueError, RecursionError) as error:
        cause = "half of a surrogate pair" if isinstance(error, UnicodeError) else "a value too large or too deep"
        raise Refusal(f"{place()} has {cause}. Mend or remove it.") from None
    return value


def _read_document(text: decoding.Text, part: Part, columns: Columns, mark: Mark) -> Iterator[Record]:
    content, decoder = text.whole().rstrip(), json.JSONDecoder(strict=False)
    position, end, number = 0, len(content), 0
    if content.lstrip().startswith("["):
        if not content.endswith("]"):
            raise Refusal(f"{text.path} opens a JSON array that is never closed. It may have been cut short.")
        position, end = content.index("[") + 1, end - 1

    def place() -> str:
        return f"{text.path}, line {content.count(chr(10), 0, start) + 1}"

    while found := _NEXT_VALUE.search(content, position, end):
        start = found.start()
        try:
            position = decoder.raw_decode(content, start)[1]
        except json.JSONDecodeError as error:
            raise Refusal(f"{text.path}, line {error.lineno} is not JSON: {error.msg}. Mend it.") from None
        if number >= mark.number and part.takes(number):
            yield Record(cells_of(_parse(content[start:position], place), columns, place), Mark(0, number + 1))
        number += 1
