"""The training loop. Step n + 1 is dispatched before step n is read, so the device never waits for the host."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from MaxText import activity, console
from MaxText.data.batch import Batch, BatchWithState, State
from MaxText.errors import Divergence
from MaxText.telemetry.recorder import Recorder
from MaxText.telemetry.stragglers import Stragglers
from MaxText.training.monitor import Monitor
from MaxText.training.objective import Metrics
from MaxText.training.state import TrainState
from MaxText.training.stopping import Stop


@dataclasses.dataclass
class Progress:
    """What the host knows of a run: all that holds after the last step that it has read."""

    steps: int  # Completed in the whole run.
    loss: float | None = None  # None until this attempt has read a step, unless the run is finished.
    eval_loss: float | None = None
    eval_pending: bool = False  # The attempt begins with an evaluation: of loaded weights, or one that was cut short.
    eval_is_stale: bool = False  # The evaluation that this attempt has taken over was on other data.
    data_state: Callable[[], State] | None = None  # Gives the data's position. None until a step has been read.
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of that step, and of its evaluation.


class Callback:
    """Something that happens beside the steps. The loop calls its callbacks in their order, on every host."""

    def on_start(self, loop: "Loop") -> None:
        """Runs before this attempt's first step."""

    def around_dispatch(self, loop: "Loop", step: int) -> contextlib.AbstractContextManager[None]:
        """Wraps the call that hands a step to the device, which uses up `loop.state`."""
        return contextlib.nullcontext()

    def needs_state(self, loop: "Loop", step: int) -> bool:
        """Whether `after_step` will read `loop.state`. If so, the next step waits, and the device idles meanwhile."""
        return False

    def after_step(self, loop: "Loop", step: int) -> None:
        """Runs once the step is logged. Unless `loop.is_idle`, `loop.state` already belongs to the next step."""

    def on_end(self, loop: "Loop") -> None:
        """Runs after the last step, also when a signal or a failure ends the run."""

    def on_divergence(self, loop: "Loop") -> list[str]:
        """Runs in place of `on_end` if the run has diverged. Returns lines for the error message."""
        return []


class _Dispatched(NamedTuple):
    """A step that the device may still be running."""

    step: int
    metrics: dict[str, Any]
    data_state: Callable[[], State]


@dataclasses.dataclass
class Loop:
    """Runs the steps of one attempt. Evaluating, saving and profiling are among its `callbacks`."""

    train_step: Callable[[TrainState, Batch], tuple[TrainState, Metrics]]  # A callback replaces it for a new phase.
    batches: Iterator[BatchWithState]
    steps: range
    state: TrainState
    progress: Progress
    callbacks: Sequence[Callback]
    recorder: Recorder
    stop: Stop
    monitor: Monitor

    def __post_init__(self) -> None:
        self.step_seconds = 0.0  # Of the last step that was read.
        self._stragglers = Stragglers()
        self.finished = False  # A callback may set it, if it does so on all hosts at the same step.
        self.stop_requested = False  # A callback may set it on any host. The hosts then agree on a last step.
        self._running: _Dispatched | None = None
        self._data_ended = False
        self._step_started = 0.0
        self._input_wait = 0.0

    def run(self) -> Progress:
        """Trains until the steps or the data end, or something stops the run. Raises what did, if it was a fault."""
        try:
            for callback in self.callbacks:
                callback.on_start(self)
            if not self.finished:
                with activity.doing(activity.TRAINING):
                    self._train()
        except Divergence as divergence:
            with activity.doing(activity.SAVING):
                notes = [line for callback in self.callbacks for line in callback.on_divergence(self)]
            advice = "Lower learning_rate, or check the data at those steps."
            raise Divergence("\n".join([str(divergence), *notes]) + f" {advice}") from None
        with activity.doing(activity.SAVING):
            for callback in self.callbacks:
                callback.on_end(self)
            self.recorder.flush().result()
            self.stop.conclude()
        return self.progress

    def _train(self) -> None:
        batches = self.stop.until_asked(self._timed_batches(), lambda: self.stop_requested, self._stragglers.note_vote)
        self._step_started = time.perf_counter()
        for step, loaded in enumerate(batches, self.steps.start):
            previous = self._running
            self._running = self._dispatch(step, loaded)
            if previous:
                self._complete(previous)  # While the device runs this step.
            if self.monitor.nonfinite_steps or any(callback.needs_state(self, step) for callback in self.callbacks):
                self._complete_running()
            if self.finished:
                break
        self._complete_running()
        if self._data_ended:
            console.say(f"The data has ended after {self.progress.steps} steps, as num_epoch asks.")

    def _complete(self, dispatched: _Dispatched) -> None:
        """Waits for a step and logs it. Then the callbacks evaluate and save."""
        step = dispatched.step
        metrics = jax.device_get(dispatched.metrics)
        now = time.perf_counter()
        self.step_seconds = now - self._step_started
        remarks = self.monitor.classify(step, metrics) | self._stragglers.take_metrics()
        self.recorder.step(step, self.step_seconds, self._input_wait, metrics | remarks)
        self._step_started = now
        self._input_wait = 0.0
        self.progress.steps = step + 1
        self.progress.loss = float(metrics["learning/loss"])
        self.progress.data_state = dispatched.data_state
        self.progress.metrics = metrics
        self.monitor.judge(step, metrics)
        for callback in self.callbacks:
            callback.after_step(self, step)

    @property
    def is_idle(self) -> bool:
        """Whether no step is running, so that `state` is the one that `progress` describes."""
        return self._running is None

    def _dispatch(self, step: int, loaded: BatchWithState) -> _Dispatched:
        """Hands a step to the device, and returns without waiting for it."""
        try:
            with contextlib.ExitStack() as stack:
                for callback in self.callbacks:
                    stack.enter_context(callback.around_dispatch(self, step))
                self.state, metrics = self.train_step(self.state, loaded.batch)
        except Divergence:  # From max_checkify. The step before this one is intact, and still has to be logged.
            self._complete_running()
            raise
        return _Dispatched(step, metrics | loaded.metrics, loaded.state_to_save)

    def _complete_running(self) -> None:
        dispatched = self._running
        if dispatched:
            self._running = None
            self._complete(dispatched)
            self._step_started = time.perf_counter()  # What the callbacks took is no part of the next step.

    def _timed_batches(self) -> Iterator[BatchWithState]:
        """Yields a batch for each step, until the data ends. A wait counts unless the device was busy throughout."""
        asked = time.perf_counter()
        for loaded in itertools.islice(self.batches, len(self.steps)):
            if loaded.ended:
                self._data_ended = True
                return
            if self._running is None or self._running.metrics["learning/loss"].is_ready():
                self._input_wait += time.perf_counter() - asked
            yield loaded
            asked = time.perf_counter()
