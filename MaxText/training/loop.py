"""The training loop. Step n + 1 is dispatched before step n is read, so the device never waits for the host."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax

from MaxText import console
from MaxText.checkpoint import trees
from MaxText.checkpoint.manager import Checkpoints
from MaxText.checkpoint.store import Contents
from MaxText.data.batch import Batch, BatchWithState, State
from MaxText.errors import Divergence
from MaxText.pyconfig.sections.run import RunKeys
from MaxText.telemetry.profiler import Profiler
from MaxText.telemetry.recorder import Recorder
from MaxText.training.evaluation import Evaluator
from MaxText.training.guards import DivergenceMonitor
from MaxText.training.state import TrainState
from MaxText.training.step import Metrics
from MaxText.training.stopping import Stop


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
    deliveries: Iterator[BatchWithState]
    recorder: Recorder
    profiler: Profiler
    evaluator: Evaluator | None
    checkpoints: Checkpoints | None
    stop: Stop
    metadata: dict[str, Any]  # Saved with each checkpoint.

    def run(self, state: TrainState, steps: range, eval_loss: float | None, eval_pending: bool) -> Progress:
        """`eval_owed`: the last attempt was stopped before it had evaluated this state."""
        self._state, self._progress, self._eval_pending = state, Progress(steps.start, None, eval_loss), eval_pending
        self._monitor, self._input_wait = DivergenceMonitor(), 0.0
        self._in_flight: _InFlight | None = None
        self._data_state: State | None = None  # None until a step has been read.
        self._evaluated = steps.start - eval_pending
        try:
            if not (eval_pending and self._evaluate()):
                self._train(steps)
        except Divergence as divergence:
            self._abandon(divergence)
        self.profiler.close()
        if not self.stop.agreed or self._progress.steps == steps.stop:
            self._evaluate()
        if self.checkpoints and self._data_state is not None and self.stop.may_save():
            with self.recorder.timing("checkpoint"):
                self.checkpoints.save_last(self._progress.steps - 1, self._contents(), self.recorder.flush())
        self.recorder.flush().result()
        if self.stop.agreed:
            console.say(f"Stopped after {self._progress.steps} steps. {self._restart_point()}")
        self.stop.conclude()
        return self._progress

    def _train(self, steps: range) -> None:
        deliveries = self.stop.until_asked(self._timed(itertools.islice(self.deliveries, len(steps))))
        self._clock, due = time.perf_counter(), None
        for step, delivery in enumerate(deliveries, steps.start):
            with self.profiler.around(step, lambda: jax.block_until_ready(self._state)):
                try:
                    self._state, metrics = self.train_step(self._state, delivery.batch)
                except Divergence:
                    self._read()
                    raise
            if not self._read(then=_InFlight(step, metrics | delivery.metrics, delivery.state)):
                return
            evaluate = self.evaluator and (step + 1) % self.keys.eval_interval == 0
            if due is None and self.checkpoints and self.checkpoints.is_due(step):
                due = step
            if evaluate or due is not None or self._monitor.skips:
                if not self._read() or (evaluate and self._evaluate()):
                    return
                # Weights that have just given a NaN may be its cause, so a save waits for the next sound step.
                if due is not None and not self._monitor.skips and step != steps[-1]:
                    self._save(due)
                    due = None
                self._clock = time.perf_counter()
        self._read()

    def _timed(self, deliveries: Iterator[BatchWithState]) -> Iterator[BatchWithState]:
        """Counts a wait for data unless the device has stayed busy throughout."""
        asked = time.perf_counter()
        for delivery in deliveries:
            if not self._in_flight or self._in_flight.metrics["learning/loss"].is_ready():
                self._input_wait += time.perf_counter() - asked
            yield delivery
            asked = time.perf_counter()

    def _read(self, then: _InFlight | None = None) -> bool:
        """Waits for the step in flight and records it. False if the data had ended before it."""
        done, self._in_flight = self._in_flight, then
        if not done:
            return True
        metrics = jax.device_get(done.metrics)
        started, self._clock = self._clock, time.perf_counter()
        if not metrics["learning/total_weights"]:
            console.say(f"The data has ended after {done.step} steps, as num_epoch asks.")
            return False
        self.recorder.step(done.step, self._clock - started, self._input_wait, metrics)
        self._progress = self._progress._replace(steps=done.step + 1, loss=float(metrics["learning/loss"]))
        self._data_state, self._input_wait = done.data_state, 0.0
        self._monitor.observe(done.step, metrics)
        return True

    def _evaluate(self) -> bool:
        """True if the run should end: the target is reached, or a stop has cut the evaluation short."""
        if not self.evaluator or self._evaluated == self._progress.steps:
            return False
        with self.recorder.timing("evaluation"):
            metrics = None if self.stop.agreed else self.evaluator(self._state, self.stop)
        self._eval_pending = metrics is None
        if metrics is None:
            return True
        self._evaluated = self._progress.steps
        self.recorder.evaluation(self._evaluated - 1, metrics)
        self._progress = self._progress._replace(eval_loss=float(metrics["eval/avg_loss"]))
        if reached := 0 < metrics["eval/avg_loss"] <= self.keys.target_eval_loss:
            console.say(f"The evaluation loss has reached target_eval_loss={self.keys.target_eval_loss}.")
        return bool(reached)

    def _save(self, due: int) -> None:
        if self.checkpoints and self.stop.may_save():
            with self.recorder.timing("checkpoint"):  # It waits for the flush, so it is never ahead of the metrics.
                self.checkpoints.save(self._progress.steps - 1, due, self._contents(), self.recorder.flush())

    def _contents(self) -> Contents:
        evaluation = {"eval_loss": self._progress.eval_loss, "eval_owed": self._eval_pending}
        return Contents(trees.plain(self._state), self._data_state or {}, self.metadata | evaluation)

    def _abandon(self, divergence: Divergence) -> NoReturn:
        lines = [str(divergence)]
        if self.checkpoints:
            self.checkpoints.wait()
            if self._monitor.weights_are_finite and self._data_state is not None and self.stop.may_save():
                kept = self.checkpoints.save_aside(self._progress.steps - 1, self._contents(), self.recorder.flush())
                lines += [f"Its last finite state is kept in {kept}, for load_full_state_path."] if kept else []
        lines.append(f"{self._restart_point()} Lower learning_rate, or check the data at those steps.")
        raise Divergence("\n".join(lines)) from None

    def _restart_point(self) -> str:
        if not self.checkpoints or self.checkpoints.newest is None:
            return "No checkpoint was saved."
        return f"The same command resumes from checkpoint {self.checkpoints.newest}."
