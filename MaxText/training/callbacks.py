"""What a run does beside its steps: profiling, evaluation and checkpointing."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from MaxText import console
from MaxText.checkpoint import trees
from MaxText.checkpoint.manager import Checkpoints
from MaxText.checkpoint.store import Contents
from MaxText.telemetry.profiler import Profiler
from MaxText.training.loop import Callback, Loop
from MaxText.training.state import TrainState
from MaxText.training.stopping import Stop


@dataclasses.dataclass
class Profiling(Callback):
    """Lets the profiler choose its steps."""

    profiler: Profiler

    def around_dispatch(self, loop: Loop, step: int) -> contextlib.AbstractContextManager[None]:
        return self.profiler.around(step, lambda: jax.block_until_ready(loop.state))

    def on_end(self, loop: Loop) -> None:
        self.profiler.close()


@dataclasses.dataclass
class Evaluation(Callback):
    """Evaluates every `interval` steps and after the last one, and ends the run at the target loss."""

    evaluate: Callable[[TrainState, Stop], dict[str, Any] | None]  # None: a stop has cut it short.
    interval: int
    target_loss: float  # 0: there is none.
    _evaluated_at: int | None = None  # The number of steps that the last evaluated state had completed.

    def on_start(self, loop: Loop) -> None:
        if loop.progress.eval_pending:
            self._run(loop)
        else:
            self._evaluated_at = loop.progress.steps

    def needs_state(self, loop: Loop, step: int) -> bool:
        return (step + 1) % self.interval == 0 or step == loop.steps[-1]

    def after_step(self, loop: Loop, step: int) -> None:
        if self.needs_state(loop, step):
            self._run(loop)

    def on_end(self, loop: Loop) -> None:
        """Covers a run that ends early for good, because its data ran out or a callback asked."""
        if not loop.stop.agreed and self._evaluated_at != loop.progress.steps:
            self._run(loop)

    def _run(self, loop: Loop) -> None:
        progress = loop.progress
        with loop.recorder.timing("evaluation"):
            metrics = self.evaluate(loop.state, loop.stop)
        progress.eval_pending = metrics is None
        if metrics is None:
            loop.finished = True
            return
        self._evaluated_at = progress.steps
        loop.recorder.evaluation(progress.steps - 1, metrics)
        progress.metrics = progress.metrics | metrics
        progress.eval_loss = float(metrics["eval/avg_loss"])
        if has_reached(progress.eval_loss, self.target_loss):
            console.say(f"The evaluation loss has reached target_eval_loss={self.target_loss}.")
            loop.finished = True


def has_reached(eval_loss: float | None, target_loss: float) -> bool:
    """Whether there is a `target_eval_loss`, and the loss is at or below it."""
    return eval_loss is not None and 0 < eval_loss <= target_loss


@dataclasses.dataclass
class Checkpointing(Callback):
    """Saves on the checkpoints' period and at the end, and says where a restart would go on.

    Every save commits only after the metrics are flushed, so a checkpoint is never ahead of `metrics.jsonl`.
    """

    checkpoints: Checkpoints | None  # None: nothing is saved.
    metadata: dict[str, Any]  # Saved with each checkpoint.
    _due_since: int | None = None  # The step whose save has been put off.

    def needs_state(self, loop: Loop, step: int) -> bool:
        return self.checkpoints is not None and (self._due_since is not None or self.checkpoints.is_due(step))

    def after_step(self, loop: Loop, step: int) -> None:
        if self.checkpoints is None or not self.needs_state(loop, step):
            return
        if self._due_since is None:
            self._due_since = step
        if loop.monitor.nonfinite_steps:  # These weights may be the cause, so the save waits for a finite step.
            return
        if loop.finished or step == loop.steps[-1]:  # `on_end` saves it.
            return
        if loop.stop.may_save():
            with loop.recorder.timing("checkpoint"):
                self.checkpoints.save(step, self._due_since, self._contents(loop), loop.recorder.flush())
        self._due_since = None

    def on_end(self, loop: Loop) -> None:
        progress = loop.progress
        if self.checkpoints and progress.data_state is not None and loop.stop.may_save():
            with loop.recorder.timing("checkpoint"):
                self.checkpoints.save_last(progress.steps - 1, self._contents(loop), loop.recorder.flush())
        if loop.stop.agreed:
            console.say(f"Stopped after {progress.steps} steps. {self._restart_point()}")

    def on_divergence(self, loop: Loop) -> list[str]:
        """Keeps the state for inspection, where no restart resumes it."""
        if self.checkpoints is None:
            return [self._restart_point()]
        self.checkpoints.wait()
        lines = []
        if loop.monitor.weights_are_finite and loop.progress.data_state is not None and loop.stop.may_save():
            kept = self.checkpoints.save_aside(loop.progress.steps - 1, self._contents(loop), loop.recorder.flush())
            if kept:
                lines.append(f"Its last finite state is kept in {kept}, for load_full_state_path.")
        return [*lines, self._restart_point()]

    def _contents(self, loop: Loop) -> Contents:
        progress = loop.progress
        evaluation = {"eval_loss": progress.eval_loss, "eval_owed": progress.eval_pending}  # As they are stored.
        return Contents(trees.plain(loop.state), progress.data_state or {}, self.metadata | evaluation)

    def _restart_point(self) -> str:
        if self.checkpoints is None or self.checkpoints.newest is None:
            return "No checkpoint was saved."
        return f"The same command resumes from checkpoint {self.checkpoints.newest}."
