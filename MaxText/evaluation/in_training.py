"""The evaluations of a run in training: when each is due, and how it runs in each phase."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import xxhash

from MaxText.data.build.loaders import Data
from MaxText.data.prefetch import Prefetcher
from MaxText.errors import MaxloomError, Refusal
from MaxText.evaluation.evaluator import EvalData, Evaluator
from MaxText.evaluation.losses import LossEvaluator
from MaxText.evaluation.progress import CutShort, EvalProgress
from MaxText.evaluation.sets import mean_of_sets
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config
from MaxText.store import migrate
from MaxText.telemetry.results import EMA, Results
from MaxText.training import phases
from MaxText.training.callbacks import Periodic
from MaxText.training.job import Job, compile_evaluation
from MaxText.training.state import TrainState
from MaxText.training.stopping import Stop

_OF_EVALUATION = (
    "eval_steps",
    "max_eval_tokens",
    "eval_data_columns",
    "eval_tasks",
    "eval_tasks_limit",
    "eval_tasks_num_fewshot",
    "eval_prompts",
)


def read_eval_data(jobs: Sequence[Job], data: Sequence[Data]) -> EvalData:
    """Reads what is evaluated. It is the same in all phases, so that a curve goes on across them."""
    config = jobs[0].config
    training = [corpus for own in data for corpus in own.corpora] if config.run.eval_interval > 0 else []
    eval_data = EvalData.read(config, data[0].tokenizer, training, jobs[0].plan.evaluation)
    if config.run.target_eval_loss and data[0].evaluation is None and not eval_data.sets:
        raise Refusal("target_eval_loss is set, but no loss is evaluated. Set grain_eval_files or eval_sets.")
    if eval_data.tasks:
        eval_data.tasks.rehearse(min(job.config.batch.max_target_length for job in jobs))
    return eval_data


class RunEvaluation:
    """Evaluates a run's state, and its average if it keeps one, with the keys of the phase that it is in."""

    def __init__(self, jobs: Sequence[Job], data: Sequence[Data], eval_data: EvalData) -> None:
        self._jobs = jobs
        self._data = data
        self._eval_data = eval_data
        self._evaluators: dict[Any, Evaluator] = {}
        self._loss_steps: dict[Any, Any] = {}

    def parts(self) -> list[Periodic]:
        """Returns what is to be evaluated, each with its interval."""
        config = self._jobs[0].config
        eval_data = self._eval_data
        interval = config.run.eval_interval
        parts = []
        if self._data[0].evaluation is not None or eval_data.sets:
            parts.append(Periodic(functools.partial(self._with_average, self._losses), interval))
        if eval_data.tasks:
            own_interval = config.evaluation.eval_tasks_interval
            evaluate = functools.partial(self._with_average, self._tasks)
            parts.append(Periodic(evaluate, interval if own_interval == -1 else own_interval))
        if eval_data.prompts:
            parts.append(Periodic(self._samples, interval))
        return parts

    def _with_average(
        self, evaluate: Callable[[int, Tree, Tree, EvalProgress], Results], state: TrainState, step: int, stop: Stop
    ) -> Results | None:
        phase = phases.index_at(self._jobs, step)

        def run(progress: EvalProgress) -> Results:
            results = evaluate(phase, state.params["params"], state.buffers, progress)
            if average := self._jobs[phase].train_step.average(state):
                metrics = evaluate(phase, average, state.buffers, progress).metrics
                results |= Results({EMA + name.removeprefix("eval/"): value for name, value in metrics.items()})
            return results

        return _unless_stopped(run, stop)

    def _samples(self, state: TrainState, step: int, stop: Stop) -> Results | None:
        evaluator = self._evaluator(phases.index_at(self._jobs, step))
        return _unless_stopped(functools.partial(evaluator.samples, state.params["params"]), stop)

    def _tasks(self, phase: int, params: Tree, buffers: Tree, progress: EvalProgress) -> Results:
        return self._evaluator(phase).tasks(params, progress)

    def _losses(self, phase: int, params: Tree, buffers: Tree, progress: EvalProgress) -> Results:
        of_sets = self._evaluator(phase).sets(params, progress)
        source = self._data[phase].evaluation
        if source is None:
            return Results(mean_of_sets(of_sets.metrics)) | of_sets
        job = self._jobs[phase]
        program = phases.program_of(job)
        if program not in self._loss_steps:
            self._loss_steps[program] = compile_evaluation(job)
        step = functools.partial(self._loss_steps[program], {"params": params}, buffers)
        rows = job.plan.evaluation
        padding = job.plan.evaluation_padding
        batches = functools.partial(Prefetcher, source, rows, job.batch_sharding(rows + padding), padding=padding)
        return Results(LossEvaluator(step, batches, job.config.run.eval_steps)(progress)) | of_sets

    def _evaluator(self, phase: int) -> Evaluator:
        job = self._jobs[phase]
        return self._evaluators.setdefault(phases.program_of(job), Evaluator.beside(job, self._eval_data))


def _unless_stopped(evaluate: Callable[[EvalProgress], Results], stop: Stop) -> Results | None:
    """Returns None if the run has to stop instead. Every host evaluates the same, so all meet a fault alike."""
    try:
        return evaluate(EvalProgress(stop))
    except CutShort:
        return None
    except MaxloomError as error:
        stop.fail_on_all_hosts(error)
        return None


def describe_evaluation(config: Config, data: Data, eval_data: EvalData) -> str:
    """Returns a digest of all that decides what an evaluation finds in a given state."""
    keys = {key: value for key, value in config.changed().items() if key in _OF_EVALUATION}
    inputs = [keys, data.evaluation_digest, [(documents.name, documents.digest) for documents in eval_data.sets]]
    return xxhash.xxh3_64_hexdigest(json.dumps(inputs, sort_keys=True).encode())


def evaluates_otherwise(config: Config, digest: str, saved: Mapping[str, Any]) -> bool:
    """Returns whether the evaluation that a checkpoint holds answers another question than the keys ask now."""
    if not saved:
        return False
    before = saved["keys"]
    now = config.flat()
    if before["eval_interval"] <= 0 < now["eval_interval"]:
        return True
    keys = {key: now[key] for key in (*_OF_EVALUATION, "grain_eval_files", "eval_sets")}
    return not migrate.has_evaluated(saved, digest, keys)
