"""The training loop. Step n + 1 is dispatched before step n is read, so the device never waits for the host."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from MaxText import console
from MaxText.checkpoint.manager import Checkpoints
from MaxText.data.batch import Batch, Delivery, State
from MaxText.pyconfig.sections.run import RunKeys
from MaxText.telemetry.recorder import Recorder
from MaxText.training.evaluation import Evaluator
from MaxText.training.state import TrainState
from MaxText.training.step import Metrics


class Progress(NamedTuple):
    steps: int  # Completed in the whole run.
    loss: float | None = None
    eval_loss: float | None = None


class _InFlight(NamedTuple):
    step: int
    metrics: dict[str, Any]
    data_state: State


@dataclasses.dataclass
class Loop:
    keys: RunKeys
    train_step: Callable[[TrainState, Batch], tuple[TrainState, Metrics]]
    deliveries: Iterator[Delivery]
    recorder: Recorder
    evaluator: Evaluator | None
    checkpoints: Checkpoints | None
    about: dict[str, Any]  # Saved with each checkpoint.

    def run(self, state: TrainState, steps: range) -> Progress:
        self._progress = Progress(steps.start)
        self._data_state: State = {}
        self._evaluated = self._saved = steps.start
        self._clock = time.perf_counter()
        in_flight = None
        for step in steps:
            delivery = next(self.deliveries)
            state, metrics = self.train_step(state, delivery.batch)
            earlier, in_flight = in_flight, _InFlight(step, metrics | delivery.metrics, delivery.state)
            if earlier and not self._read(earlier):
                break
            evaluate = self.evaluator and (step + 1) % self.keys.eval_interval == 0
            save = self.checkpoints and self.checkpoints.is_due(step)
            if evaluate or save or step == steps[-1]:
                if not self._read(in_flight) or (evaluate and self._evaluate(state)):
                    break
                if save and step != steps[-1]:
                    self._save(state)
                in_flight, self._clock = None, time.perf_counter()
        self._evaluate(state)
        self._save(state)
        return self._progress

    def _read(self, done: _InFlight) -> bool:
        """Waits for a step and records it. False if the data had ended before it."""
        metrics = jax.device_get(done.metrics)
        started, self._clock = self._clock, time.perf_counter()
        if not metrics["learning/total_weights"]:
            console.say(f"The data has ended after {done.step} steps, as num_epoch asks.")
            return False
        self.recorder.step(done.step, self._clock - started, metrics)
        if metrics["learning/skipped"]:
            console.warn(f"step {done.step} has a loss or gradient that is not finite; its update was skipped.")
        self._progress = self._progress._replace(steps=done.step + 1, loss=float(metrics["learning/loss"]))
        self._data_state = done.data_state
        return True

    def _evaluate(self, state: TrainState) -> bool:
        """True if the target is reached."""
        if not self.evaluator or self._evaluated == self._progress.steps:
            return False
        metrics, self._evaluated = self.evaluator(state), self._progress.steps
        self.recorder.evaluation(self._evaluated - 1, metrics)
        self._progress = self._progress._replace(eval_loss=float(metrics["eval/avg_loss"]))
        if reached := 0 < metrics["eval/avg_loss"] <= self.keys.target_eval_loss:
            console.say(f"The evaluation loss has reached target_eval_loss={self.keys.target_eval_loss}.")
        return bool(reached)

    def _save(self, state: TrainState) -> None:
        if self.checkpoints and self._saved != self._progress.steps:
            self.recorder.flush()  # No checkpoint is ahead of the metrics.
            self._saved = self._progress.steps
            about = self.about | {"eval_loss": self._progress.eval_loss}
            self.checkpoints.save(self._saved - 1, state, self._data_state, about)
