"""Trains a run, from its start or from its newest checkpoint."""

import contextlib
import functools
import gc
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from MaxText import console, pytrees, tokenizer
from MaxText.data.batch import BatchWithState
from MaxText.data.build import spec
from MaxText.data.build.loaders import Data, open_phases
from MaxText.data.corpus.corpus import chat_encoder_in
from MaxText.data.phased import PhasedBatches
from MaxText.errors import LostPeer, Refusal, Setback
from MaxText.evaluation import in_training
from MaxText.evaluation.evaluator import EvalData
from MaxText.kernels.compiler import in_background
from MaxText.parallel import hosts
from MaxText.planning import elastic, fit, tuning
from MaxText.pyconfig import Config
from MaxText.run import startup
from MaxText.run.startup import start_for_training
from MaxText.store import lock, migrate, origin
from MaxText.store.manager import Checkpoints
from MaxText.store.run_store import RunStore
from MaxText.telemetry.events import EventLog
from MaxText.telemetry.history import replay_command
from MaxText.telemetry.profiler import Profiler
from MaxText.telemetry.recorder import Recorder
from MaxText.telemetry.sinks import Attempt
from MaxText.telemetry.watchdog import Watchdog
from MaxText.training import extensions, groups, phases, resume_check, starts, teaching
from MaxText.training.callbacks import (
    Checkpointing,
    Evaluation,
    OneScratchSpace,
    Periodic,
    PhaseChanges,
    PhaseStep,
    Profiling,
    Skipping,
    UserCallbacks,
    Watching,
    has_reached,
)
from MaxText.training.divergences import Divergences
from MaxText.training.job import Job
from MaxText.training.loop import Callback, Loop, Progress
from MaxText.training.monitor import Monitor, Spikes
from MaxText.training.resume import Start, find_start, learning_rate_ramp
from MaxText.training.rollback import Rollbacks
from MaxText.training.stopping import Stop


def train_run(config: Config) -> Progress:
    """Trains the run. After a rollback it starts again as a restart would, but in this process."""
    folder = RunStore.named(config.run)
    _check_keys(config)
    events = EventLog(config.telemetry, folder.path)
    stop = Stop()
    with Watchdog(config.telemetry, config.recovery.step_timeout_seconds) as watchdog, hosts.noticing_lost_peers():
        config, devices = start_for_training(config, watchdog)
        while True:
            with contextlib.suppress(Setback):
                return _attempt(config, devices, folder, events, stop, watchdog)
            watchdog.last_words = None
            stop.wants_save = lambda: False
            gc.collect()  # The state that was given up must leave the devices before another is read.
            events = EventLog(config.telemetry, folder.path)


