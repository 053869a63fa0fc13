"""CSV and TSV, as spreadsheets save them: with any of the usual delimiters, and perhaps titles above the header.

`csv` parses the rows; pyarrow would not tell the offsets that saved positions hold. The delimiter is the one that
brings out the column's name, since `csv.Sniffer` takes a letter or a space for it in a column of prose.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from MaxText import console
from MaxText.data.formats import decoding
from MaxText.data.formats.files import File
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Cursor, Part, Record, fold, too_large
from MaxText.errors import Refusal

_UNQUOTED_DELIMITERS = "\t|"  # Prose has none of these, so many writers put no quotes around cells.
_NO_DELIMITER = "\x1f"  # For a file of one column, where a comma is text.
_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 30
_LINES_AFTER_LONE_NAME = 2  # In which a wider header may still follow a line with nothing but the column's name.
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,:/ TZ+-]*")  # Or a date.


class Dialect(NamedTuple):
    """What the keys say about CSV files. It is a file's `detail`, where they are set."""

    header_line: int = 0  # From 1. With 0, it is found.
    quoting: bool | Literal["auto"] = "auto"

    @property
    def csv_rule(self) -> Any:
        return csv.QUOTE_NONE if self.quoting is False else csv.QUOTE_MINIMAL


class Header(NamedTuple):
    """A line of the file, taken as its header."""

    names: list[str]
    delimiter: str
    number: int  # Of the line, from 1.
    line: str
    end: int  # The offset after the line.

    @property
    def filled(self) -> list[str]:
        """The cells that are not empty."""
        return [name for name in self.names if name.strip()]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as in "id, text" and in prose."""
        named = max((index + 1 for index, name in enumerate(self.names) if name.strip()), default=0)
        return named > 1 and all(name == f" {name.strip()}" for name in self.names[1:named])

    @property
    def has_number(self) -> bool:
        return any(map(_NUMBER.fullmatch, self.names))

    def has(self, columns: Columns) -> bool:
        """Returns whether the line names the first of the columns, or one that may take its place."""
        return not set(map(fold, self.names)).isdisjoint(map(fold, (columns.names[0], *columns.alternatives)))


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    file = part.file
    dialect: Dialect = file.detail or Dialect()
    csv.field_size_limit(MAX_RECORD_BYTES)
    header = _find_header(file, columns, dialect)
    if not header:
        return
    names = header.names
    matched = columns.match(names, file.path)
    indices = [None if name is None else names.index(name) for name in matched]
    min_cells = max(index + 1 for index, name in enumerate(names) if name.strip())
    may_be_unquoted = dialect.quoting == "auto" and header.delimiter in _UNQUOTED_DELIMITERS

    with decoding.open_text(file) as text:
        total = file.size if text.has_random_access else text.size()
        row_start = cursor.offset or header.end
        row_lines: list[str] = []

        def place() -> str:
            return decoding.place(file, row_start + 1)

        def lines() -> Iterator[str]:
            for line in text.lines(row_start):
                row_lines.append(text.decode(line).replace("\r\n", "\n"))
                yield row_lines[-1]

        rows = csv.reader(
            lines(),
            delimiter=header.delimiter,
            quoting=dialect.csv_rule,
            strict=True,
            skipinitialspace=header.is_spaced,
        )
        try:
            for number, row in enumerate(rows, cursor.number):
                if may_be_unquoted and len(row_lines) > 1 and _are_rows(row_lines, header):
                    raise Refusal(
                        f'{place()} has a cell that begins with ", and the next {len(row_lines) - 1} '
                        "line(s) may be its text or rows of their own. "
                        "Set csv_quoting=false if quotes are text, or true if they enclose cells."
                    )
                if part.takes(number) and _is_data(row, header):
                    if len(row) < min_cells or any(cell.strip() for cell in row[len(names) :]):
                        raise Refusal(
                            f"{place()} has {len(row)} cells, but the header has {len(names)}. "
                            + _advice_on_cells(header, dialect, row_lines)
                        )
                    values = [None if index is None or index >= len(row) else row[index] for index in indices]
                    cells = columns.cells(matched, values)
                    yield Record(cells, Cursor(text.offset, number + 1), part.progress_at(text.offset, total))
                row_start = text.offset
                row_lines.clear()
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(place()) from None
            cause = str(error).replace(_NO_DELIMITER, ",").replace("\t", "\\t")
            if "new-line" in cause:
                raise Refusal(f"{place()} has a lone CR in a cell. Remove it, or put quotes around the cell.") from None
            advice = 'Set csv_quoting=false if quotes are text. Else close each, and write one inside a cell as "".'
            raise Refusal(f"{place()} is not CSV: {cause}. {advice}") from None


def _is_data(row: list[str], header: Header) -> bool:
    is_blank = not any(cell.strip(" \t\x1a") for cell in row)
    repeats_header = len(header.names) > 1 and row == header.names  # As where files were joined.
    return not is_blank and not repeats_header


def _are_rows(lines: list[str], header: Header) -> bool:
    """Returns whether each line has as many cells as the header, if quotes count for nothing."""
    return all(line.count(header.delimiter) == len(header.names) - 1 for line in lines if line.strip())


def _advice_on_cells(header: Header, dialect: Dialect, lines: list[str]) -> str:
    if dialect.quoting is False:
        return f"With csv_quoting=false, no cell can hold {header.delimiter!r} or a line break. Mend it, or that key."
    if _are_rows(lines, header):
        return "Set csv_quoting=false if its quotes are text."
    return f"Put quotes around a cell that holds {header.delimiter!r} or a line break."


def _find_header(file: File, columns: Columns, dialect: Dialect) -> Header | None:
    """Returns the header, or None for a file without any text.

    Unless the dialect names it, it is the first line with the column's name. A line with nothing but that name is the
    header of a single column, unless a wider header follows at once. It was a title then.
    """
    seen: list[Header] = []
    with decoding.open_text(file) as text:
        numbered = itertools.islice(enumerate(text.lines(), 1), max(dialect.header_line - 1, 0), None)
        lines = (
            _split(text.decode(line), columns, number, text.offset, dialect)
            for number, line in numbered
            if line.strip()
        )
        for header in itertools.islice(lines, 1 if dialect.header_line else _MAX_TITLE_LINES):
            if header.has(columns):
                break
            seen.append(header)
        else:
            if dialect.header_line > 1 and not seen:
                raise Refusal(f"{file.path} ends before csv_header_line={dialect.header_line}. Lower that.")
            if not any(line.filled for line in seen):
                return None
            raise _absent(file, columns, max(seen[:5], key=lambda line: len(line.filled)))
        if len(header.filled) == 1 and not dialect.header_line:
            for following in itertools.islice(lines, _LINES_AFTER_LONE_NAME):
                is_prose = any(name != name.strip() for name in following.names)  # As in "yes, text".
                if following.has(columns) and len(following.filled) > 1 and not is_prose:
                    seen.append(header)
                    header = following
                    break
    if not dialect.header_line:
        _check_guess(file, columns, header, seen)
    return header if len(header.names) > 1 else header._replace(delimiter=_NO_DELIMITER)


def _check_guess(file: File, columns: Columns, header: Header, above: list[Header]) -> None:
    """A row of data can hold the column's name too. This refuses a header that may be such a row."""
    for index, line in enumerate(above):
        if _may_head_a_table(line, [*above[index + 1 :], header]):
            listed = ", ".join(name.strip()[:40] for name in line.filled[:30])
            raise Refusal(
                f"{file.path} has no column {columns.names[0]} in line {line.number}. Its columns: {listed}.\n"
                f"Set {columns.key}, or csv_header_line={header.number} if that line is the header, and no data."
            )
    titles = [line for line in above if line.filled and not re.fullmatch(r"sep=.", line.line)]
    if titles:
        console.warn_once(
            f"{file.path}: line {header.number} is taken as the header, and the lines above it are not read. "
            "csv_header_line settles that."
        )
    elif header.has_number:
        console.warn_once(
            f"{file.path}: line {header.number} is taken as the header, though it has a number. "
            "Add a header if the file has none, or set csv_header_line."
        )


