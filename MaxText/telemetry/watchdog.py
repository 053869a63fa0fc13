"""Dumps every thread's stack when the run has made no progress for a while."""

import socket
import sys
import threading
import time
import traceback

from MaxText import console
from MaxText.pyconfig.sections.telemetry import TelemetryKeys


class Watchdog:
    def __init__(self, keys: TelemetryKeys) -> None:
        self._keys, self._fed, self._closed = keys, time.monotonic(), threading.Event()
        if keys.collect_stack_trace:
            threading.Thread(target=self._monitor, name="watchdog", daemon=True).start()

    def feed(self) -> None:
        self._fed = time.monotonic()

    def close(self) -> None:
        self._closed.set()

    def _monitor(self) -> None:
        interval, dumped = self._keys.stack_trace_interval_seconds, self._fed
        while not self._closed.wait(max(self._fed, dumped) + interval - time.monotonic()):
            if (now := time.monotonic()) >= max(self._fed, dumped) + interval:
                self._dump(now - self._fed)
                dumped = now

    def _dump(self, idle: float) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = "".join(
            f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
            for ident, frame in sys._current_frames().items()
            if ident != threading.get_ident()
        )
        message = f"no step has ended on {socket.gethostname()} for {idle:.0f} s"
        if self._keys.stack_trace_to_cloud:
            console.structured("WARNING", message, event="stack_trace", stack_trace=stacks)
        else:
            console.warn(f"{message}. Its threads are here:\n{stacks}")
