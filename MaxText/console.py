"""Messages for the person who watches a command."""

import datetime
import json
import sys
from typing import Any

from tqdm import tqdm

_muted = False
_said: set[str] = set()


def mute() -> None:
    """Drops `say` on all but the first host, which would only repeat it. Warnings still show."""
    global _muted
    _muted = True


def say(message: str) -> None:
    """Prints a line to standard output, above the progress bar if there is one."""
    if not _muted:
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


def warn(message: str) -> None:
    """Prints a warning to standard error, on every host."""
    tqdm.write(f"warning: {message}", file=sys.stderr)


def warn_once(message: str) -> None:
    """Prints a warning, unless this process has printed the same one."""
    if message not in _said:
        _said.add(message)
        warn(message)


def structured(severity: str, message: str, **fields: Any) -> None:
    """Prints one JSON line, with the field names that GKE's log agent turns into a Cloud Logging entry."""
    now = datetime.datetime.now(datetime.UTC).isoformat()
    line = json.dumps({"severity": severity, "message": message, "time": now} | fields)
    tqdm.write(line + "\n", file=sys.stdout, end="")  # In one write, so that no other thread's text splits it.
    sys.stdout.flush()
