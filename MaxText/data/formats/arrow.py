"""Arrow files, as a stream or with a footer (Feather), and the folders that `datasets` makes of them."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from MaxText import storage
from MaxText.data.formats.files import File, Listing
from MaxText.data.formats.records import Columns, Cursor, Part, Record, damaged
from MaxText.errors import Refusal

MAGIC = b"ARROW1"  # Of a file with a footer.
_STATE = "state.json"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_ROWS_PER_READ = 256


def unlisted(listing: Listing) -> list[File]:
    """Returns the Arrow files that lie in a folder of `save_to_disk`, but are not its data: caches of `map`."""
    others = []
    for state in listing.files:
        if state.name == _STATE and (paths := _data_files(state)):
            for path in paths:
                if not listing.find(path):
                    raise Refusal(f"{path} is in {state.path}, but is missing. Copy the whole folder.")
            folder = os.path.dirname(state.path)
            beside = (file for file in listing.files if os.path.dirname(file.path) == folder)
            others += [file for file in beside if file.name.endswith(".arrow") and file.path not in paths]
    return others


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    """Yields the rows that fall into the part, where each batch's rows are spread evenly over the batch's bytes.

    Parts cannot go by the number of rows, since a stream does not tell that.
    """
    import pyarrow

    file = part.file
    try:
        with _opened(file) as source:
            first_row = 0
            for batch, start, stop in _batches(source, file):
                if start >= part.stop:
                    return
                if stop > part.start and first_row + len(batch) > cursor.number:
                    yield from _records(part, columns, batch, range(start, stop), first_row, cursor)
                first_row += len(batch)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = storage.reason(error)
        raise Refusal(f"{file.path} is not an intact Arrow file: {cause}\nCopy it again, or leave it out.") from None


def _records(part: Part, columns: Columns, batch: Any, span: range, first_row: int, cursor: Cursor) -> Iterator[Record]:
    """Yields a part's rows of a batch, which stands for the bytes in `span`."""
    names = columns.match(batch.schema.names, part.file.path)
    batch = batch.select(list(dict.fromkeys(filter(None, names))))
    low = max(len(batch) * (part.start - span.start) // len(span), cursor.number - first_row, 0)
    high = min(len(batch) * (part.stop - span.start) // len(span), len(batch))
    for first in range(low, high, _ROWS_PER_READ):
        rows = batch.slice(first, min(_ROWS_PER_READ, high - first))
        rows.validate(full=True)  # Arrow trusts the offsets in a file, and would read outside it.
        for done, row in enumerate(rows.to_pylist(), first + 1):
            progress = (span.start + len(span) * done / len(batch)) / part.file.size
            cells = columns.cells(names, [row.get(name) for name in names])
            yield Record(cells, Cursor(0, first_row + done), progress)


def _opened(file: File) -> contextlib.AbstractContextManager[Any]:
    """In a map of the file, passing over a batch costs no more than reading its header."""
    import pyarrow

    return storage.open_bytes(file.path) if file.remote else pyarrow.memory_map(file.path)


def _batches(source: Any, file: File) -> Iterator[tuple[Any, int, int]]:
    """Yields each batch of rows, with the start and the end of the bytes that it stands for."""
    import pyarrow.ipc

    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    if file.head(len(MAGIC)) == MAGIC:
        reader = pyarrow.ipc.open_file(source, options=options)
        count = reader.num_record_batches
        for index in range(count):
            yield reader.get_batch(index), file.size * index // count, file.size * (index + 1) // count
        return
    # Arrow takes a stream that was cut between two batches for a whole one.
    if storage.read_range(file.path, max(file.size - len(_END_OF_STREAM), 0), file.size) != _END_OF_STREAM:
        raise damaged(file.path)
    start = 0
    for batch in pyarrow.ipc.open_stream(source, options=options):
        stop = source.tell()
        yield batch, start, stop
        start = stop


def _data_files(state: File) -> list[str]:
    """Returns the paths of a saved data set's files, or none if this state.json is something else."""
    try:
        entries = json.loads(storage.read_range(state.path))["_data_files"]
        return [os.path.join(os.path.dirname(state.path), entry["filename"]) for entry in entries]
    except (ValueError, KeyError, TypeError):
        return []
