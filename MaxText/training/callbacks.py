"""What a run does beside its steps: changing phase, skipping, profiling, evaluation, user code and checkpointing."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from MaxText import activity, console, pytrees
from MaxText.model.weights import Tree
from MaxText.parallel import heap
from MaxText.store.checkpoints import Contents
from MaxText.store.manager import Checkpoints
from MaxText.telemetry.profiler import Profiler
from MaxText.telemetry.recorder import StepCost, as_scalars
from MaxText.telemetry.results import Results
from MaxText.telemetry.watchdog import Watchdog
from MaxText.training.loop import Callback, Loop
from MaxText.training.sharing import SharedStep
from MaxText.training.skips import Skips
from MaxText.training.state import TrainState
from MaxText.training.stopping import Stop

_LEAST_BYTES = 64 << 20  # A step with less is so short that the pauses would show.
# XLA's threads free and take the space, and give no sign of it. Only the first pause leaves the CPU idle.
_SECONDS_TO_FREE = 0.001
_SECONDS_TO_TAKE = 0.01
_SECONDS_BETWEEN_RELEASES = 0.5  # After each, the products fault their own buffers in again, which takes about 8 ms.


class PhaseStep(NamedTuple):
    """The step that one phase trains with."""

    train_step: Any
    cost: StepCost
    announcement: str


@dataclasses.dataclass
class PhaseChanges(Callback):
    """Gives the loop each new phase's step. The batches change by themselves."""

    phases: Mapping[int, PhaseStep]  # By their first steps.

    def around_dispatch(self, loop: Loop, step: int) -> contextlib.AbstractContextManager[None]:
        if step in self.phases:
            loop.train_step = self.phases[step].train_step
        return contextlib.nullcontext()

    def after_step(self, loop: Loop, step: int) -> None:
        if phase := self.phases.get(step + 1):
            loop.recorder.cost = phase.cost
            loop.monitor.forget_losses()  # Other data or another length has another loss.
            console.say(phase.announcement)


@dataclasses.dataclass
class Watching(Callback):
    """Tells the watchdog how the steps advance."""

    watchdog: Watchdog
    phase_starts: Collection[int]

    def on_start(self, loop: Loop) -> None:
        self.watchdog.forget_steps()

    def around_dispatch(self, loop: Loop, step: int) -> contextlib.AbstractContextManager[None]:
        self.watchdog.step_dispatched()
        if step in self.phase_starts:  # A CPU may run the step within this call.
            self.watchdog.forget_steps()
        return contextlib.nullcontext()

    def after_step(self, loop: Loop, step: int) -> None:
        self.watchdog.step_ended(step, loop.step_seconds)
        if step + 1 in self.phase_starts:
            self.watchdog.forget_steps()


@dataclasses.dataclass
class Skipping(Callback):
    """Runs the steps of `skip_batches` with a program that makes no update. It has to come after `PhaseChanges`."""

    skips: Skips
    program_at: Callable[[int], Any]

    @contextlib.contextmanager
    def around_dispatch(self, loop: Loop, step: int) -> Iterator[None]:
        usual = loop.train_step
        if step in self.skips:
            loop.train_step = self.program_at(step)
        try:
            yield
        finally:
            loop.train_step = usual


@dataclasses.dataclass
class Profiling(Callback):
    """Lets the profiler choose its steps."""

    profiler: Profiler

    def around_dispatch(self, loop: Loop, step: int) -> contextlib.AbstractContextManager[None]:
        return self.profiler.around(step, lambda: jax.block_until_ready(loop.state))

    def on_end(self, loop: Loop) -> None:
        self.profiler.close()


@dataclasses.dataclass
class Periodic:
    """One kind of evaluation, and how often it is due."""

    evaluate: Callable[[TrainState, int, Stop], Results | None]  # Takes the last step too. None: a stop cut it short.
    interval: int
    done_at: int | None = None  # The number of steps that the last evaluated state had completed.

    def is_due(self, loop: Loop, step: int) -> bool:
        return (step + 1) % self.interval == 0 or step + 1 == loop.steps.stop


