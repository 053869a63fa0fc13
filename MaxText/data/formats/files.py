"""A data file, and the digest by which a set of them is recognised."""

import contextlib
import dataclasses
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from MaxText import storage
from MaxText.errors import Refusal

_HASHED_WHOLE = 2**29  # Bytes of a corpus. Hashing this many on a local disk takes a fraction of a second.
_NAMED_FILES = 8
_SAMPLED_FILES = 16
_SAMPLE_BYTES = 2**16
_FETCHED_BYTES = 2**15  # The fewest that are asked of a bucket at a time.
_ARRAYS_REMEMBERED = 16
_of_thread = threading.local()  # What each thread has last fetched of an array, since threads read far apart.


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
    side_files: tuple["File", ...] = dataclasses.field(default=(), repr=False)  # Such as its index.
    # What else decides its records, where its name and bytes do not. It is part of the corpus's digest.
    reading: str = dataclasses.field(default="", repr=False)

    @classmethod
    def at(cls, path: str, info: storage.FileInfo | None = None) -> "File":
        """Describes the file at `path`. `info` from a listing saves asking for it again."""
        size, version = info or storage.stat(path)
        return cls(path, size, version=str(version))

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def remote(self) -> bool:
        return storage.is_remote(self.path)

    def head(self, size: int) -> bytes:
        """Returns the first `size` bytes as they are stored, or all if there are fewer."""
        return storage.read_range(self.path, 0, min(size, self.size)) if self.size else b""


class Listing:
    """The files that a glob or folder matched, and the way to those beside them, which it may not have matched."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = list(files)
        self._matched = {file.path: file for file in files}
        self._others: dict[str, File | None] = {}

    def __contains__(self, path: str) -> bool:
        return path in self._matched

    def find(self, path: str) -> File | None:
        """Returns the file at a path, if there is one."""
        if path in self._matched:
            return self._matched[path]
        if path not in self._others:
            self._others[path] = File.at(path) if storage.is_file(path) else None
        return self._others[path]


class StoredArray:
    """A flat array within a file, read by slices: through a memory map, or in ranges from a bucket."""

    def __init__(self, file: File, dtype: Any, offset: int, count: int) -> None:
        self._file = file
        self._remote = file.remote
        self._dtype = np.dtype(dtype)
        self._offset = offset  # In bytes.
        self._count = count
        self._last_map: Callable[[], np.ndarray | None] = lambda: None  # Weak, so that `_mapped` can close it.

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, wanted: slice) -> np.ndarray:
        if not self._remote:
            return self._map()[wanted]
        start, stop, _ = wanted.indices(self._count)
        fetched = _of_thread.__dict__.setdefault("fetched", {})
        first, values = fetched.pop(self, (0, np.empty(0, self._dtype)))
        if not first <= start <= stop <= first + len(values):
            # The documents of a sequence follow each other, so it pays to fetch more than one.
            first = start
            values = self._fetch(start, min(max(stop, start + _FETCHED_BYTES // self._dtype.itemsize), self._count))
        fetched[self] = (first, values)
        if len(fetched) > _ARRAYS_REMEMBERED:
            del fetched[next(iter(fetched))]
        return values[start - first : stop - first]

    def _map(self) -> np.ndarray:
        values = self._last_map()
        if values is None:
            values = _mapped(self._file.path, self._file.version, self._dtype, self._offset, self._count)
            self._last_map = weakref.ref(values)
        return values

    def _fetch(self, start: int, stop: int) -> np.ndarray:
        size = self._dtype.itemsize
        content = storage.read_range(self._file.path, self._offset + start * size, self._offset + stop * size)
        if len(content) < (stop - start) * size:
            raise Refusal(f"{self._file.path} has been cut short since it was opened. Restore it, and start again.")
        return np.frombuffer(content, self._dtype)


@functools.lru_cache(256)  # Each map holds a file descriptor, and a corpus may have thousands of files.
def _mapped(path: str, version: str, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
    if not count:
        return np.empty(0, dtype)
    with open(path, "rb", buffering=0) as file:  # np.memmap takes several times as long to open a file.
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype, count, offset)


def write_once(path: str, blocks: Iterable[bytes]) -> File:
    """Returns a file under `token_cache_dir`, after writing it if it is not there. Several hosts may do so at once."""
    if os.path.exists(path):
        return File.at(path)
    folder = os.path.dirname(path)
    draft = f"{path}.{os.urandom(8).hex()}"
    try:
        os.makedirs(folder, exist_ok=True)
        with open(draft, "wb") as file:
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise Refusal(f"{folder} cannot be written: {error.strerror}. Set token_cache_dir to another.") from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)
    return File.at(path)


def named(files: Sequence[File], root: int | None = None) -> str:
    """Returns the first few names of some files, for a message. With `root`, their paths from that character on."""
    names = sorted({file.name if root is None else file.path[root:] for file in files})
    more = f" and {len(names) - _NAMED_FILES:,} more" if len(names) > _NAMED_FILES else ""
    return ", ".join(names[:_NAMED_FILES]) + more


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
    samples = [
        (file.path, start, min(start + _SAMPLE_BYTES, file.size))
        for file in files[::stride]
        if file.size
        for start in (0, file.size // 2, max(file.size - _SAMPLE_BYTES, 0))
    ]
    for content in storage.each(lambda sample: storage.read_range(*sample), samples):
        digest.update(content)
    return digest.hexdigest()


def is_hashed_whole(files: Sequence[File]) -> bool:
    """Returns whether the digest of these files covers every byte."""
    return sum(file.size for file in files) <= _HASHED_WHOLE
