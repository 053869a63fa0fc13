"""Trains a run, from its start or from its newest checkpoint."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax

from MaxText import console, storage, tokenizer
from MaxText.checkpoint import lock, trees
from MaxText.checkpoint.manager import Checkpoints
from MaxText.data.batch import BatchWithState, Source
from MaxText.data.prefetch import Prefetcher
from MaxText.errors import MaxloomError, Refusal
from MaxText.evaluation.losses import LossEvaluator
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.run import extensions, origin, resume_check
from MaxText.run.compile import compile_evaluation
from MaxText.run.folder import RunFolder
from MaxText.run.inputs.loader import Data, open_data
from MaxText.run.job import Job, build_job
from MaxText.run.planning import fit, tuning
from MaxText.run.resume import Start, find_start
from MaxText.run.startup import start_for_training
from MaxText.telemetry.events import EventLog
from MaxText.telemetry.profiler import Profiler
from MaxText.telemetry.recorder import Recorder
from MaxText.telemetry.sinks import Attempt
from MaxText.telemetry.watchdog import Watchdog
from MaxText.training import guards
from MaxText.training.callbacks import Checkpointing, Evaluation, Profiling, has_reached
from MaxText.training.loop import Callback, Loop, Progress
from MaxText.training.state import shardings
from MaxText.training.stopping import Stop
from MaxText.training.user_callbacks import UserCallbacks


def train_run(config: Config) -> Progress:
    """Sets up one attempt at the run, and hands it to the loop. A fault in a `hosts.together` block ends all hosts."""
    folder = RunFolder.named(config.run)
    resume_check.check_allowed_names(config)
    events = EventLog(config.telemetry, folder.path)
    stop = Stop()
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(contextlib.closing(Watchdog(config.telemetry)))
        config, devices = start_for_training(config)
        job = build_job(config, devices)  # Refuses a bad shape or mesh before any data is read.
        fit.check_size(job)
        if jax.process_count() > 1:  # One host cannot leave alone. A lone process may, until it has work to save.
            stack.enter_context(stop.on_signals())

        # Open the data and the run's folder, and find the state to start from.
        with hosts.together():
            profiler = stack.enter_context(contextlib.closing(Profiler(config.telemetry, folder.path, stop.fail)))
            data = open_data(config, extensions.dataset(config))
            if not _is_packed(data):
                job = build_job(config, devices, packed=False)
            job.describe()
            hosts.from_first(_claim, folder, config, stop, stack)
            checkpoints = _open_checkpoints(job, folder, stop, events, stack)
            start = find_start(job, data, checkpoints, events.checkpoint)
        steps = range(int(start.state.step), job.steps)
        eval_pending = start.eval_pending and data.evaluation is not None
        progress = Progress(steps.start, eval_loss=start.eval_loss, eval_pending=eval_pending)
        has_work = bool(steps) or eval_pending
        if not has_work or has_reached(start.eval_loss, config.run.target_eval_loss):
            console.say(f"The run is already finished, after {steps.start} steps.")
            return progress

        # Compile while the first batches load. Only then is anything written.
        with hosts.together():
            prefetcher = Prefetcher(data.train, job.plan.rows, job.batch_sharding(job.plan.rows), start.data_states)
            stack.callback(prefetcher.close)
            job, train_step = _checkified_step(job) if config.guards.max_checkify else fit.step_for_run(job, folder)
            callbacks = _callbacks(job, data, start, profiler, checkpoints)
            batches = _started(prefetcher, config.run.reuse_example_batch)
            hosts.from_first(_write_settings, folder, job, data)
            attempt = Attempt(folder.path, start.run_id, steps, eval_pending, config.flat())
            recorder = Recorder(
                config.telemetry, attempt, job.step_cost(), events, watchdog.feed, stop.fail, lambda: stop.evicted
            )
            stack.enter_context(recorder)

        stack.enter_context(stop.on_signals())
        return Loop(train_step, batches, steps, start.state, progress, callbacks, recorder, stop).run()


def _callbacks(
    job: Job, data: Data, start: Start, profiler: Profiler, checkpoints: Checkpoints | None
) -> list[Callback]:
    """Returns what happens beside the steps, in order. A checkpoint holds its step's evaluation, so it comes after."""
    keys = job.config.run
    callbacks: list[Callback] = [Profiling(profiler)]
    if data.evaluation is not None:
        callbacks.append(Evaluation(_loss_evaluator(job, data.evaluation), keys.eval_interval, keys.target_eval_loss))
    if user_callbacks := extensions.callbacks(job.config):
        callbacks.append(UserCallbacks(user_callbacks))
    metadata = resume_check.describe(job, data.identity)
    metadata |= {"run_id": start.run_id, "extensions": extensions.describe(job.config, job.train_step, data.identity)}
    callbacks.append(Checkpointing(checkpoints, metadata))
    return callbacks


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
    job: Job, folder: RunFolder, stop: Stop, events: EventLog, stack: contextlib.ExitStack
) -> Checkpoints | None:
    keys = job.config.checkpoint
    if not keys.enable_checkpointing:
        return None
    checkpoints = Checkpoints(folder.checkpoints, keys, job.model.execution.layout.mesh, stop.fail, events.checkpoint)
    stack.callback(checkpoints.close)
    return checkpoints


def _started(prefetcher: Prefetcher, reuse_first: bool) -> Iterator[BatchWithState]:
    """Takes the first batch now, so that data that does not fit the checkpoint is refused before any step."""
    first = next(prefetcher)
    return itertools.repeat(first) if reuse_first else itertools.chain([first], prefetcher)


def _write_settings(folder: RunFolder, job: Job, data: Data) -> None:
    with _refusing_bad_storage(folder):
        origin.keep_with_training(folder, job.config, data.tokenizer)
        folder.write_config(job.config)
        tuning.keep(job, folder)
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


def _checkified_step(job: Job) -> tuple[Job, Any]:
    """The checks change what a step needs, so `auto` takes the plainest settings."""
    job = job.tuned(tuning.plainest(job))
    replicated = job.model.execution.layout.sharding()
    return job, guards.checkified(job.train_step, shardings(job.train_step.abstract_state), replicated)


def _loss_evaluator(job: Job, source: Source) -> LossEvaluator:
    rows = job.plan.evaluation
    eval_steps = job.config.run.eval_steps
    return LossEvaluator(
        compile_step=functools.partial(compile_evaluation, job),
        open_batches=functools.partial(Prefetcher, source, rows, job.batch_sharding(rows)),
        max_batches=eval_steps if eval_steps > 0 else None,
    )
