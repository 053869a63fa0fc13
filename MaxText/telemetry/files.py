"""Files that only grow, on a disk or in a bucket."""

import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from MaxText import console, storage

# Names in the run's folder.
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
SAMPLES = "samples.jsonl"


class GrowingFile:
    """A file that is appended to, and is open only for that. What fails to be written is kept for the next try."""

    def __init__(self, path: epath.Path, size: int = 0) -> None:
        """Writing goes on after the file's first `size` bytes."""
        self.path = path
        self._size = size
        self._pending = b""

    def append(self, content: bytes) -> None:
        self._pending += content
        if self._pending:
            storage.append(self.path, self._pending, self._size)
            self._size += len(self._pending)
            self._pending = b""


def parse_lines(content: bytes, path: epath.Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Yields each JSON line with its record. A last line that a kill has cut short is left out without a warning."""
    *whole_lines, _ = content.split(b"\n")
    for number, line in enumerate(whole_lines, 1):
        try:
            yield line + b"\n", dict(json.loads(line))
        except (ValueError, TypeError):
            console.warn(f"{path}, line {number} is damaged, and is left out.")


def read_records(path: epath.Path) -> list[dict[str, Any]]:
    """Returns the records of a JSON lines file, or none if there is no such file."""
    return [record for _, record in parse_lines(storage.read(path), path)]
