"""Dumps every thread's stack when the run has made no progress for a while."""

import socket
import sys
import threading
import time
import traceback

from MaxText import console
from MaxText.pyconfig.sections.telemetry import TelemetryKeys


class Watchdog:
    """A thread that dumps the stacks whenever `feed` has not been called for `stack_trace_interval_seconds`."""

    def __init__(self, keys: TelemetryKeys) -> None:
        self._keys = keys
        self._last_progress = time.monotonic()
        self._closed = threading.Event()
        if keys.collect_stack_trace:
            threading.Thread(target=self._monitor, name="watchdog", daemon=True).start()

    def feed(self) -> None:
        """Notes that the run has made progress."""
        self._last_progress = time.monotonic()

    def close(self) -> None:
        self._closed.set()

    def _monitor(self) -> None:
        last_dump = self._last_progress
        while not self._closed.is_set():
            now = time.monotonic()
            deadline = max(self._last_progress, last_dump) + self._keys.stack_trace_interval_seconds
            if now < deadline:
                self._closed.wait(deadline - now)
            else:
                self._dump(idle_seconds=now - self._last_progress)
                last_dump = now

    def _dump(self, idle_seconds: float) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = "".join(
            f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
            for ident, frame in sys._current_frames().items()
            if ident != threading.get_ident()
        )
        message = f"no step has ended on {socket.gethostname()} for {idle_seconds:.0f} s"
        if self._keys.stack_trace_to_cloud:
            console.structured("WARNING", message, event="stack_trace", stack_trace=stacks)
        else:
            console.warn(f"{message}. Its threads are here:\n{stacks}")
