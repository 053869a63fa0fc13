"""Trains a run, from its start or from its newest checkpoint."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from MaxText import console, storage, tokenizer
from MaxText.checkpoint import lock, trees
from MaxText.checkpoint.manager import Checkpoints
from MaxText.data.batch import BatchWithState
from MaxText.data.phased import PhaseData, PhasedBatches
from MaxText.data.prefetch import Prefetcher
from MaxText.errors import MaxloomError, Refusal
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.run import extensions, origin, phases, resume_check, train_evaluation
from MaxText.run.folder import RunFolder
from MaxText.run.inputs.loader import Data, open_phases
from MaxText.run.job import Job
from MaxText.run.planning import fit, tuning
from MaxText.run.resume import Start, find_start
from MaxText.run.startup import start_for_training
from MaxText.telemetry.events import EventLog
from MaxText.telemetry.profiler import Profiler
from MaxText.telemetry.recorder import Recorder
from MaxText.telemetry.sinks import Attempt
from MaxText.telemetry.watchdog import Watchdog
from MaxText.training.callbacks import (
    Checkpointing,
    Evaluation,
    Periodic,
    PhaseChanges,
    PhaseStep,
    Profiling,
    has_reached,
)
from MaxText.training.loop import Callback, Loop, Progress
from MaxText.training.stopping import Stop
from MaxText.training.user_callbacks import UserCallbacks


def train_run(config: Config) -> Progress:
    """Sets up one attempt at the run, and hands it to the loop. A fault in a `hosts.together` block ends all hosts.

    `jobs` and `data` have an entry for each phase. Most runs have one.
    """
    folder = RunFolder.named(config.run)
    _check_keys(config)
    events = EventLog(config.telemetry, folder.path)
    stop = Stop()
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(contextlib.closing(Watchdog(config.telemetry)))
        config, devices = start_for_training(config)
        jobs = phases.build_jobs(config, devices)  # Refuses a bad shape or mesh before any data is read.
        phases.check_all_are_reached(config, jobs[0].steps)
        fit.check_sizes(jobs)
        if jax.process_count() > 1:  # One host cannot leave alone. A lone process may, until it has work to save.
            stack.enter_context(stop.on_signals())

        # Open the data and the run's folder, and find the state to start from.
        with hosts.together():
            profiler = stack.enter_context(contextlib.closing(Profiler(config.telemetry, folder.path, stop.fail)))
            data = open_phases([job.config for job in jobs], [job.plan for job in jobs], extensions.dataset(config))
            if not any(map(_is_packed, data)):
                jobs = phases.build_jobs(config, devices, packed=False)
            material = train_evaluation.read_material(jobs, data)
            intervals = [part.interval for part in train_evaluation.RunEvaluation(jobs, data, material).parts()]
            phases.describe(jobs)
            hosts.from_first(_claim, folder, config, stop, stack)
            checkpoints = _open_checkpoints(jobs[0], folder, intervals, stop, events, stack)
            start = find_start(jobs, data, checkpoints, events.checkpoint)
        steps = range(int(start.state.step), jobs[0].steps)
        eval_pending = start.eval_pending and bool(intervals)
        progress = Progress(steps.start, eval_loss=start.eval_loss, eval_pending=eval_pending)
        has_work = bool(steps) or eval_pending
        if not has_work or has_reached(start.eval_loss, config.run.target_eval_loss):
            console.say(f"The run is already finished, after {steps.start} steps.")
            return progress

        # Compile every phase that is still to come, while the first batches load. Only then is anything written.
        with hosts.together():
            reader = PhasedBatches(list(map(_reading, jobs, data)), steps.start, start.data_states, hosts.gather)
            stack.callback(reader.close)
            now = phases.index_at(jobs, steps.start)
            jobs[now:], compiled = fit.steps_for_run(jobs[now:], folder)
            evaluations = train_evaluation.RunEvaluation(jobs, data, material).parts()
            callbacks = _callbacks(jobs, compiled[1:], data, evaluations, start, profiler, checkpoints)
            batches = _started(reader, config.run.reuse_example_batch)
            hosts.from_first(_write_settings, folder, config, jobs[now:], data[0])
            attempt = Attempt(folder.path, start.run_id, steps, eval_pending, config.flat())
            cost = jobs[now].step_cost()
            recorder = Recorder(config.telemetry, attempt, cost, events, watchdog.feed, stop.fail, lambda: stop.evicted)
            stack.enter_context(recorder)

        stack.enter_context(stop.on_signals())
        return Loop(compiled[0], batches, steps, start.state, progress, callbacks, recorder, stop).run()


def _check_keys(config: Config) -> None:
    resume_check.check_allowed_names(config)
    train_evaluation.check_keys(config)
    if config.checkpoint.use_ema and not config.checkpoint.load_parameters_path:
        raise Refusal(
            "use_ema chooses the weights of load_parameters_path, which is not set. To keep one, set ema_decay."
        )
    if config.run.reuse_example_batch and (config.phases.phases or config.phases.enable_rampup_batch_size):
        raise Refusal("reuse_example_batch repeats one batch, but phases or the ramp-up change it. Keep one.")


def _callbacks(
    jobs: Sequence[Job],
    later_steps: Sequence[Any],
    data: Sequence[Data],
    evaluations: Sequence[Periodic],
    start: Start,
    profiler: Profiler,
    checkpoints: Checkpoints | None,
) -> list[Callback]:
    """Returns what happens beside the steps, in order. A checkpoint holds its step's evaluation, so it comes after.

    `later_steps` has the compiled step of each phase that this attempt has yet to enter.
    """
    config = jobs[0].config
    callbacks: list[Callback] = [Profiling(profiler), Evaluation(evaluations, config.run.target_eval_loss)]
    if user_callbacks := extensions.callbacks(config):
        callbacks.append(UserCallbacks(user_callbacks))
    descriptions = [_description(jobs[: index + 1], data[index], start) for index in range(len(jobs))]
    callbacks.append(Checkpointing(checkpoints, lambda step: descriptions[phases.index_at(jobs, step)]))
    later = {}
    for index, train_step in enumerate(later_steps, len(jobs) - len(later_steps)):
        announcement = f"phase {index} begins: {phases.changes(jobs[index - 1], jobs[index])}"
        later[jobs[index].start] = PhaseStep(train_step, jobs[index].step_cost(), announcement)
    return [*callbacks, PhaseChanges(later)]


def _description(jobs_so_far: Sequence[Job], data: Data, start: Start) -> dict[str, Any]:
    """Returns what the checkpoints of a phase say of the run. Their keys are those that hold in that phase."""
    job = jobs_so_far[-1]
    return resume_check.describe(job, data.identity) | {
        "run_id": start.run_id,
        "extensions": extensions.describe(job.config, job.train_step, data.identity),
        "longest_length": max(each.config.batch.max_target_length for each in jobs_so_far),
    }


def _reading(job: Job, data: Data) -> PhaseData:
    rows = job.plan.rows
    return PhaseData(
        job.start, functools.partial(Prefetcher, data.train, rows, job.batch_sharding(rows)), job.restarts_data
    )


def _is_packed(data: Data) -> bool:
    """Whether any sequence may hold several documents. If none does, attention needs no segment ids."""
    return any(source.packed for source in (data.train, data.evaluation) if source is not None)


def _claim(folder: RunFolder, config: Config, stop: Stop, stack: contextlib.ExitStack) -> None:
    """Locks the run's folder until `stack` closes."""
    with _refusing_bad_storage(folder):
        stack.enter_context(lock.hold(folder.path, stop.evict))
    if not config.checkpoint.enable_checkpointing and trees.saved_steps(folder.checkpoints):
        raise Refusal(
            f"{folder.path} has checkpoints, and enable_checkpointing=false would overwrite their config and metrics.\n"
            "Choose another run_name."
        )