def _attempt(
    config: Config, devices: Sequence[Any], folder: RunStore, events: EventLog, stop: Stop, watchdog: Watchdog
) -> Progress:
    """Sets up one attempt at the run, and hands it to the loop. A fault in a `hosts.together` block ends all hosts.

    `jobs` and `data` have an entry for each phase. Most runs have one.
    """
    with contextlib.ExitStack() as stack:
        rollbacks = Rollbacks(folder, config)
        config = config.replace(skip_batches=rollbacks.skips.ranges)
        planned = hosts.from_first(elastic.planned_devices, config, len(devices), folder)
        jobs = elastic.build_jobs(config, devices, planned)  # Refuses a bad shape or mesh before any data is read.
        phases.check_all_are_reached(config, jobs[0].steps)
        rollbacks.check_are_reached(jobs[0].steps)
        fit.check_sizes(jobs)
        if jax.process_count() > 1:  # One host cannot leave alone. A lone process may, until it has work to save.
            stack.enter_context(stop.on_signals())

        # Open the data and the run's folder, and find the state to start from.
        with hosts.together():
            profiler = stack.enter_context(contextlib.closing(Profiler(config.telemetry, folder.path, stop.fail)))
            data = open_phases([job.config for job in jobs], [job.plan for job in jobs])
            data = teaching.identified(config, data)
            eval_data = in_training.read_eval_data(jobs, data)
            intervals = [part.interval for part in in_training.RunEvaluation(jobs, data, eval_data).parts()]
            startup.check_inputs(data, eval_data)
            phases.describe(jobs)
            phases.describe_data(config, {job.start: job.plan for job in jobs}, data, jobs[0].steps)
            hosts.from_first(_claim, folder, config, jobs[0], stop, stack)
            if config.checkpoint.enable_checkpointing:
                startup.check_folder_is_shared(folder)
            divergences = Divergences(folder, jobs[0], data)
            divergences.check()
            checkpoints = _open_checkpoints(jobs[0], folder, intervals, stop, events, stack)
            start = find_start(jobs, data, rollbacks.candidates(checkpoints), events.checkpoint)
            ramp = learning_rate_ramp(jobs, start)
            config = config.replace(learning_rate_ramp=ramp)
            jobs = [job.with_ramp(ramp) for job in jobs]
        steps, progress = _work_left(jobs, data, eval_data, start, evaluates=bool(intervals))
        if start.metadata and not steps:
            progress.loss = migrate.last_loss(start.metadata, folder.path, steps.start - 1)
        if not steps and not progress.eval_pending:
            console.say(f"The run is already finished, after {steps.start} steps.")
            return progress

        # Compile every phase that is still to come, while the first batches load. Only then is anything written.
        with hosts.together():
            data = teaching.with_stored_logits(jobs, data, steps, start.data_states, start.run_id)
            reader = PhasedBatches(list(map(phases.reading, jobs, data)), steps.start, start.data_states, hosts.gather)
            stack.callback(reader.close)
            now = phases.index_at(jobs, steps.start)
            elastic.announce(jobs[now])
            with in_background(reader.open):
                jobs[now:], compiled = fit.steps_for_run(jobs[now:], folder)
            evaluations = in_training.RunEvaluation(jobs, data, eval_data).parts()
            descriptions = [_description(jobs[: i + 1], own, eval_data, start) for i, own in enumerate(data)]
            callbacks = _callbacks(jobs, compiled[1:], descriptions, evaluations, profiler, checkpoints)
            callbacks.insert(0, Watching(watchdog, {job.start for job in jobs}))
            if rollbacks.skips.ranges:
                callbacks.append(Skipping(rollbacks.skips, phases.steps_without_update(jobs)))
            if OneScratchSpace.pays_for(compiled, devices[0].platform):
                callbacks.insert(0, OneScratchSpace())
            batches = _started(reader, config.run.reuse_example_batch)
            hosts.from_first(_write_settings, folder, config, steps.start, jobs[now:], data)
            attempt = Attempt(folder.path, start.run_id, steps, progress.eval_pending, config.flat())
            cost = jobs[now].step_cost()
            recorder = Recorder(
                config.telemetry, attempt, cost, events, stop.fail, lambda: stop.evicted, phases.totals(jobs)
            )
            stack.enter_context(recorder)

        stack.enter_context(stop.on_signals())
        watchdog.last_words = functools.partial(_last_words, recorder, checkpoints)
        monitor = Monitor(replay_command(config.flat()), rollbacks.skips, rollbacks.are_left, Spikes(**start.spikes))
        with divergences.recording(progress), rollbacks.recording(checkpoints), hosts.noticing_lost_peers():
            return Loop(compiled[0], batches, steps, start.state, progress, callbacks, recorder, stop, monitor).run()


def _last_words(recorder: Recorder, checkpoints: Checkpoints | None, reason: str) -> None:
    """A hung run cannot save its state, but it can write its metrics, and finish a save that has begun."""
    recorder.abandon(reason)
    if checkpoints:
        checkpoints.wait()


def _check_keys(config: Config) -> None:
    resume_check.check_allowed_names(config)
    if config.checkpoint.use_ema and not config.checkpoint.load_parameters_path:
        raise Refusal(
            "use_ema chooses the weights of load_parameters_path, which is not set. To keep one, set ema_decay."
        )
    if config.run.reuse_example_batch and (config.phases.phases or config.phases.enable_rampup_batch_size):
        raise Refusal("reuse_example_batch repeats one batch, but phases or the ramp-up change it. Keep one.")


def _work_left(
    jobs: Sequence[Job], data: Sequence[Data], eval_data: EvalData, start: Start, evaluates: bool
) -> tuple[range, Progress]:
    """Returns the steps to run, and where the run stands. A finished run may still owe an evaluation on new data."""
    config = jobs[0].config
    done = int(start.state.step)
    evaluated = in_training.describe_evaluation(config, data[phases.index_at(jobs, done - 1)], eval_data)
    is_stale = evaluates and in_training.evaluates_otherwise(config, evaluated, start.metadata)
    progress = Progress(
        done, eval_loss=start.eval_loss, eval_pending=evaluates and start.eval_pending, eval_is_stale=is_stale
    )
    if done < jobs[0].steps and not has_reached(start.eval_loss, config.run.target_eval_loss):
        return range(done, jobs[0].steps), progress
    resume_check.check_finished(jobs[0], start.metadata)
    progress.eval_pending |= is_stale
    return range(done, done), progress


