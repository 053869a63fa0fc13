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
_process_was_used = False


class EventLog:
    """Make it as early as possible: start-up is timed from then, or from the process's start for its first run."""

    def __init__(self, keys: TelemetryKeys, folder: epath.Path) -> None:
        global _process_was_used
        self._keys, self._path = keys, folder / EVENTS
        age = time.time() - psutil.Process().create_time()
        # An old process, such as a notebook's, did not spend its life starting this run.
        self._began = time.time() - (age if 0 < age < 120 and not _process_was_used else 0)
        _process_was_used = True
        self._unwritten: collections.deque[Event] = collections.deque()
        self._file: GrowingFile | None = None
        self.goodput = Goodput()

    def start(self, step: int) -> None:
        earlier: list[Event] = []
        if self._keys.enable_goodput_recording and hosts.is_first():
            content = storage.read(self._path)
            earlier = [event for _, event in parse_lines(content, self._path)]
            whole = content.rfind(b"\n") + 1
            self._file = GrowingFile(self._path, whole)
        now = time.time()
        event = {"event": "start", "time": now, "format": _FORMAT, "step": step, "seconds": now - self._began}
        self.goodput = Goodput.of([*earlier, event])
        self._unwritten.append(event | {"hosts": hosts.place()[1]})

    def add(self, kind: str, **fields: Any) -> None:
        event = {"event": kind, "time": time.time()} | fields
        self.goodput.add(event)
        self._unwritten.append(event)

    def checkpoint(self, kind: str, step: int, **fields: Any) -> None:
        """Any thread may call it."""
        self.add(kind, step=step, **fields)
        if self._keys.enable_checkpoint_cloud_logger and hosts.is_first():
            severity = "ERROR" if kind == "checkpoint_failed" else "INFO"
            console.structured(severity, f"{kind.replace('_', ' ')}: step {step}", event=kind, step=step, **fields)

    def flush(self) -> None:
        events = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        if self._file:
            self._file.append("".join(json.dumps(event) + "\n" for event in events).encode())
