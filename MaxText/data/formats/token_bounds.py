"""Finds the documents of a flat token file once, and keeps their bounds in a file that is mapped into memory.

That file is little-endian int64: the place of each document's first id, then the end of the last. Its name has the
format's version, and a digest of all that decides its content.
"""

import csv
import io
import itertools
import os
from collections.abc import Iterator

import numpy as np
import xxhash

from MaxText import storage
from MaxText.data.corpus.files import File, write_once
from MaxText.data.formats import decoding
from MaxText.data.formats.records import damaged, naming_faults
from MaxText.data.formats.tokens import Layout
from MaxText.errors import Refusal

_FORMAT = 1
_BOUND = np.dtype("<i8")
_IDS_PER_READ = 2**21
_ENDS_PER_READ = 2**16
_HASHED_BYTES = 2**12


def from_index(index: File, folder: str) -> File:
    """Returns the bounds that datatrove's .index or Dolma's .csv.gz lists."""
    ends = _datatrove_ends(index) if index.name.endswith(".index") else _dolma_ends(index)
    return _stored(index, "index", ends, folder)


def from_ids(file: File, layout: Layout, folder: str) -> File:
    """Returns the bounds that a separator and the rows of a matrix make."""
    rules = repr((layout.dtype.str, layout.separator, layout.separator_leads))
    return _stored(file, rules, _marked_ends(file, layout), folder)


def last(bounds: File) -> int:
    """Returns the number of ids that the bounds cover."""
    return int.from_bytes(storage.read_range(bounds.path, bounds.size - _BOUND.itemsize), "little")


def _stored(source: File, rules: str, ends: Iterator[np.ndarray], folder: str) -> File:
    def blocks() -> Iterator[bytes]:
        before = np.zeros(1, _BOUND)
        yield before.tobytes()
        with naming_faults(source.path):
            for block in ends:
                bounds = np.concatenate([before, block], dtype=_BOUND)
                if (bounds[1:] < bounds[:-1]).any():
                    raise damaged(source.path)
                yield bounds[1:].tobytes()
                before = bounds[-1:]

    place = source.path if source.remote else os.path.abspath(source.path)
    inputs = repr((place, source.size, source.version, rules)).encode() + source.head(_HASHED_BYTES)
    return write_once(os.path.join(folder, f"v{_FORMAT}-{xxhash.xxh3_128_hexdigest(inputs)}.bin"), blocks())


def _datatrove_ends(index: File) -> Iterator[np.ndarray]:
    """The index has each document's end, in ids, as uint64."""
    if index.size % _BOUND.itemsize:
        raise damaged(index.path)
    with storage.open_bytes(index.path) as stream:
        while block := stream.read(_ENDS_PER_READ * _BOUND.itemsize):
            yield np.frombuffer(block, _BOUND)


def _dolma_ends(index: File) -> Iterator[np.ndarray]:
    """Each row has a document's start and end, in ids, and then where its text came from."""
    end = 0
    with decoding.open_decompressed(index.path) as (stream, _):
        rows = filter(None, csv.reader(io.TextIOWrapper(stream, "latin-1", newline="")))
        while block := list(itertools.islice(rows, _ENDS_PER_READ // 8)):
            ends = []
            for row in block:
                if len(row) < 2 or row[0] != str(end) or not row[1].isdecimal():
                    raise Refusal(
                        f"{index.path} is not Dolma's list of documents: the one at id {end} is {','.join(row)!r:.60}. "
                        "Copy it again, or move it away and set token_file_separator."
                    )
                end = int(row[1])
                ends.append(end)
            yield np.array(ends, _BOUND)


def _marked_ends(file: File, layout: Layout) -> Iterator[np.ndarray]:
    """A file may begin or end in the middle of a document. That part is a document too, so no id is left out."""
    with storage.open_bytes(file.path) as stream:
        stream.seek(layout.offset)
        for start in range(0, layout.count, _IDS_PER_READ):
            stop = min(start + _IDS_PER_READ, layout.count)
            ends = np.empty(0, _BOUND)
            if layout.separator is not None:
                ids = np.frombuffer(stream.read((stop - start) * layout.dtype.itemsize), layout.dtype)
                ends = start + np.flatnonzero(ids == layout.separator) + (0 if layout.separator_leads else 1)
            if layout.row_length:
                ends = np.union1d(ends, np.arange(start + -start % layout.row_length, stop, layout.row_length))
            yield ends[(ends > 0) & (ends < layout.count)]
    yield np.array([layout.count])
