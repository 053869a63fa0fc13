"""Data that is too large to keep in memory, and is needed only while this process runs."""

import os
import tempfile
import weakref
from collections.abc import Iterable

import numpy as np

from MaxText.errors import Refusal


class ScratchFile:
    """A file without a name, which goes when its last user does. One thread may append while others read."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, content: bytes) -> None:
        try:
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise Refusal(
                f"{tempfile.gettempdir()} cannot be written: {error.strerror}. Point TMPDIR to a folder with room."
            ) from None
        self.size += len(content)

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self._file.fileno(), stop - start, start)

    def mapped(self, dtype: str) -> np.ndarray:
        """Returns the content so far as an array, which is read as it is used."""
        return np.asarray(np.memmap(self._file, dtype, "r"))


class ScratchIds:
    """Token ids in a scratch file, read by slices as int32."""

    def __init__(self, parts: Iterable[np.ndarray]) -> None:
        self._file = ScratchFile()
        for ids in parts:
            self._file.append(ids.astype(np.int32, copy=False).tobytes())

    def __len__(self) -> int:
        return self._file.size // 4

    def __getitem__(self, wanted: slice) -> np.ndarray:
        start, stop, _ = wanted.indices(len(self))
        return np.frombuffer(self._file.read(4 * start, 4 * stop), np.int32)
