"""Parquet, read a few rows at a time."""

from collections.abc import Iterator

from MaxText.data.corpus.files import open_bytes
from MaxText.data.formats.records import Columns, Mark, Part, Record
from MaxText.errors import Refusal


def read_parquet(part: Part, columns: Columns, mark: Mark) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    path = part.file.path
    try:
        with open_bytes(path) as stream:
            file = pyarrow.parquet.ParquetFile(
                stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            names, total = columns.match(file.schema_arrow.names, path), file.metadata.num_rows
            wanted, end = part.rows(total, mark), 0
            for group in range(file.num_row_groups):
                number, end = end, end + file.metadata.row_group(group).num_rows
                if end <= wanted.start:
                    continue
                for batch in file.iter_batches(256, [group], list(filter(None, names)), use_threads=False):
                    if number >= wanted.stop:
                        return
                    first, number = number, number + len(batch)
                    numbers = range(max(first, wanted.start), min(number, wanted.stop))
                    rows = batch.slice(numbers.start - first, len(numbers)).to_pylist() if numbers else []
                    for row, values in zip(numbers, rows, strict=True):
                        yield Record([values.get(name) for name in names], Mark(0, row + 1), (row + 1) / total)
    except pyarrow.ArrowException as error:
        raise Refusal(f"{path} is not a sound Parquet file: {error!s:.200}\nCopy it again, or leave it out.") from None
