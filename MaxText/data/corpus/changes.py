"""Notices that data files have changed: between two starts of a run, or while it reads them."""

import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import xxhash

from MaxText import storage
from MaxText.data.corpus.files import File, is_hashed_whole
from MaxText.errors import RunFailure

_SAMPLES = 4
_SAMPLE_BYTES = 2**12
_SECONDS_BETWEEN_LOOKS = 0.005  # A batch that follows a pause always gets one, and a fast reader loses no time.
_SECONDS_BETWEEN_REQUESTS = 60  # The same for a file in a bucket.


class Fingerprint(NamedTuple):
    """What every file of a large corpus tells of itself at little cost. Checkpoints keep it as a list."""

    kind: str = ""  # `bucket` or `disk`. Empty where the corpus's digest has every byte.
    content: str = ""  # A digest of the bucket's checksums, or of samples.
    times: str = ""  # On a disk, a digest of when the files were written.

    @classmethod
    def of(cls, files: Sequence[File]) -> "Fingerprint":
        if is_hashed_whole(files):
            return cls()
        versions = xxhash.xxh3_64_hexdigest(repr([file.version for file in files]).encode())
        if all(file.remote for file in files):
            return cls("bucket", versions)
        return cls("disk", xxhash.xxh3_64_hexdigest(b"".join(storage.each(_sampled, files))), versions)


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
