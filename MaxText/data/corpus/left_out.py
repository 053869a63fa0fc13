"""The records of a corpus that `deduplicate` and `decontaminate` keep from training."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from MaxText.data.formats import table
from MaxText.data.formats.files import File
from MaxText.data.formats.records import Cursor

_NONE = np.empty(0, np.int64)


@dataclasses.dataclass(frozen=True, eq=False)
class LeftOut:
    """Records by their `table.record_key`, which is the same wherever a reader has begun."""

    keys: Mapping[str, np.ndarray]  # Ascending, by the path of their file.
    digest: str  # Of which records they are, wherever the files lie.

    def has(self, file: File, after: Cursor) -> bool:
        keys = self.keys.get(file.path, _NONE)
        key = table.record_key(file, after)
        index = keys.searchsorted(key)
        return bool(index < len(keys) and keys[index] == key)

    def keeps_stored(self, file: File, starts: np.ndarray) -> np.ndarray:
        """Returns which documents of a token file stay, from the place of each one's first token."""
        keys = self.keys.get(file.path, _NONE)
        return keys.searchsorted(starts, "left") == keys.searchsorted(starts, "right")
