"""Trains a run, from its start or from its newest checkpoint."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator

from MaxText import console, tokenizer
from MaxText.checkpoint import trees
from MaxText.checkpoint.manager import Checkpoints, Restored
from MaxText.data.batch import Delivery, Source
from MaxText.data.feeder import Feeder
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.run.assemble import Job, build_job
from MaxText.run.compiling import compiled_step, start_for_training
from MaxText.run.feeding import open_data
from MaxText.run.folder import RunFolder
from MaxText.run.weights import initial_params
from MaxText.telemetry.recorder import Recorder
from MaxText.training.evaluation import Evaluator
from MaxText.training.loop import Loop, Progress


def train(config: Config) -> Progress:
    folder = RunFolder.named(config.run)
    config, devices = start_for_training(config)
    job = build_job(config, devices)  # Refuses a bad shape or mesh before any data is read.
    data = open_data(config)
    if not data.train.packed and not (data.evaluation and data.evaluation.packed):
        job = build_job(config, devices, packed=False)
    job.describe()
    with contextlib.ExitStack() as stack:
        checkpoints = None
        if config.checkpoint.enable_checkpointing:
            checkpoints = stack.enter_context(contextlib.closing(Checkpoints(folder.checkpoints, config.checkpoint)))
        start = _starting_point(job, checkpoints, data.first_step)
        steps, eval_loss = range(int(start.state.step), job.steps), start.about.get("eval_loss")
        if not steps or 0 < (eval_loss or 0) <= config.run.target_eval_loss:
            console.say(f"The run is already finished, after {steps.start} steps.")
            return Progress(steps.start, eval_loss=eval_loss)
        if hosts.is_first():
            folder.write_config(config)
            if data.tokenizer:
                tokenizer.save(data.tokenizer, folder.tokenizer)
        feeder = Feeder(data.train, job.plan.rows, job.batch_sharding(job.plan.rows), start.data_states)
        stack.callback(feeder.close)
        deliveries: Iterator[Delivery] = itertools.repeat(next(feeder)) if config.run.reuse_example_batch else feeder
        train_step = compiled_step(job)
        recorder = Recorder(config.telemetry, folder.path, steps, job.step_cost())
        stack.callback(recorder.close)
        about = {"keys": config.flat(), "batch": dataclasses.asdict(job.plan)}
        loop = Loop(config.run, train_step, deliveries, recorder, _evaluator(job, data.evaluation), checkpoints, about)
        return loop.run(start.state, steps)


def _starting_point(job: Job, checkpoints: Checkpoints | None, first_step: int) -> Restored:
    """The run's own checkpoint wins over any path."""
    template = job.stepper.abstract_state
    if checkpoints and (restored := checkpoints.restore_newest(template)):
        console.say(f"resuming at step {int(restored.state.step)}")
        return restored
    if path := job.config.checkpoint.load_full_state_path:
        state = trees.shaped_like(template, trees.restore(trees.find_items(path), trees.plain(template)))
        console.say(f"state: loaded from {path}; continuing at step {int(state.step)}, with the data from its start")
        return Restored(state, [], {})
    return Restored(job.stepper.initial_state(initial_params(job.config, job.model), first_step), [], {})


def _evaluator(job: Job, source: Source | None) -> Evaluator | None:
    if source is None:
        return None
    rows, batches = job.plan.evaluation, job.config.run.eval_steps
    open_feeder = functools.partial(Feeder, source, rows, job.batch_sharding(rows))
    return Evaluator(job.stepper, open_feeder, batches if batches > 0 else None)
