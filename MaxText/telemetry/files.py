"""Files that only grow, on a disk or in a bucket."""

import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from MaxText import console, storage

METRICS, EVENTS = "metrics.jsonl", "events.jsonl"  # In the run's folder.


class GrowingFile:
    """Is open only while it is written. What fails to be written is kept for the next try."""

    def __init__(self, path: epath.Path, size: int = 0) -> None:
        """Goes on after the file's first `size` bytes."""
        self.path, self._size, self._pending = path, size, b""

    def append(self, content: bytes) -> None:
        self._pending += content
        if self._pending:
            storage.append(self.path, self._pending, self._size)
            self._size, self._pending = self._size + len(self._pending), b""


def parse_lines(content: bytes, path: epath.Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each JSON line and its record. A last line that a kill has cut short is no damage."""
    for number, line in enumerate(content.split(b"\n")[:-1], 1):
        try:
            yield line + b"\n", dict(json.loads(line))
        except (ValueError, TypeError):
            console.warn(f"{path}, line {number} is damaged, and is left out.")


def read_records(path: epath.Path) -> list[dict[str, Any]]:
    return [record for _, record in parse_lines(storage.read(path), path)]
