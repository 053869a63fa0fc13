"""Where a run's time went, over all its attempts, from its event log."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

# An event's `time` is when it ended, and its `seconds` how long it took.
Event = dict[str, Any]

USES = ("productive", "startup", "checkpoint", "input_wait", "evaluation", "lost_steps", "downtime", "other")
_TIMED_KINDS = ("start", "step", "checkpoint", "evaluation", "end")  # Other events take none of the loop's time.


@dataclasses.dataclass
class Goodput:
    """The seconds that a run has spent on each of `USES`."""

    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(USES, 0.0))
    lost_steps: int = 0  # Steps that were run again or thrown away, because no checkpoint held them.
    _previous: Event | None = None

    @classmethod
    def of(cls, events: Sequence[Event]) -> "Goodput":
        """Adds up a whole event log."""
        lost = _lost_step_indices(events)
        goodput = cls()
        for index, event in enumerate(events):
            goodput.add(event, lost=index in lost)
        return goodput

    @property
    def fraction(self) -> float:
        """The productive share of all the time."""
        total = sum(self.seconds.values())
        return self.seconds["productive"] / total if total else 0.0

    def add(self, event: Event, lost: bool = False) -> None:
        """Counts the next event, and the gap since the one before it."""
        kind = event["event"]
        if kind not in _TIMED_KINDS:
            return
        seconds = event.get("seconds", 0.0)
        self._add_gap(kind, began=event["time"] - seconds)
        self._previous = event
        if kind == "step" and lost:
            self.seconds["lost_steps"] += seconds
            self.lost_steps += 1
        elif kind == "step":
            self.seconds["input_wait"] += event["input_wait"]
            self.seconds["productive"] += seconds - event["input_wait"]
        elif kind == "start":
            self.seconds["startup"] += seconds
        elif kind in ("checkpoint", "evaluation"):
            self.seconds[kind] += seconds

    def metrics(self) -> dict[str, float]:
        """Returns the totals under their metric names."""
        totals = {"goodput/fraction": self.fraction, "goodput/lost_steps": float(self.lost_steps)}
        return totals | {f"goodput/{use}_seconds": seconds for use, seconds in self.seconds.items()}

    def summary(self) -> str:
        """Returns one line for the end of a run."""
        overheads = [
            f"{use.replace('_', ' ')} {seconds:.1f} s"
            for use, seconds in self.seconds.items()
            if use != "productive" and seconds >= 0.05
        ]
        return f"goodput: {self.fraction:.1%} of {sum(self.seconds.values()):.1f} s; " + ", ".join(overheads)

    def _add_gap(self, kind: str, began: float) -> None:
        if not self._previous:
            return
        gap = began - self._previous["time"]
        if kind != "start":
            self.seconds["other"] = max(self.seconds["other"] + gap, 0.0)  # Events overlap, so a gap may be negative.
        elif self._previous.get("outcome") != "finished":  # A finished run that is extended later was not down.
            self.seconds["downtime"] += max(gap, 0.0)


def _lost_step_indices(events: Sequence[Event]) -> set[int]:
    """Returns the indices of the step events that a later attempt went back behind."""
    lost = set()
    earliest_restart = math.inf
    for index in reversed(range(len(events))):
        event = events[index]
        if event["event"] == "start":
            earliest_restart = min(earliest_restart, event["step"])
        elif event["event"] == "step" and event["step"] >= earliest_restart:
            lost.add(index)
    return lost
