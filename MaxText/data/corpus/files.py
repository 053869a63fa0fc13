"""Bytes of files that lie on disk or in a bucket."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import xxhash

from MaxText import storage

_HASHED_WHOLE = 2**29  # Bytes of a local corpus; hashing them takes a fraction of a second.
_SAMPLED_FILES, _SAMPLE_BYTES = 16, 2**16


@dataclasses.dataclass(frozen=True)
class File:
    path: str
    size: int
    format: str = "text"
    version: str = ""  # Changes with any write: the time of it, or the bucket's checksum.
    detail: Any = None  # What the format's reader needs besides the path.

    @property
    def remote(self) -> bool:
        return "://" in self.path


def bucket(path: str) -> Any:
    """The fsspec file system that epath also uses. It lists sizes and reads ranges, which epath cannot."""
    storage.locate(path)  # Refuses other schemes, and says how to install the client.
    import fsspec

    return fsspec.filesystem("gcs", use_listings_cache=False)


def open_bytes(path: str) -> BinaryIO:
    return bucket(path).open(path, "rb", block_size=2**20) if "://" in path else open(path, "rb", buffering=2**16)


def read_range(path: str, start: int = 0, stop: int | None = None) -> bytes:
    if "://" in path:
        return bucket(path).cat_file(path, start or None, stop)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(-1 if stop is None else stop - start)


def describe_file(path: str, listed: dict[str, Any] | None = None) -> File:
    """`listed` is the file's entry in a listing of its bucket."""
    if "://" not in path:
        stat = os.stat(path)
        return File(path, stat.st_size, version=str(stat.st_mtime_ns))
    listed = listed or bucket(path).info(path)
    return File(path, int(listed["size"]), version=str(listed.get("crc32c") or listed.get("updated")))


def is_file(path: str) -> bool:
    return bucket(path).isfile(path) if "://" in path else os.path.isfile(path)


class StoredArray:
    """A flat array in a file, read by slices."""

    def __init__(self, file: File, dtype: Any, offset: int, count: int) -> None:
        self._file, self._dtype, self._offset, self._count = file, np.dtype(dtype), offset, count
        self._fetched = 0, np.empty(0, dtype)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, wanted: slice) -> np.ndarray:
        start, stop, _ = wanted.indices(self._count)
        if not self._file.remote:
            return _mapped(self._file.path, self._file.version, self._dtype, self._offset, self._count)[start:stop]
        first, values = self._fetched
        if not first <= start <= stop <= first + len(values):  # A row's documents follow each other: fetch ahead.
            span = (start, min(max(stop, start + 2**14), self._count))
            content = read_range(self._file.path, *(self._offset + at * self._dtype.itemsize for at in span))
            first, values = self._fetched = start, np.frombuffer(content, self._dtype)
        return values[start - first : stop - first]


@functools.lru_cache(256)  # Each map holds a file descriptor, and a corpus may have thousands of files.
def _mapped(path: str, version: str, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r", offset, (count,))) if count else np.empty(0, dtype)


def content_digest(files: Sequence[File]) -> str:
    """Of sizes and samples of the content, or of all content where that is small. Paths and times do not count."""
    digest = xxhash.xxh3_128(repr([file.size for file in files]).encode())
    if hashed_whole(files):
        for file in files:
            with open_bytes(file.path) as stream:
                while block := stream.read(2**22):
                    digest.update(block)
        return digest.hexdigest()
    for file in files[:: -(-len(files) // _SAMPLED_FILES)]:
        for start in (0, file.size // 2, max(file.size - _SAMPLE_BYTES, 0)) if file.size else ():
            digest.update(read_range(file.path, start, min(start + _SAMPLE_BYTES, file.size)))
    return digest.hexdigest()


def hashed_whole(files: Sequence[File]) -> bool:
    return sum(file.size for file in files) <= _HASHED_WHOLE