@dataclasses.dataclass
class Evaluation(Callback):
    """Runs each part on its interval and after the last step, and ends the run at the target loss."""

    parts: Sequence[Periodic]
    target_loss: float  # 0: there is none.

    def on_start(self, loop: Loop) -> None:
        for part in self.parts:
            part.done_at = None if loop.progress.eval_is_stale else loop.progress.steps
        if loop.progress.eval_pending:
            self._run(loop, self._due(loop, loop.progress.steps - 1) or self.parts)

    def needs_state(self, loop: Loop, step: int) -> bool:
        return bool(self._due(loop, step))

    def after_step(self, loop: Loop, step: int) -> None:
        self._run(loop, self._due(loop, step))

    def on_end(self, loop: Loop) -> None:
        """Covers a run that ends early for good: its data ran out, it reached its target, or a callback asked."""
        if not loop.stop.agreed:
            self._run(loop, [part for part in self.parts if part.done_at != loop.progress.steps])

    def _due(self, loop: Loop, step: int) -> list[Periodic]:
        return [part for part in self.parts if part.is_due(loop, step)]

    def _run(self, loop: Loop, parts: Sequence[Periodic]) -> None:
        """Records the results of all the parts, or of none."""
        if not parts:
            return
        progress = loop.progress
        results = Results()
        with loop.recorder.timing("evaluation"), activity.doing(activity.EVALUATING):
            for part in parts:
                own = part.evaluate(loop.state, progress.steps - 1, loop.stop)
                progress.eval_pending = own is None
                if own is None:
                    loop.finished = True
                    return
                part.done_at = progress.steps
                results |= own
        loop.recorder.evaluation(progress.steps - 1, results)
        progress.metrics = progress.metrics | results.metrics
        if "eval/avg_loss" not in results.metrics or not progress.steps:  # Loaded weights are no result of this run.
            return
        progress.eval_loss = float(results.metrics["eval/avg_loss"])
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
    metadata: Callable[[int], dict[str, Any]]  # Gives what is saved with the checkpoint of a step.
    _due_since: int | None = None  # The step whose save has been put off.

    def on_start(self, loop: Loop) -> None:
        if self.checkpoints:
            loop.stop.wants_save = self.checkpoints.time_is_up

    def around_dispatch(self, loop: Loop, step: int) -> contextlib.AbstractContextManager[None]:
        if self.checkpoints and loop.stop.save_is_due:  # The hosts' clocks differ, so they have voted on it.
            self.checkpoints.make_due(step)
        return contextlib.nullcontext()

    def needs_state(self, loop: Loop, step: int) -> bool:
        return self.checkpoints is not None and (self._due_since is not None or self.checkpoints.is_due(step))

    def after_step(self, loop: Loop, step: int) -> None:
        if self.checkpoints is None or not self.needs_state(loop, step):
            return
        if self._due_since is None:
            self._due_since = step
        if loop.monitor.is_in_doubt:  # These weights may be the cause, so the save waits for a usual step.
            return
        if loop.finished or step == loop.steps[-1]:  # `on_end` saves it.
            return
        if loop.stop.may_save():
            with loop.recorder.timing("checkpoint"), activity.doing(activity.SAVING):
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
        results: dict[str, Any] = {
            "loss": progress.loss,
            "eval_loss": progress.eval_loss,
            "eval_owed": progress.eval_pending,
        }
        results["spikes"] = dataclasses.asdict(loop.monitor.spikes)
        data_state = progress.data_state() if progress.data_state else {}
        return Contents(pytrees.plain(loop.state.to_save()), data_state, self.metadata(progress.steps - 1) | results)

    def _restart_point(self) -> str:
        if self.checkpoints is None or self.checkpoints.newest is None:
            return "No checkpoint was saved."
        return f"The same command resumes from checkpoint {self.checkpoints.newest}."


class OneScratchSpace(Callback):
    """A step that waits in the queue takes its space before the running one frees its own, so here none waits."""

    def __init__(self) -> None:
        self._released_at = 0.0

    @staticmethod
    def pays_for(steps: Sequence[Any], platform: str) -> bool:
        compiled = [step for step in steps if isinstance(step, jax.stages.Compiled | SharedStep)]
        return platform == "cpu" and any(_scratch_bytes(step) >= _LEAST_BYTES for step in compiled)

    def on_start(self, loop: Loop) -> None:
        heap.release_unused()  # What the compiler has left.

    def around_dispatch(self, loop: Loop, step: int) -> contextlib.AbstractContextManager[None]:
        jax.block_until_ready(loop.state)
        time.sleep(_SECONDS_TO_FREE)
        return contextlib.nullcontext()

    def after_step(self, loop: Loop, step: int) -> None:
        """Hands back a place that the space has moved from, before the running step has filled the new one."""
        if loop.is_idle or time.monotonic() < self._released_at + _SECONDS_BETWEEN_RELEASES:
            return
        time.sleep(_SECONDS_TO_TAKE)
        heap.release_unused()
        self._released_at = time.monotonic()


def _scratch_bytes(step: Any) -> int:
    return step.memory_analysis().temp_size_in_bytes


@dataclasses.dataclass(frozen=True)
class Event:
    """What a callback is given after each step, on every host.

    Attributes:
        step: The step that has ended, counted from 0 as in `metrics.jsonl`.
        metrics: Its `learning/` metrics, and the `eval/` ones if it was evaluated. The device is already running the
            next step, so reading them holds nothing up.
        params: The weights after this step, as a tree of sharded arrays. They are a copy, which may be kept.
        stop: Call it to have the run evaluated and saved, and `train` return. Steps already under way end first: at
            most one, or two on several hosts.
    """

    step: int
    metrics: Mapping[str, float]
    params: Tree = dataclasses.field(repr=False)
    stop: Callable[[], None] = dataclasses.field(repr=False)


UserCallback = Callable[[Event], object]


class UserCallbacks(Callback):
    """Hands each step to the user's functions. If one raises, the run is saved and then ends with that error."""

    def __init__(self, functions: Sequence[UserCallback], have_own_allowance: bool) -> None:
        """Without `have_own_allowance`, their time counts against `step_timeout_seconds`."""
        self._have_own_allowance = have_own_allowance
        self._functions = list(functions)
        self._params: Tree | None = None  # After the step that is yet to be reported, if a later one has been sent.

    def around_dispatch(self, loop: Loop, step: int) -> contextlib.AbstractContextManager[None]:
        if not loop.is_idle:  # This step uses up the weights of the one before, which the host has not read yet.
            self._params = _copy(loop.state.params["params"])
        return contextlib.nullcontext()

    def after_step(self, loop: Loop, step: int) -> None:
        def request_stop() -> None:
            loop.stop_requested = True

        params = self._params or _copy(loop.state.params["params"])
        self._params = None
        event = Event(step, as_scalars(loop.progress.metrics), params, request_stop)
        allowance = activity.doing(activity.CALLING_BACK) if self._have_own_allowance else contextlib.nullcontext()
        try:
            with allowance:
                for function in self._functions:
                    function(event)
        except Exception as error:
            self._functions = []
            loop.stop.fail(error)


@jax.jit
def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)
