"""CSV and TSV, as spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from MaxText.data.formats import decoding
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Mark, Part, Record, fold, too_large
from MaxText.errors import Refusal

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # In a file of one column, a comma is text.
_TITLE_LINES = 30


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    end: int


def read_csv(part: Part, columns: Columns, mark: Mark) -> Iterator[Record]:
    path = part.file.path
    csv.field_size_limit(MAX_RECORD_BYTES)
    if not (header := _find_header(path, columns)):
        return
    width, named = len(header.names), max(place for place, name in enumerate(header.names, 1) if name.strip())
    places = [None if name is None else header.names.index(name) for name in columns.match(header.names, path)]
    spaced = named > 1 and all(name == f" {name.strip()}" for name in header.names[1:named])  # As in "id, text".
    with decoding.open_text(path) as text:
        start, size = mark.offset or header.end, part.file.size if text.stream.seekable() else 0
        lines = (text.decode(line).replace("\r\n", "\n") for line in text.lines(start))
        rows = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=spaced)
        try:
            for number, row in enumerate(rows, mark.number):
                if (
                    part.takes(number)
                    and any(cell.strip(" \t\x1a") for cell in row)
                    and (width == 1 or row != header.names)
                ):
                    if len(row) < named or any(cell.strip() for cell in row[width:]):
                        raise Refusal(
                            f"{decoding.place(path, start + 1)} has {len(row)} cells, but the header has {width}. "
                            f"Put quotes around a cell that holds {header.delimiter!r} or a line break."
                        )
                    cells = [None if place is None else row[place] for place in places]
                    through = (part.start + (part.stop - part.start) * text.offset / size) / size if size else 0.0
                    yield Record(cells, Mark(text.offset, number + 1), through)
                start = text.offset
        except csv.Error as error:
            place = decoding.place(path, start + 1)
            if "field limit" in str(error):
                raise too_large(place) from None
            cause = str(error).replace(_NO_DELIMITER, ",")
            raise Refusal(
                f'{place} is not CSV: {cause}. Close each quote, and write one inside a cell as "".'
            ) from None


def _find_header(path: str, columns: Columns) -> _Header | None:
    """The first line that names the column, split by the delimiter that gives most cells. Titles may precede it."""
    wanted, seen, lone = fold(columns.names[0]), list[_Header](), None
    with decoding.open_text(path) as text:
        for line in itertools.islice(filter(bytes.strip, text.lines()), _TITLE_LINES):
            decoded = text.decode(line)[: 2**16].strip("\r\n").replace("\r", " ")
            splits = [_Header(next(csv.reader([decoded], delimiter=d), []), d, text.offset) for d in _DELIMITERS]
            naming = [split for split in splits if wanted in map(fold, split.names)]
            seen.append(header := max(naming or splits, key=lambda split: len(split.names)))
            if naming and _named(header) > 1 and not (lone and any(name != name.strip() for name in header.names)):
                return header
            if naming and not lone:  # It may be a title that happens to be the column's name.
                lone = header if len(header.names) > 1 else header._replace(delimiter=_NO_DELIMITER)
                deadline = len(seen) + 2
            if lone and len(seen) == deadline:
                break
    if lone or not any(map(_named, seen)):
        return lone
    raise columns.absent(columns.names[0], max(seen[:5], key=_named).names, path)


def _named(header: _Header) -> int:
    return sum(bool(name.strip()) for name in header.names)
