"""ArrayRecord files of tf.train.Example, read through Grain."""

import collections
import contextlib
import functools
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

from MaxText import storage
from MaxText.data.formats import tfrecord
from MaxText.data.formats.files import File
from MaxText.data.formats.records import Columns, Cursor, Part, Record, damaged

_RECORDS_PER_READ = 256
_COPIES_KEPT = 4
_locks: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    from grain.sources import ArrayRecordDataSource

    path = part.file.path
    try:
        with _on_local_disk(part.file) as local, ArrayRecordDataSource(local, {"max_parallelism": "0"}) as source:
            wanted = part.numbers(len(source), cursor)
            for first in range(0, len(wanted), _RECORDS_PER_READ):
                numbers = wanted[first : first + _RECORDS_PER_READ]
                for number, content in zip(numbers, source.__getitems__(numbers), strict=True):
                    cells = tfrecord.example_cells(content, columns, f"{path}, record {number + 1}")
                    yield Record(cells, Cursor(0, number + 1), part.progress(len(source), number + 1))
    except RuntimeError:
        raise damaged(path) from None


@contextlib.contextmanager
def _on_local_disk(file: File) -> Iterator[str]:
    """Copies a file out of a bucket, which the library would open with a client and credentials of its own."""
    if not file.remote:
        yield file.path
        return
    with _locks[file.path]:  # Streams that share the file wait for one copy.
        copy = _copy(file.path, file.version)
    yield copy.name


@functools.lru_cache(_COPIES_KEPT)
def _copy(path: str, version: str) -> IO[bytes]:
    """Returns a temporary file, which is removed once it is neither remembered nor in use."""
    copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
    with storage.open_bytes(path) as stream:
        shutil.copyfileobj(stream, copy, 2**24)
    copy.flush()
    return copy
