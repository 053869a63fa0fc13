"""CSV and TSV, as spreadsheets save them: with any of the usual delimiters, and perhaps titles above the header."""

import csv
from collections.abc import Iterator

from MaxText.data.formats import decoding
from MaxText.data.formats.csv_header import NO_DELIMITER, Dialect, Header, find_header
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Cursor, Part, Record, too_large
from MaxText.errors import Refusal

_UNQUOTED_DELIMITERS = "\t|"  # Prose has none of these, so many writers put no quotes around cells.


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    file = part.file
    dialect: Dialect = file.detail or Dialect()
    csv.field_size_limit(MAX_RECORD_BYTES)
    header = find_header(file, columns, dialect)
    if not header:
        return
    names = header.names
    matched = columns.match(names, file.path)
    indices = [None if name is None else names.index(name) for name in matched]
    min_cells = max(index + 1 for index, name in enumerate(names) if name.strip())
    may_be_unquoted = dialect.quoting == "auto" and header.delimiter in _UNQUOTED_DELIMITERS

    with decoding.open_text(file.path, file.encoding) as text:
        total = file.size if text.has_random_access else text.size(file)
        row_start = cursor.offset or header.end
        row_lines: list[str] = []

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
                        f'{text.place(row_start + 1)} has a cell that begins with ", and the next {len(row_lines) - 1} '
                        "line(s) may be its text or rows of their own. "
                        "Set csv_quoting=false if quotes are text, or true if they enclose cells."
                    )
                if part.takes(number) and _is_data(row, header):
                    if len(row) < min_cells or any(cell.strip() for cell in row[len(names) :]):
                        raise Refusal(
                            f"{text.place(row_start + 1)} has {len(row)} cells, but the header has {len(names)}. "
                            + _advice_on_cells(header, dialect, row_lines)
                        )
                    values = [None if index is None or index >= len(row) else row[index] for index in indices]
                    cells = columns.cells(matched, values)
                    yield Record(cells, Cursor(text.offset, number + 1), part.progress_at(text.offset, total))
                row_start = text.offset
                row_lines.clear()
        except csv.Error as error:
            place = text.place(row_start + 1)
            if "field limit" in str(error):
                raise too_large(place) from None
            cause = str(error).replace(NO_DELIMITER, ",").replace("\t", "\\t")
            if "new-line" in cause:
                raise Refusal(f"{place} has a lone CR in a cell. Remove it, or put quotes around the cell.") from None
            advice = 'Set csv_quoting=false if quotes are text. Else close each, and write one inside a cell as "".'
            raise Refusal(f"{place} is not CSV: {cause}. {advice}") from None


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
