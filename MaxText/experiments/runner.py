"""Trains trials one after another in this process, so that they share their compiled programs."""

import gc
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from MaxText import console
from MaxText.errors import Divergence, MaxloomError, Refusal, RepeatedDivergence
from MaxText.experiments.output import brief
from MaxText.experiments.runs import Outcome, read_run
from MaxText.experiments.trials import Trial
from MaxText.kernels.compiler import OutOfMemory
from MaxText.parallel import hosts, runtime
from MaxText.pyconfig import Config, Trait, keys_with
from MaxText.run.config import config_for_training
from MaxText.run.train import train_run
from MaxText.store.run_store import Record, RunStore
from MaxText.training import sharing

FINISHED = "finished"
DIVERGED = "diverged"
TOO_LARGE = "out of memory"
UNFINISHED = "unfinished"

_SECONDS_BETWEEN_STEP_LINES = 60
_SHOWN_ONCE = ("note:", "tokenizer: none", "data: tokenizing", "resuming at", "Stopped after")
_OF_SPEED = ("mesh", "memory", "attention", "expert_kernel", "pipeline", "planning", "runtime")
_OF_RESULTS = ("steps", "max_train_tokens", "num_epoch", "target_eval_loss", "load_parameters_path")
_OF_EVALUATION = ("eval_interval", "eval_steps", "max_eval_tokens", "grain_eval_files", "eval_sets", "eval_tasks")


class _State(Record):
    """How far a trial has come, and the keys that decide its result."""

    FILE = "trial.json"
    IF_REMOVED = "the sweep starts the trial again, or resumes it"

    status: str
    keys: dict[str, Any]


class Result(NamedTuple):
    """A trial, and what has become of it."""

    trial: Trial
    status: str
    outcome: Outcome | None  # None unless it has ended after at least one step.


def start_devices(config: Config) -> list[Any]:
    """Joins the other hosts as training would. Only then does the first host know that it is the first."""
    return runtime.start(config.runtime, config.recovery.step_timeout_seconds >= 0)


def run_trials(
    trials: Sequence[Trial],
    on_progress: Callable[[list[Result]], None],
    only: int = -1,
    further_keys: Callable[[Trial], dict[str, Any]] = lambda trial: {},
) -> list[Result]:
    """Trains or resumes all trials, or `only` that one. `further_keys` gives keys that leave a result as it is."""
    with hosts.together():
        for trial in trials:
            _check_keys_are_as_before(trial)
    results = [result_of(trial) for trial in trials]
    is_shown: Callable[[str], bool] = _Essentials() if only < 0 else lambda line: True
    with sharing.programs():
        for index, trial in enumerate(trials):
            if only not in (-1, index):
                continue
            began = time.monotonic()
            is_over = results[index].status in (FINISHED, DIVERGED)
            title = f"trial {index + 1} of {len(trials)}: {trial.name}"
            if not is_over:
                console.say(title)
            # A finished run is opened once more, since it notices other data, and evaluates any new sets.
            if not is_over or (results[index].status == FINISHED and trial.config.checkpoint.enable_checkpointing):
                results[index] = _train(trial, further_keys(trial), is_over, is_shown)
                on_progress(results)
            console.say(_ending(results[index], title if is_over else "", time.monotonic() - began))
    if only >= 0:  # The other jobs have gone on meanwhile.
        results = [result_of(trial) for trial in trials]
    on_progress(results)
    return results


def result_of(trial: Trial) -> Result:
    status = hosts.from_first(status_in, trial.folder) or UNFINISHED
    run = read_run(trial.folder, trial.name) if status in (FINISHED, DIVERGED) else None
    outcome = Outcome.of(run) if run and run.records else None
    return Result(trial, status, outcome)


def status_in(folder: RunStore) -> str | None:
    """Returns the status of the trial in a folder, or None if no sweep has begun one there."""
    state = folder.read(_State)
    return state.status if state else None


def _train(trial: Trial, further_keys: dict[str, Any], is_over: bool, is_shown: Callable[[str], bool]) -> Result:
    if not is_over:
        hosts.from_first(_keep, trial, UNFINISHED)
    try:
        with console.showing_only(lambda line: not is_over and is_shown(line)):
            train_run(config_for_training(trial.request.imposing(further_keys)))
        status = hosts.from_first(_status_at_end, trial)
    except (Divergence, RepeatedDivergence):
        status = DIVERGED
    except OutOfMemory as refusal:
        console.warn(f"{trial.name}: {refusal}")
        status = TOO_LARGE
    except MaxloomError as error:
        error.args = (f"In the trial {trial.name}: {error}",)
        raise
    gc.collect()  # This trial's state must leave the devices before the next one's is made.
    if not is_over:
        hosts.from_first(_keep, trial, status)
    return result_of(trial)


def _status_at_end(trial: Trial) -> str:
    return DIVERGED if Outcome.of(read_run(trial.folder, trial.name)).has_blown_up else FINISHED


def _keep(trial: Trial, status: str) -> None:
    with trial.folder.refusing_bad_storage():
        trial.folder.write(_State(status=status, keys=_deciding_keys(trial.config)))


def _deciding_keys(config: Config) -> dict[str, Any]:
    names = keys_with(Trait.COMPILED) | keys_with(Trait.GUARDED) | {*_OF_RESULTS, *config.flat("batch", "phases")}
    names -= {"eval_per_device_batch_size", *config.flat(*_OF_SPEED)}
    if not config.checkpoint.enable_checkpointing:  # Then it cannot be evaluated anew.
        names |= set(_OF_EVALUATION)
    return {key: value for key, value in config.flat().items() if key in names}


def _check_keys_are_as_before(trial: Trial) -> None:
    """A lone run may go on with other keys. In a sweep, old and new trials would then differ in silence."""
    state = trial.folder.read(_State)
    if state is None or not trial.folder.config.exists():
        return
    allowed = trial.config.checkpoint.allow_resume_changes
    for key, value in _deciding_keys(trial.config).items():
        if state.keys.get(key, value) != value and key not in allowed:
            raise Refusal(
                f"The trial {trial.name} began with {key}={brief(state.keys[key])}, and it is {brief(value)} now.\n"
                f"Put that back, choose a new run_name, or add 'allow_resume_changes=[{key}]'."
            )


def _ending(result: Result, title: str, seconds: float) -> str:
    loss = f", loss {result.outcome.loss:.4f}" if result.outcome and result.status == FINISHED else ""
    if title:
        return f"{title} had {result.status}{loss}"
    return f"  {result.status} after {seconds:.0f} s{loss}"


class _Essentials:
    """Chooses the few lines of a trial that a sweep shows: each note once, and a step now and then."""

    def __init__(self) -> None:
        self._shown: set[str] = set()
        self._last_step_line = time.monotonic()

    def __call__(self, line: str) -> bool:
        if line.startswith("completed step: 0,"):  # What came before was a compile, and the trial may be short.
            self._last_step_line = time.monotonic()
        if line.startswith("completed step") and time.monotonic() > self._last_step_line + _SECONDS_BETWEEN_STEP_LINES:
            self._last_step_line = time.monotonic()
            return True
        is_new = line.startswith(_SHOWN_ONCE) and line not in self._shown
        if is_new:
            self._shown.add(line)
        return is_new
