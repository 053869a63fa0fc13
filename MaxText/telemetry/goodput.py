"""Where a run's time went, over all its attempts, from its event log."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

Event = dict[str, Any]

USES = ("productive", "startup", "checkpoint", "input_wait", "evaluation", "lost_steps", "downtime", "other")


@dataclasses.dataclass
class Goodput:
    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(USES, 0.0))
    lost_steps: int = 0  # Run, and then run again or thrown away, because no checkpoint held them.
    _last: Event | None = None

    @classmethod
    def of(cls, events: Sequence[Event]) -> "Goodput":
        lost, resumed_at = set(), math.inf
        for index in reversed(range(len(events))):
            event = events[index]
            if event["event"] == "start":
                resumed_at = min(resumed_at, event["step"])
            elif event["event"] == "step" and event["step"] >= resumed_at:
                lost.add(index)
        goodput = cls()
        for index, event in enumerate(events):
            goodput.add(event, index in lost)
        return goodput

    @property
    def fraction(self) -> float:
        return self.seconds["productive"] / (sum(self.seconds.values()) or 1)

    def add(self, event: Event, lost: bool = False) -> None:
        """An event's time is when it ended. Kinds that take no time of the loop's, or are unknown, count nothing."""
        kind, seconds, last = event["event"], event.get("seconds", 0.0), self._last
        if kind not in ("start", "step", "checkpoint", "evaluation", "end"):
            return
        gap, self._last = event["time"] - seconds - last["time"] if last else 0.0, event
        if kind != "start":
            self.seconds["other"] = max(self.seconds["other"] + gap, 0.0)
        elif last and last.get("outcome") != "finished":  # A finished run that is extended later was not down.
            self.seconds["downtime"] += max(gap, 0.0)
        if kind == "step" and lost:
            self.seconds["lost_steps"] += seconds
            self.lost_steps += 1
        elif kind == "step":
            self.seconds["input_wait"] += event["input_wait"]
            self.seconds["productive"] += seconds - event["input_wait"]
        elif kind != "end":
            self.seconds["startup" if kind == "start" else kind] += seconds

    def metrics(self) -> dict[str, float]:
        totals = {"goodput/fraction": self.fraction, "goodput/lost_steps": float(self.lost_steps)}
        return totals | {f"goodput/{use}_seconds": seconds for use, seconds in self.seconds.items()}

    def summary(self) -> str:
        rest = (f"{use.replace('_', ' ')} {self.seconds[use]:.1f} s" for use in USES[1:] if self.seconds[use] >= 0.05)
        return f"goodput: {self.fraction:.1%} of {sum(self.seconds.values()):.1f} s; " + ", ".join(rest)
