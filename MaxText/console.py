"""Messages for the person who watches a command."""

import contextlib
import datetime
import errno
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from tqdm import tqdm

_muted = False
_filters: list[Callable[[str], bool]] = []
_closed_streams = 0
_said: set[str] = set()


def mute() -> None:
    """Drops `say` on all but the first host, which would only repeat it. Warnings still show."""
    global _muted
    _muted = True


@contextlib.contextmanager
def showing_only(is_shown: Callable[[str], bool]) -> Iterator[None]:
    """Inside it, `say` drops the other lines. It is for a command that runs others. Warnings still show."""
    _filters.append(is_shown)
    try:
        yield
    finally:
        _filters.pop()


def closed_streams() -> int:
    """Returns how often one of this process's outputs has turned out to have no reader any more."""
    return _closed_streams


def say(message: str) -> None:
    """Prints a line to standard output, above the progress bar if there is one."""
    if not _muted and all(is_shown(message) for is_shown in _filters):
        _write(message, sys.stdout)


def say_once(message: str) -> None:
    """Prints a line, unless this process has printed the same one."""
    if message not in _said:
        _said.add(message)
        say(message)


def warn(message: str) -> None:
    """Prints a warning to standard error, on every host."""
    _write(f"warning: {message}", sys.stderr)


def fail(message: str) -> None:
    """Prints why a command ends to standard error, on every host."""
    _write(f"error: {message}", sys.stderr)


def warn_once(message: str) -> None:
    """Prints a warning, unless this process has printed the same one."""
    if message not in _said:
        _said.add(message)
        warn(message)


def structured(severity: str, message: str, **fields: Any) -> None:
    """Prints one JSON line, with the field names that GKE's log agent turns into a Cloud Logging entry."""
    now = datetime.datetime.now(datetime.UTC).isoformat()
    line = json.dumps({"severity": severity, "message": message, "time": now} | fields)
    _write(line, sys.stdout)


def _write(line: str, stream: TextIO) -> None:
    global _closed_streams
    try:
        tqdm.write(line + "\n", file=stream, end="")  # In one write, so that no other thread's text splits it.
        stream.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):  # The second is a terminal that has been hung up.
            raise
        _closed_streams += 1
        with open(os.devnull, "w") as nowhere:  # What is still buffered would fail again at exit.
            os.dup2(nowhere.fileno(), stream.fileno())