def _may_head_a_table(line: Header, below: list[Header]) -> bool:
    """Returns whether a line has several names, and the row below it as many cells. `below` ends with the guess."""
    guess = below[-1]
    is_prose = line.is_spaced and not guess.is_spaced
    is_label = line.has_number and not guess.has_number  # As in "Exported,2025-01-31".
    has_names = len(line.filled) > 1 or (guess.has_number and bool(line.filled))
    if len(line.names) < 2 or not has_names or is_prose or is_label:
        return False
    rows = csv.reader((following.line for following in below), delimiter=line.delimiter)
    return len(next(rows)) == len(line.names)


def _absent(file: File, columns: Columns, line: Header) -> Refusal:
    if line.has_number:
        columns = columns._replace(other_fix=", or add a header if the first line is data")
    return columns.absent(columns.names[0], line.names, file.path)


def _split(line: str, columns: Columns, number: int, end: int, dialect: Dialect) -> Header:
    """Splits a line by the delimiter that brings out the column's name; of several, the one with most cells."""
    line = line[: 2**16].strip("\r\n").replace("\r", " ")
    splits = [
        Header(
            next(csv.reader([line], delimiter=delimiter, quoting=dialect.csv_rule), []), delimiter, number, line, end
        )
        for delimiter in _DELIMITERS
    ]
    return max(splits, key=lambda split: (split.has(columns), len(split.names)))
