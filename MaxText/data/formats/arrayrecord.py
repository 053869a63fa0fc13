"""ArrayRecord files of tf.train.Example, read through Grain."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator

from MaxText import storage
from MaxText.data.corpus.files import File
from MaxText.data.formats import tf_example
from MaxText.data.formats.records import Columns, Cursor, Part, Record, damaged

_RECORDS_PER_READ = 256


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    from grain.sources import ArrayRecordDataSource

    path = part.file.path
    try:
        with _on_local_disk(part.file) as local, ArrayRecordDataSource(local, {"max_parallelism": "0"}) as source:
            wanted = part.numbers(len(source), cursor)
            for first in range(0, len(wanted), _RECORDS_PER_READ):
                numbers = wanted[first : first + _RECORDS_PER_READ]
                for number, content in zip(numbers, source.__getitems__(numbers), strict=True):
                    cells = tf_example.cells(content, columns, f"{path}, record {number + 1}")
                    yield Record(cells, Cursor(0, number + 1), part.progress(len(source), number + 1))
    except RuntimeError:
        raise damaged(path) from None


@contextlib.contextmanager
def _on_local_disk(file: File) -> Iterator[str]:
    """Copies a file out of a bucket, which the library would open with a client and credentials of its own."""
    if not file.remote:
        yield file.path
        return
    with tempfile.NamedTemporaryFile() as copy:
        with storage.open_bytes(file.path) as stream:
            shutil.copyfileobj(stream, copy, 2**24)
        copy.flush()
        yield copy.name
