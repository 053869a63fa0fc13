"""Parquet, read a few rows at a time."""

import bisect
import io
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from MaxText import storage
from MaxText.data.formats.files import File
from MaxText.data.formats.records import Columns, Cursor, Part, Record
from MaxText.data.scratch import ScratchFile
from MaxText.errors import Refusal

MAGIC = b"PAR1"
_ROWS_PER_READ = 256
_LARGE_GROUP_BYTES = 2**22  # In a smaller row group, passing over rows costs less than sharing them.

_shared_groups: "weakref.WeakValueDictionary[tuple, _SharedGroup]" = weakref.WeakValueDictionary()
_shared_groups_lock = threading.Lock()


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    import pyarrow

    path = part.file.path
    try:
        with storage.open_bytes(path) as stream:
            parquet = _open(stream)
            names = columns.match(parquet.schema_arrow.names, path)
            count = parquet.metadata.num_rows
            present = list(dict.fromkeys(name for name in names if name))
            for number, row in _rows(part, parquet, present, part.numbers(count, cursor)):
                cells = columns.cells(names, [row.get(name) for name in names])
                yield Record(cells, Cursor(0, number + 1), part.progress(count, number + 1))
    except pyarrow.ArrowException as error:
        raise Refusal(
            f"{path} is not an intact Parquet file: {error!s:.200}\nCopy it again, or leave it out."
        ) from None


def _open(stream: Any) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


def _rows(part: Part, parquet: Any, names: list[str], wanted: range) -> Iterator[tuple[int, dict[str | None, Any]]]:
    """Yields the wanted rows with their numbers."""
    group_stop = 0
    for group in range(parquet.num_row_groups):
        metadata = parquet.metadata.row_group(group)
        group_start = group_stop
        group_stop += metadata.num_rows
        if group_start >= wanted.stop:
            return
        if group_stop <= wanted.start:
            continue
        if part.start and group_start < wanted.start and metadata.total_byte_size > _LARGE_GROUP_BYTES:
            batches = _shared(part.file, group, names).batches_from(wanted.start - group_start)
        else:
            batches = _numbered_batches(parquet, group, names)
        for first_in_group, batch in batches:
            first = group_start + first_in_group
            numbers = range(max(first, wanted.start), min(first + len(batch), wanted.stop))
            if numbers:
                yield from zip(numbers, batch.slice(numbers.start - first, len(numbers)).to_pylist(), strict=True)
            if first + len(batch) >= wanted.stop:
                return


def _numbered_batches(parquet: Any, group: int, names: list[str]) -> Iterator[tuple[int, Any]]:
    """Yields a row group's batches, each after the number of its first row."""
    first = 0
    for batch in parquet.iter_batches(_ROWS_PER_READ, [group], names, use_threads=False):
        yield first, batch
        first += len(batch)


def _shared(file: File, group: int, names: list[str]) -> "_SharedGroup":
    key = (file.path, file.version, group, *names)
    with _shared_groups_lock:
        shared = _shared_groups.get(key)
        if shared is None:
            shared = _SharedGroup(file, group, names)
            _shared_groups[key] = shared
        return shared


class _SharedGroup:
    """A row group that several streams enter midway.

    It can only be decoded from its start. So that is done once, as far as any of them needs, into a scratch file.
    """

    def __init__(self, file: File, group: int, names: list[str]) -> None:
        self._decoded = _decode(file, group, names)
        self._scratch = ScratchFile()
        self._offsets = [0]  # Of each batch in the scratch file, and the end of the last.
        self._first_rows = [0]
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def batches_from(self, row: int) -> Iterator[tuple[int, Any]]:
        """Yields the batches from the one that has `row` on, each after the number of its first row."""
        import pyarrow.ipc

        while self._decode_past(row):
            index = bisect.bisect_right(self._first_rows, row) - 1
            content = self._scratch.read(self._offsets[index], self._offsets[index + 1])
            yield self._first_rows[index], pyarrow.ipc.open_stream(content).read_next_batch()
            row = self._first_rows[index + 1]

    def _decode_past(self, row: int) -> bool:
        """Returns whether the group has that row."""
        with self._lock:
            while self._first_rows[-1] <= row:
                if self._error:  # Each stream must fail, or the later ones would take it for the group's end.
                    raise self._error
                try:
                    batch = next(self._decoded, None)
                    if batch is None:
                        return False
                    self._scratch.append(_serialized(batch))
                except Exception as error:
                    self._error = error
                    raise
                self._offsets.append(self._scratch.size)
                self._first_rows.append(self._first_rows[-1] + len(batch))
        return True


def _decode(file: File, group: int, names: list[str]) -> Iterator[Any]:
    with storage.open_bytes(file.path) as stream:
        yield from _open(stream).iter_batches(_ROWS_PER_READ, [group], names, use_threads=False)


def _serialized(batch: Any) -> bytes:
    """Returns a batch as an Arrow stream of its own, which has its schema and dictionaries."""
    import pyarrow.ipc

    sink = io.BytesIO()
    with pyarrow.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()