def _open_checkpoints(
    job: Job,
    folder: RunFolder,
    eval_intervals: Sequence[int],
    stop: Stop,
    events: EventLog,
    stack: contextlib.ExitStack,
) -> Checkpoints | None:
    keys = job.config.checkpoint
    if not keys.enable_checkpointing:
        return None
    mesh = job.model.execution.layout.mesh
    checkpoints = Checkpoints(folder.checkpoints, keys, mesh, stop.fail, events.checkpoint, eval_intervals)
    stack.callback(checkpoints.close)
    return checkpoints


def _started(batches: PhasedBatches, reuse_first: bool) -> Iterator[BatchWithState]:
    """Takes the first batch now, so that data that does not fit the checkpoint is refused before any step."""
    first = next(batches)
    return itertools.repeat(first) if reuse_first else itertools.chain([first], batches)


def _write_settings(folder: RunFolder, config: Config, jobs: Sequence[Job], data: Data) -> None:
    with _refusing_bad_storage(folder):
        origin.keep_with_training(folder, config, data.tokenizer)
        folder.write_config(config)
        tuning.keep(jobs, folder)
        if data.tokenizer:
            tokenizer.save(data.tokenizer, folder.tokenizer)


@contextlib.contextmanager
def _refusing_bad_storage(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except MaxloomError:
        raise
    except Exception as error:  # Storage clients share no base class.
        reason = storage.reason(error)
        raise Refusal(f"{folder.path} cannot be written: {reason}. Check base_output_directory.") from None
