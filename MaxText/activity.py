"""What this process is busy with, and whether that advances. The watchdog reads both to tell slow from hung."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

_HOUR = 3600.0


class Activity(NamedTuple):
    """A kind of work."""

    name: str  # Completes "The host is ...".
    allowance: float  # The seconds for which it may show no progress.


TRAINING = Activity("training", 0)  # Its allowance follows the measured step.
SETTING_UP = Activity("opening or closing the data or the run", 2 * _HOUR)
COMPILING = Activity("compiling", 4 * _HOUR)
SAVING = Activity("saving", 2 * _HOUR)
EVALUATING = Activity("evaluating", _HOUR)
CALLING_BACK = Activity("in a callback", _HOUR)  # The user's code may evaluate, or upload a model.
FIRST_STEP = Activity("running its first step", _HOUR)

_under_way = [SETTING_UP]
_advances = 0


@contextlib.contextmanager
def doing(activity: Activity) -> Iterator[None]:
    """Gives the work inside this context the activity's allowance."""
    _under_way.append(activity)
    advance()
    try:
        yield
    finally:
        advance()
        _under_way.pop()


def advance() -> None:
    """Notes that a piece of work has ended. Any thread may call it."""
    global _advances
    _advances += 1


def advances() -> int:
    """Returns a count that changes whenever there is progress."""
    return _advances


def current() -> Activity:
    """Returns the activity that began last."""
    return _under_way[-1]
