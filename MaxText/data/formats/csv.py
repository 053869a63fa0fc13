"""CSV and TSV, as spreadsheets save them: with any of the usual delimiters, and perhaps titles above the header."""

import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from MaxText.data.corpus.files import File
from MaxText.data.formats import decoding
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Cursor, Part, Record, fold, too_large
from MaxText.errors import Refusal

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # For a file of one column, where a comma is text.
_MAX_TITLE_LINES = 30
_LINES_AFTER_LONE_NAME = 2  # In which a wider header may still follow a line with nothing but the column's name.


class _Header(NamedTuple):
    """A line of the file, taken as its header."""

    names: list[str]
    delimiter: str
    end: int  # The offset after the line.

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return len([name for name in self.names if name.strip()])

    def has(self, column: str) -> bool:
        return fold(column) in map(fold, self.names)


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    file = part.file
    csv.field_size_limit(MAX_RECORD_BYTES)
    header = _find_header(file, columns)
    if not header:
        return
    names = header.names
    indices = [None if name is None else names.index(name) for name in columns.match(names, file.path)]
    min_cells = max(index + 1 for index, name in enumerate(names) if name.strip())
    is_spaced = min_cells > 1 and all(name == f" {name.strip()}" for name in names[1:min_cells])  # As in "id, text".

    with decoding.open_text(file.path, file.encoding) as text:
        row_start = cursor.offset or header.end
        lines = (text.decode(line).replace("\r\n", "\n") for line in text.lines(row_start))
        rows = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=is_spaced)
        try:
            for number, row in enumerate(rows, cursor.number):
                if part.takes(number) and _is_data(row, header):
                    if len(row) < min_cells or any(cell.strip() for cell in row[len(names) :]):
                        raise Refusal(
                            f"{text.place(row_start + 1)} has {len(row)} cells, but the header has {len(names)}. "
                            f"Put quotes around a cell that holds {header.delimiter!r} or a line break."
                        )
                    cells = [None if index is None else row[index] for index in indices]
                    progress = _progress(part, text.offset) if text.has_random_access else 0.0
                    yield Record(cells, Cursor(text.offset, number + 1), progress)
                row_start = text.offset
        except csv.Error as error:
            place = text.place(row_start + 1)
            if "field limit" in str(error):
                raise too_large(place) from None
            cause = str(error).replace(_NO_DELIMITER, ",")
            advice = 'Close each quote, and write one inside a cell as "".'
            raise Refusal(f"{place} is not CSV: {cause}. {advice}") from None


def _is_data(row: list[str], header: _Header) -> bool:
    is_blank = not any(cell.strip(" \t\x1a") for cell in row)
    repeats_header = len(header.names) > 1 and row == header.names  # As where files were joined.
    return not is_blank and not repeats_header


def _progress(part: Part, offset: int) -> float:
    """A part's rows lie all over the file, so it is as far through its own bytes as the reader is through the file."""
    return (part.start + part.size * offset / part.file.size) / part.file.size


def _find_header(file: File, columns: Columns) -> _Header | None:
    """Returns the first line that names the column, or None for a file without any text.

    A line with nothing but that name is the header of a single column, unless a wider header follows at once. It
    was a title then.
    """
    column = columns.names[0]
    seen: list[_Header] = []
    with decoding.open_text(file.path, file.encoding) as text:
        lines = itertools.islice(filter(bytes.strip, text.lines()), _MAX_TITLE_LINES)
        candidates = (_split(text.decode(line), column, text.offset) for line in lines)
        for candidate in candidates:
            seen.append(candidate)
            if not candidate.has(column):
                continue
            if candidate.filled > 1:
                return candidate
            for following in itertools.islice(candidates, _LINES_AFTER_LONE_NAME):
                is_prose = any(name != name.strip() for name in following.names)  # As in "yes, text".
                if following.has(column) and following.filled > 1 and not is_prose:
                    return following
            return candidate if len(candidate.names) > 1 else candidate._replace(delimiter=_NO_DELIMITER)
    if not any(candidate.filled for candidate in seen):
        return None
    widest = max(seen[:5], key=lambda candidate: candidate.filled)
    raise columns.absent(column, widest.names, file.path)


def _split(line: str, column: str, end: int) -> _Header:
    """Splits a line by the delimiter that brings out the column's name; of several, the one with most cells."""
    line = line[: 2**16].strip("\r\n").replace("\r", " ")
    splits = [_Header(next(csv.reader([line], delimiter=delimiter), []), delimiter, end) for delimiter in _DELIMITERS]
    return max(splits, key=lambda split: (split.has(column), len(split.names)))
