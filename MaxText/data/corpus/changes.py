"""Notices that data files have changed: between two starts of a run, or while it reads them."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import xxhash

from MaxText import storage
from MaxText.data.formats.files import File, is_hashed_whole
from MaxText.errors import RunFailure

_MOST_BYTES_COMPARED = 2**32
_SAMPLES = 4
_SAMPLE_BYTES = 2**12
_SECONDS_BETWEEN_LOOKS = 0.005  # A batch that follows a pause always gets one, and a fast reader loses no time.
_SECONDS_BETWEEN_REQUESTS = 60  # The same for a file in a bucket.


class Fingerprint(NamedTuple):
    """What tells whether the files of a large corpus have changed. Checkpoints keep it as a list."""

    kind: str = ""  # `bucket` or `disk`. Empty where the corpus's digest has every byte.
    content: str = ""  # A digest of the bucket's checksums, or of samples.
    times: str = ""  # On a disk, a digest of when the files were written.
    whole: str = ""  # On a disk, a digest of every byte, unless there are too many to read at each start.

    @classmethod
    def of(cls, files: Sequence[File]) -> "Fingerprint":
        if is_hashed_whole(files):
            return cls()
        versions = xxhash.xxh3_64_hexdigest(repr([file.version for file in files]).encode())
        if all(file.remote for file in files):
            return cls("bucket", versions)
        samples = xxhash.xxh3_64_hexdigest(b"".join(storage.each(_sampled, files)))
        if sum(file.size for file in files) > _MOST_BYTES_COMPARED:
            return cls("disk", samples, versions)
        return cls("disk", samples, versions, xxhash.xxh3_64_hexdigest(b"".join(storage.each(_hashed, files))))

    def difference(self, before: "Fingerprint") -> str:
        """Returns how the files may differ from those of a checkpoint, or an empty text if they are the same."""
        can_compare_whole = bool(self.whole and before.whole)
        if self.kind == before.kind and (
            self.content != before.content or (can_compare_whole and self.whole != before.whole)
        ):
            return "has changed"
        if can_compare_whole or self[:3] == before[:3]:
            return ""
        return "may have changed: its files have been written or copied since, and are too large to compare"


def check_unchanged(file: File) -> None:
    """Raises if a file is no longer the one that was listed."""
    size, version = storage.stat(file.path)
    if size != file.size or (file.version and str(version) != file.version):
        how = "has been written to" if size == file.size else f"has {size:,} bytes instead of {file.size:,}"
        raise RunFailure(f"{file.path} {how} since it was opened. Restore it, and start again.")


class Watch:
    """Calls `look` before files are read through a memory map, where reading a part that is gone kills the process."""

    def __init__(self, look: Callable[[], None], seconds: float = _SECONDS_BETWEEN_LOOKS) -> None:
        self._look = look
        self._seconds = seconds
        self._next_look = time.monotonic() + seconds

    @classmethod
    def of(cls, files: Sequence[File]) -> "Watch":
        def look() -> None:
            for file in files:
                check_unchanged(file)

        return cls(look, _SECONDS_BETWEEN_REQUESTS if files[0].remote else _SECONDS_BETWEEN_LOOKS)

    def __call__(self) -> None:
        if (now := time.monotonic()) >= self._next_look:
            self._look()
            self._next_look = now + self._seconds


def _sampled(file: File) -> bytes:
    if file.remote:
        return file.version.encode()
    last = max(file.size - _SAMPLE_BYTES, 0)
    with open(file.path, "rb", buffering=0) as stream:
        parts = [os.pread(stream.fileno(), _SAMPLE_BYTES, last * index // (_SAMPLES - 1)) for index in range(_SAMPLES)]
    return xxhash.xxh3_64_digest(b"".join(parts))


def _hashed(file: File) -> bytes:
    if file.remote:
        return file.version.encode()
    with open(file.path, "rb", buffering=0) as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).digest()
