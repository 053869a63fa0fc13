"""Keeps a failed save from burying its one-line report under tracebacks."""

import functools
import logging
import sys
from typing import Any

import absl.logging


@functools.cache
def mute_echoes_of_failed_writes() -> None:
    """Drops what Orbax and asyncio print about a failed write, which Orbax also raises and we report.

    The echoes come whenever the abandoned writes are collected, so the filters stay for the life of the process.
    That makes this a call for commands only: `api` leaves its caller's loggers and hooks alone.
    """
    absl.logging.get_absl_logger().addFilter(lambda record: "_SignalingThread.run() raised" not in str(record.msg))
    logging.getLogger("asyncio").addFilter(_is_not_about_a_write)
    report = sys.unraisablehook

    def report_unless_abandoned(event: Any) -> None:
        # The writes that are still under way when one fails find their event loop gone.
        if str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = report_unless_abandoned


def _is_not_about_a_write(record: logging.LogRecord) -> bool:
    return not record.exc_info or "Error writing" not in str(record.exc_info[1])
