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

# What readers rely on in each kind of event.
_EVENT_FIELDS = {
    "start": ("step", "seconds", "hosts"),
    "step": ("step", "seconds", "input_wait"),
    "checkpoint": ("seconds",),
    "evaluation": ("seconds",),
    "checkpoint_saved": ("step", "folder"),
    "end": ("outcome", "reason"),
}
_TEXT_FIELDS = {"run_name", "prompt", "completion", "folder", "outcome", "reason"}  # All others are numbers.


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
    is_whole = {EVENTS: _is_event, SAMPLES: _is_sample}.get(path.name, _is_metrics)
    *whole_lines, _ = content.split(b"\n")
    for number, line in enumerate(whole_lines, 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and is_whole(record):
            yield line + b"\n", record
        else:
            console.warn_once(f"{path}, line {number} is damaged, and is left out.")


def read_records(path: epath.Path) -> list[dict[str, Any]]:
    """Returns the records of a JSON lines file, or none if there is no such file."""
    return [record for _, record in parse_lines(storage.read(path), path)]


def _is_event(record: dict[str, Any]) -> bool:
    kind = record.get("event")
    return isinstance(kind, str) and _has(record, "time", *_EVENT_FIELDS.get(kind, ()))


def _is_sample(record: dict[str, Any]) -> bool:
    return _has(record, "step", "prompt", "completion")


def _is_metrics(record: dict[str, Any]) -> bool:
    return _has(record, "step", *record)


def _has(record: dict[str, Any], *fields: str) -> bool:
    return all(isinstance(record.get(field), str if field in _TEXT_FIELDS else int | float) for field in fields)
