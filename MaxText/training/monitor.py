"""Reads each step's loss on the host: reports spikes and skipped updates, and says when the run has gone wrong."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Any

from MaxText import console
from MaxText.errors import Divergence, Setback
from MaxText.parallel import hosts
from MaxText.telemetry.history import SPIKE
from MaxText.training.skips import Skips

_LASTING_STEPS = 10  # In a row, of a spike that is rolled back, or of NaN that ends the run.
_WARMUP_STEPS = 10
_LEVEL_STEPS = 8  # Few, so that the level keeps up with a loss that falls quickly.
_NOISE_STEPS = 64
_DEVIATIONS = 6.0
_MEDIAN_CHANGE = 0.954  # Between two draws of a normal distribution, in standard deviations.
_LEAST_RISE = 0.1  # As a share of the loss, and as itself for a loss below 1. A flat curve has no noise.


@dataclasses.dataclass
class Spikes:
    """Tells a spike from the noise of the recent losses. Checkpoints keep its fields, so a resume judges alike."""

    losses: list[float] = dataclasses.field(default_factory=list)  # The recent ones that were no spike.
    first_step: int | None = None  # Of the spike that the run is in.
    steps: int = 0  # Of that spike so far.

    @property
    def level(self) -> float:
        return statistics.median(self.losses[-_LEVEL_STEPS:])

    def observe(self, step: int, loss: float) -> None:
        if math.isfinite(loss) and self._is_usual(loss):
            self.losses = [*self.losses[1 - _NOISE_STEPS :], loss]
            self.first_step = None
            self.steps = 0
            return
        if self.first_step is None:
            self.first_step = step
        self.steps += 1

    def _is_usual(self, loss: float) -> bool:
        if len(self.losses) < _WARMUP_STEPS:
            return True
        level = self.level
        if loss <= level + _LEAST_RISE * max(abs(level), 1):
            return True
        # Changes from step to step measure the noise without the curve's trend.
        changes = [abs(after - before) for before, after in itertools.pairwise(self.losses)]
        return loss <= level + _DEVIATIONS * statistics.median(changes) / _MEDIAN_CHANGE


@dataclasses.dataclass
class Monitor:
    """Raises `Setback` where the run may roll back, and otherwise `Divergence`."""

    replay_command: str  # Lacks the step's number at its end.
    skips: Skips = Skips()
    may_roll_back: bool = False
    spikes: Spikes = dataclasses.field(default_factory=Spikes)
    nonfinite_steps: int = 0  # In a row, up to the last one read.
    weights_are_finite: bool = True

    @property
    def is_in_doubt(self) -> bool:
        """Whether the state may yet be given up, so that no checkpoint of it should replace a good one."""
        return self.nonfinite_steps > 0 or (self.may_roll_back and self.spikes.first_step is not None)

    def classify(self, step: int, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Takes in a step before it is logged, and returns further metrics for it."""
        if step in self.skips or not metrics["learning/total_weights"]:
            return {}
        loss = float(metrics["learning/loss"])
        is_finite = math.isfinite(loss) and math.isfinite(metrics["learning/raw_grad_norm"])
        is_rejected = bool(metrics["learning/skipped"]) and not is_finite  # An overflow of the loss scale is not.
        self.nonfinite_steps = self.nonfinite_steps + 1 if is_rejected else 0
        self.spikes.observe(step, math.nan if is_rejected else loss)
        return {SPIKE: 1.0} if self.spikes.first_step == step else {}

    def judge(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Says what was unusual in the step that was classified last, and raises if the run cannot go on from it."""
        if step in self.skips:
            for first, last in self.skips.ranges:
                if first == step:
                    console.say(f"The batches of steps {first} to {last} make no update, as skip_batches says.")
            return
        self._report(step, metrics)
        if self.nonfinite_steps == _LASTING_STEPS:
            self._give_up(step, f"steps {step - self.nonfinite_steps + 1} to {step} were all not finite")
        if not math.isfinite(metrics["learning/param_norm"]):
            self.weights_are_finite = False
            self._give_up(step, f"the norm of the weights is not finite after step {step}")
        if self.spikes.steps < _LASTING_STEPS or self.spikes.first_step is None:
            return
        lasting = f"The loss spike of step {self.spikes.first_step} has lasted until step {step}."
        if self.may_roll_back:
            raise Setback(lasting, self.spikes.first_step, step)
        if not self.nonfinite_steps:
            console.say(f"{lasting} The run goes on, since max_rollbacks allows no rollback.")
            self.forget_losses()

    def forget_losses(self) -> None:
        """Takes the losses to come as usual, whatever their level."""
        self.spikes = Spikes()

    def _report(self, step: int, metrics: Mapping[str, Any]) -> None:
        loss = float(metrics["learning/loss"])
        if metrics["learning/skipped"] and hosts.is_first():
            fault = "not finite" if self.nonfinite_steps else "a spike"
            values = f"loss {loss:.4g}, gradient norm {float(metrics['learning/raw_grad_norm']):.4g}"
            console.warn(f"step {step} is {fault} ({values}); its update was skipped.")
        if self.spikes.first_step == step:
            usual = f", after about {self.spikes.level:.4g}" if self.spikes.losses else ""
            console.say(f"loss spike at step {step}: {loss:.4g}{usual}. See its documents: {self.replay_command}{step}")

    def _give_up(self, step: int, cause: str) -> None:
        message = f"The run has diverged: {cause}."
        if self.may_roll_back:
            raise Setback(message, step if self.spikes.first_step is None else self.spikes.first_step, step)
        raise Divergence(message)
