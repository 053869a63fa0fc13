"""A file of the token cache, with a checksum for each block. Two machines may write it at once, without a lock.

The content follows from the inputs alone, and every write goes to its own offset, so both write the same bytes to the
same places. NAME.sums has the xxh3-64 of each whole block. That of the unfinished last block is kept by the caller.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

_BLOCK = 2**16
_SUM = np.dtype("<u8")


class Damage(Exception):
    """A file does not hold what was written to it."""


def sums_of(path: Path) -> Path:
    return path.with_suffix(".sums")


def write_at(path: Path, offset: int, parts: Iterable[bytes]) -> int:
    """Writes the parts from `offset` on, with their checksums. Returns that of the unfinished last block."""
    first_block = offset // _BLOCK
    sums = []
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        file.seek(first_block * _BLOCK)
        unfinished = file.read(offset % _BLOCK)
        file.seek(offset)
        for part in parts:
            file.write(part)
            unfinished += part
            whole = len(unfinished) - len(unfinished) % _BLOCK
            view = memoryview(unfinished)
            sums += [xxhash.xxh3_64_intdigest(view[start : start + _BLOCK]) for start in range(0, whole, _BLOCK)]
            unfinished = unfinished[whole:]
        file.flush()
        os.fsync(file.fileno())
    with open(os.open(sums_of(path), os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        file.seek(first_block * _SUM.itemsize)
        file.write(np.array(sums, _SUM).tobytes())
        file.flush()
        os.fsync(file.fileno())
    return xxhash.xxh3_64_intdigest(unfinished)


class CheckedFile:
    """The first `count` values of a file, mapped into memory. Each block is verified before its first use.

    Without `last_sum`, the file is from a version that kept no checksums, and only its size is watched.
    """

    def __init__(self, path: Path, dtype: np.dtype, count: int, last_sum: int | None) -> None:
        self._path = path
        self._size = count * dtype.itemsize
        self._item_bytes = dtype.itemsize
        self._sums: np.ndarray | None = None
        blocks = self._size // _BLOCK
        try:
            self._status = path.stat()
            if last_sum is not None:
                self._sums = np.append(np.fromfile(sums_of(path), _SUM, blocks), np.array([last_sum], _SUM))
        except FileNotFoundError as error:
            raise Damage(f"{Path(error.filename).name} is missing") from None
        if self._status.st_size < self._size or (self._sums is not None and len(self._sums) <= blocks):
            raise Damage(f"{path.name} was cut short")
        self.values = np.asarray(np.memmap(path, dtype, "r", shape=(count,))) if count else np.empty(0, dtype)
        self._unverified = bytearray([self._sums is not None]) * (blocks + 1)

    def watch(self) -> bool:
        """Returns whether the file has been written to. Reading a part of a map that is gone would kill the process."""
        try:
            status = self._path.stat()
        except FileNotFoundError:  # The map keeps a file that has been removed or replaced.
            return False
        if status.st_ino != self._status.st_ino or status.st_ctime_ns == self._status.st_ctime_ns:
            return False
        if status.st_size < self._size:
            raise Damage(f"{self._path.name} was cut short")
        self._status = status
        self._unverified = bytearray([self._sums is not None]) * len(self._unverified)
        return True

    def verify(self, start: int, stop: int) -> None:
        """Checks the blocks that hold these values."""
        end = (stop * self._item_bytes - 1) // _BLOCK + 1
        block = self._unverified.find(1, start * self._item_bytes // _BLOCK, end)
        while block >= 0 and self._sums is not None:
            content = self.values.view(np.uint8)[block * _BLOCK : (block + 1) * _BLOCK]
            if xxhash.xxh3_64_intdigest(content.data) != int(self._sums[block]):
                raise Damage(f"{self._path.name} does not match its checksum")
            self._unverified[block] = 0
            block = self._unverified.find(1, block + 1, end)
