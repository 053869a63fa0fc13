"""What a run has logged, read back from its folder."""

import dataclasses
import functools
import itertools
import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from MaxText.pyconfig.files import defaults
from MaxText.telemetry.goodput import Event, Goodput

TOKENS = "data/tokens"  # The tokens so far. `data/tokens/NAME` counts those of one source.
# The model's size, and what all devices have spent on it so far.
PARAMETERS = "total/parameters"
TOKENS_WITH_PADDING = "total/tokens"
FLOPS = "total/flops"
PHASE = "learning/phase"
SPIKE = "learning/spike"  # Logged, as 1, at the first step of a spike.


@dataclasses.dataclass(eq=False)
class Run:
    """One run's metrics.jsonl, events.jsonl, config.yml and samples.jsonl."""

    name: str
    records: list[dict[str, Any]]
    events: list[Event]
    keys: dict[str, Any]
    samples: list[dict[str, Any]]
    tokenizer: str  # Equal for runs whose tokens mean the same.

    @functools.cached_property
    def goodput(self) -> Goodput:
        return Goodput.of(self.events)

    @functools.cached_property
    def attempts(self) -> list[list[Event]]:
        """The events of each attempt. The first of them is its start."""
        attempts: list[list[Event]] = []
        for event in self.events:
            if event["event"] == "start":
                attempts.append([])
            if attempts:
                attempts[-1].append(event)
        return attempts

    @property
    def restart_steps(self) -> list[int]:
        return [events[0]["step"] for events in self.attempts[1:]]

    @property
    def phase_steps(self) -> list[float]:
        """The first step of each phase but the first."""
        return [step for (_, before), (step, phase) in itertools.pairwise(self.series(PHASE)) if phase != before]

    @functools.cached_property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.records for name in record))

    @functools.cached_property
    def tokens(self) -> dict[float, float]:
        """The tokens that had been trained on after each step. Where the data counts none, the targets are added up."""
        if counted := self.series(TOKENS):
            return dict(counted)
        weights = dict(self.series("learning/total_weights"))
        return dict(zip(weights, itertools.accumulate(weights.values()), strict=True))

    @functools.cached_property
    def source_shares(self) -> dict[str, list[tuple[float, float]]]:
        """For each source of a data mixture, its share of the tokens so far, by step."""
        prefix = f"{TOKENS}/"
        return {
            name.removeprefix(prefix): [
                (step, own / self.tokens[step]) for step, own in self.series(name) if self.tokens.get(step)
            ]
            for name in sorted(self.metric_names)
            if name.startswith(prefix)
        }

    def series(self, metric: str) -> list[tuple[float, float]]:
        """Returns a metric's (step, value) pairs."""
        return [(record["step"], record[metric]) for record in self.records if metric in record]

    def total(self, metric: str) -> float:
        return sum(value for _, value in self.series(metric))


def by_tokenizer(runs: Sequence[Run]) -> list[list[Run]]:
    """Returns the runs in groups, within which losses per token can be compared."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.tokenizer, []).append(run)
    return list(groups.values())


def replay_command(keys: Mapping[str, Any]) -> str:
    """Returns the command that replays a step of the run with these keys. It lacks the step's number at its end."""
    words = ["maxloom", "replay", f"run_name={keys.get('run_name')}"]
    folder = keys.get("base_output_directory")
    if folder != defaults()["base_output_directory"]:
        words.append(f"base_output_directory={folder}")
    if keys.get("plugins"):
        words.append(f"plugins={json.dumps(keys['plugins'])}")
    return f"{shlex.join(words)} replay_step="