def _callbacks(
    jobs: Sequence[Job],
    later_steps: Sequence[Any],
    descriptions: Sequence[dict[str, Any]],
    evaluations: Sequence[Periodic],
    profiler: Profiler,
    checkpoints: Checkpoints | None,
) -> list[Callback]:
    """Returns what happens beside the steps, in order. A checkpoint holds its step's evaluation, so it comes after.

    `later_steps` has the compiled step of each phase that this attempt has yet to enter.
    """
    config = jobs[0].config
    callbacks: list[Callback] = [Profiling(profiler), Evaluation(evaluations, config.run.target_eval_loss)]
    if user_callbacks := extensions.callbacks(config):
        callbacks.append(UserCallbacks(user_callbacks, have_own_allowance=config.recovery.step_timeout_seconds <= 0))
    callbacks.append(Checkpointing(checkpoints, lambda step: descriptions[phases.index_at(jobs, step)]))
    later = {}
    for index, train_step in enumerate(later_steps, len(jobs) - len(later_steps)):
        announcement = f"phase {index} begins: {phases.changes(jobs[index - 1], jobs[index])}"
        later[jobs[index].start] = PhaseStep(train_step, jobs[index].step_cost(), announcement)
    return [*callbacks, PhaseChanges(later)]


def _description(jobs_so_far: Sequence[Job], data: Data, eval_data: EvalData, start: Start) -> dict[str, Any]:
    """Returns what the checkpoints of a phase say of the run. Their keys are those that hold in that phase."""
    job = jobs_so_far[-1]
    return resume_check.describe(job, data.identity) | {
        "run_id": start.run_id,
        "fingerprints": {corpus.name: corpus.fingerprint for corpus in data.corpora},
        "evaluated": in_training.describe_evaluation(job.config, data, eval_data),
        "extensions": extensions.describe(job.config, job.train_step, data.identity),
        "longest_length": max(each.config.batch.max_target_length for each in jobs_so_far),
    }


def _claim(folder: RunStore, config: Config, job: Job, stop: Stop, stack: contextlib.ExitStack) -> None:
    """Locks the run's folder until `stack` closes."""
    with folder.refusing_bad_storage():
        folder.check_is_no_sweep()
        stack.enter_context(lock.hold(folder.path, stop.evict))
    if not folder.has_checkpoints():
        folder.check_none_was_saved(before=min((first for first, _ in config.recovery.skip_batches), default=math.inf))
        config.report_keys_idle_in_training(is_new_run=True)
        groups.check_decay_mask(config.optimizer, list(pytrees.flat(job.model.weights)))
    elif not config.checkpoint.enable_checkpointing:
        raise Refusal(
            f"{folder.path} has checkpoints, and enable_checkpointing=false would overwrite their config and metrics.\n"
            "Choose another run_name."
        )


def _open_checkpoints(
    job: Job,
    folder: RunStore,
    eval_intervals: Sequence[int],
    stop: Stop,
    events: EventLog,
    stack: contextlib.ExitStack,
) -> Checkpoints | None:
    keys = job.config.checkpoint
    if not keys.enable_checkpointing:
        return None
    mesh = job.model.execution.layout.mesh
    weights = pytrees.flat(job.model.weights)
    # Norms and routers are small, and a routing bias moves without a gradient.
    frozen = [name for name in job.train_step.freeze.names if weights[name].role in ("matrix", "embedding", "head")]
    checkpoints = Checkpoints(
        folder.checkpoints,
        keys,
        mesh,
        stop.fail,
        events.checkpoint,
        eval_intervals,
        chosen=job.config.chosen,
        frozen_paths=[f"params/params/{name}" for name in frozen],
    )
    stack.push(lambda _, error, __: checkpoints.close(wait=not isinstance(error, LostPeer)))
    return checkpoints


def _started(batches: PhasedBatches, reuse_first: bool) -> Iterator[BatchWithState]:
    """Takes the first batch now, so that data that does not fit the checkpoint is refused before any step."""
    first = next(batches)
    return itertools.repeat(first) if reuse_first else itertools.chain([first], batches)


def _write_settings(
    folder: RunStore, config: Config, first_step: int, jobs: Sequence[Job], all_data: Sequence[Data]
) -> None:
    data = all_data[0]
    with folder.refusing_bad_storage():
        chat = chat_encoder_in(data.corpora)
        origin.keep_with_training(folder, config, data.tokenizer, chat)
        folder.write_config(config)
        spec.keep_records(folder, config.data, data.corpora)
        tuning.keep(jobs, folder)
        starts.keep(folder, first_step, jobs, all_data)
        if data.tokenizer:
            tokenizer.save(data.tokenizer, folder.tokenizer)
