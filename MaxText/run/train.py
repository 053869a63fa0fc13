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
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.run import resume_check
from MaxText.run.compile import compiled_step, start_for_training
from MaxText.run.folder import RunFolder
from MaxText.run.inputs.loader import Data, open_data
from MaxText.run.job import Job, build_job
from MaxText.run.resume import find_start
from MaxText.telemetry.events import EventLog
from MaxText.telemetry.profiler import Profiler
from MaxText.telemetry.recorder import Recorder
from MaxText.telemetry.sinks import Attempt
from MaxText.telemetry.watchdog import Watchdog
from MaxText.training import guards
from MaxText.training.evaluation import Evaluator
from MaxText.training.loop import Loop, Progress
from MaxText.training.state import shardings
from MaxText.training.stopping import Stop


def train_run(config: Config) -> Progress:
    folder = RunFolder.named(config.run)
    resume_check.check_allowed_names(config)
    events = EventLog(config.telemetry, folder.path)
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(contextlib.closing(Watchdog(config.telemetry)))
        config, devices = start_for_training(config)
        job = build_job(config, devices)  # Refuses a bad shape or mesh before any data is read.
        mesh = job.model.execution.layout.mesh
        stop = Stop()
        if jax.process_count() > 1:  # One host cannot leave alone. A lone process may, until it has work to save.
            stack.enter_context(stop.on_signals())
        with hosts.together():
            profiler = stack.enter_context(contextlib.closing(Profiler(config.telemetry, folder.path, stop.fail)))
            data = open_data(config)
            if not data.train.packed and not (data.evaluation and data.evaluation.packed):
                job = build_job(config, devices, packed=False)
            job.describe()
            hosts.from_first(_claim, folder, config, stop, stack)
            checkpoints = None
            if config.checkpoint.enable_checkpointing:
                checkpoints = Checkpoints(folder.checkpoints, config.checkpoint, mesh, stop.fail, events.checkpoint)
                stack.callback(checkpoints.close)
            start = find_start(job, data, checkpoints, events.checkpoint)
        steps, evaluator = range(int(start.state.step), job.steps), _evaluator(job, data.evaluation)
        eval_pending = start.eval_pending and evaluator is not None
        if not (steps or eval_pending) or 0 < (start.eval_loss or 0) <= config.run.target_eval_loss:
            console.say(f"The run is already finished, after {steps.start} steps.")
            return Progress(steps.start, eval_loss=start.eval_loss)
        with hosts.together():
            prefetcher = Prefetcher(data.train, job.plan.rows, job.batch_sharding(job.plan.rows), start.data_states)
            stack.callback(prefetcher.close)
            train_step = _checked_step(job) if config.guards.max_checkify else compiled_step(job)
            first = next(prefetcher)  # Data that does not fit the checkpoint is refused before anything is written.
            deliveries: Iterator[BatchWithState] = itertools.chain([first], prefetcher)
            if config.run.reuse_example_batch:
                deliveries = itertools.repeat(first)
            hosts.from_first(_write_settings, folder, config, data)
            attempt = Attempt(folder.path, start.run_id, steps, eval_pending, config.flat())
            recorder = Recorder(
                config.telemetry, attempt, job.step_cost(), events, watchdog.feed, stop.fail, lambda: stop.evicted
            )
            stack.enter_context(recorder)
        stack.enter_context(stop.on_signals())
        metadata = resume_check.describe(job, data.identity) | {"run_id": start.run_id}
        loop = Loop(config.run, train_step, deliveries, recorder, profiler, evaluator, checkpoints, stop, metadata)
        return loop.run(start.state, steps, start.eval_loss, eval_pending)


def _claim(folder: RunFolder, config: Config, stop: Stop, stack: contextlib.ExitStack) -> None:
    with _refusing_bad_storage(folder):
        stack.enter_context(lock.hold(folder.path, stop.evict))
    if not config.checkpoint.enable_checkpointing and trees.saved_steps(folder.checkpoints):
        raise Refusal(
            f"{folder.path} has checkpoints, and enable_checkpointing=false would overwrite their config and metrics.\n"
            "Choose another run_name."
        )


def _write_settings(folder: RunFolder, config: Config, data: Data) -> None:
    with _refusing_bad_storage(folder):
        folder.write_config(config)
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


def _checked_step(job: Job) -> Any:
    outputs = shardings(job.train_step.abstract_state), job.model.execution.layout.sharding()
    return guards.checked(job.train_step, outputs)


def _evaluator(job: Job, source: Source | None) -> Evaluator | None:
    if source is None:
        return None
    rows, batches = job.plan.evaluation, job.config.run.eval_steps
    open_prefetcher = functools.partial(Prefetcher, source, rows, job.batch_sharding(rows))
    return Evaluator(job.train_step, open_prefetcher, batches if batches > 0 else None)
