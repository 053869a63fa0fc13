"""The run's event log: one JSON line for each start, step, save, evaluation and end, of every attempt."""

import collections
import json
import time
from typing import Any

import psutil
from etils import epath

from MaxText import console, storage
from MaxText.parallel import hosts
from MaxText.pyconfig.sections.telemetry import TelemetryKeys
from MaxText.telemetry.files import EVENTS, GrowingFile, parse_lines
from MaxText.telemetry.goodput import Event, Goodput

_FORMAT = 1
_LONGEST_IMPORT_SECONDS = 120  # An older process, such as a notebook's, did not spend its life starting this run.
_process_has_started_a_run = False


class EventLog:
    """Collects one attempt's events, appends them to events.jsonl, and keeps the run's goodput up to date.

    Make it as early as possible: start-up is timed from then, or from the process's start for its first run.
    """

    def __init__(self, keys: TelemetryKeys, folder: epath.Path) -> None:
        self._keys = keys
        self._path = folder / EVENTS
        self._began = _beginning_of_startup()
        self._unwritten: collections.deque[Event] = collections.deque()
        self._file: GrowingFile | None = None
        self.goodput = Goodput()

    def start(self, step: int) -> None:
        """Logs that start-up is over and training begins at `step`. Reads the earlier attempts' events."""
        earlier: list[Event] = []
        if self._keys.enable_goodput_recording and hosts.is_first():
            content = storage.read(self._path)
            earlier = [event for _, event in parse_lines(content, self._path)]
            size_of_whole_lines = content.rfind(b"\n") + 1
            self._file = GrowingFile(self._path, size_of_whole_lines)
        now = time.time()
        event = {"event": "start", "time": now, "format": _FORMAT, "step": step, "seconds": now - self._began}
        self.goodput = Goodput.of([*earlier, event])
        _, host_count = hosts.place()
        self._unwritten.append(event | {"hosts": host_count})

    def add(self, kind: str, **fields: Any) -> None:
        """Logs an event that has just ended."""
        event = {"event": kind, "time": time.time()} | fields
        self.goodput.add(event)
        self._unwritten.append(event)

    def checkpoint(self, kind: str, step: int, **fields: Any) -> None:
        """Logs that a checkpoint was saved or restored, or has failed. Any thread may call this."""
        self.add(kind, step=step, **fields)
        if self._keys.enable_checkpoint_cloud_logger and hosts.is_first():
            severity = "ERROR" if kind == "checkpoint_failed" else "INFO"
            console.structured(severity, f"{kind.replace('_', ' ')}: step {step}", event=kind, step=step, **fields)

    def flush(self) -> None:
        """Writes the events so far. Other threads may add more meanwhile."""
        events = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        if self._file:
            self._file.append("".join(json.dumps(event) + "\n" for event in events).encode())


def _beginning_of_startup() -> float:
    """Returns when the process began, if it was started for this run; else the present time."""
    global _process_has_started_a_run
    is_first_run = not _process_has_started_a_run
    _process_has_started_a_run = True
    now = time.time()
    created = psutil.Process().create_time()
    if is_first_run and 0 < now - created < _LONGEST_IMPORT_SECONDS:
        return created
    return now
