"""A data file, and the digest by which a set of them is recognised."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from MaxText import storage

_HASHED_WHOLE = 2**29  # Bytes of a corpus. Hashing this many on a local disk takes a fraction of a second.
_SAMPLED_FILES = 16
_SAMPLE_BYTES = 2**16
_FETCHED_ITEMS = 2**14  # The fewest that are asked of a bucket at a time.


@dataclasses.dataclass(frozen=True)
class File:
    """One file of a corpus. The `repr` is part of some caches' names, so new fields stay out of it."""

    path: str
    size: int
    format: str = "text"  # A name in `formats.table`.
    version: str = ""  # Changes with any write.
    detail: Any = None  # What the format's reader needs besides the path.
    encoding: str = dataclasses.field(default="", repr=False)  # Of a file of text. Empty if it is to be detected.
    records: range | None = dataclasses.field(default=None, repr=False)  # The records that count, if not all do.

    @classmethod
    def at(cls, path: str, info: storage.FileInfo | None = None) -> "File":
        """Describes the file at `path`. `info` from a listing saves asking for it again."""
        size, version = info or storage.stat(path)
        return cls(path, size, version=str(version))

    @property
    def remote(self) -> bool:
        return storage.is_remote(self.path)


class StoredArray:
    """A flat array within a file, read by slices: through a memory map, or in ranges from a bucket."""

    def __init__(self, file: File, dtype: Any, offset: int, count: int) -> None:
        self._file = file
        self._remote = file.remote
        self._dtype = np.dtype(dtype)
        self._offset = offset  # In bytes.
        self._count = count
        self._fetched = (0, np.empty(0, dtype))  # The first index and the values, as one so that threads see a pair.

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, wanted: slice) -> np.ndarray:
        start, stop, _ = wanted.indices(self._count)
        if not self._remote:
            return _mapped(self._file.path, self._file.version, self._dtype, self._offset, self._count)[start:stop]
        first, values = self._fetched
        if not first <= start <= stop <= first + len(values):
            # The documents of a sequence follow each other, so it pays to fetch more than one.
            first = start
            values = self._fetch(start, min(max(stop, start + _FETCHED_ITEMS), self._count))
            self._fetched = (first, values)
        return values[start - first : stop - first]

    def _fetch(self, start: int, stop: int) -> np.ndarray:
        size = self._dtype.itemsize
        content = storage.read_range(self._file.path, self._offset + start * size, self._offset + stop * size)
        return np.frombuffer(content, self._dtype)


@functools.lru_cache(256)  # Each map holds a file descriptor, and a corpus may have thousands of files.
def _mapped(path: str, version: str, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r", offset, (count,))) if count else np.empty(0, dtype)


def content_digest(files: Sequence[File]) -> str:
    """Returns a hash of the files' sizes and content, or of samples if it is large. Paths and times do not count."""
    digest = xxhash.xxh3_128(repr([file.size for file in files]).encode())
    if is_hashed_whole(files):
        for file in files:
            with storage.open_bytes(file.path) as stream:
                while block := stream.read(2**22):
                    digest.update(block)
        return digest.hexdigest()
    stride = -(-len(files) // _SAMPLED_FILES)
    for file in files[::stride]:
        if file.size:
            for start in (0, file.size // 2, max(file.size - _SAMPLE_BYTES, 0)):
                digest.update(storage.read_range(file.path, start, min(start + _SAMPLE_BYTES, file.size)))
    return digest.hexdigest()


def is_hashed_whole(files: Sequence[File]) -> bool:
    """Returns whether the digest of these files covers every byte."""
    return sum(file.size for file in files) <= _HASHED_WHOLE
