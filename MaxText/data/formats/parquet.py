"""Parquet, read a few rows at a time."""

from collections.abc import Iterator
from typing import Any

from MaxText import storage
from MaxText.data.formats.records import Columns, Cursor, Part, Record
from MaxText.errors import Refusal

_ROWS_PER_READ = 256


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    path = part.file.path
    try:
        with storage.open_bytes(path) as stream:
            file = pyarrow.parquet.ParquetFile(
                stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            names = columns.match(file.schema_arrow.names, path)
            count = file.metadata.num_rows
            present = list(dict.fromkeys(name for name in names if name))
            for number, row in _rows(file, present, part.numbers(count, cursor)):
                yield Record([row.get(name) for name in names], Cursor(0, number + 1), part.progress(count, number + 1))
    except pyarrow.ArrowException as error:
        raise Refusal(f"{path} is not a sound Parquet file: {error!s:.200}\nCopy it again, or leave it out.") from None


def _rows(file: Any, names: list[str], wanted: range) -> Iterator[tuple[int, dict[str | None, Any]]]:
    """Yields the wanted rows with their numbers. A row group can only be read from its start."""
    group_stop = 0
    for group in range(file.num_row_groups):
        first = group_stop
        group_stop += file.metadata.row_group(group).num_rows
        if group_stop <= wanted.start:
            continue
        for batch in file.iter_batches(_ROWS_PER_READ, [group], names, use_threads=False):
            if first >= wanted.stop:
                return
            numbers = range(max(first, wanted.start), min(first + len(batch), wanted.stop))
            if numbers:
                yield from zip(numbers, batch.slice(numbers.start - first, len(numbers)).to_pylist(), strict=True)
            first += len(batch)
