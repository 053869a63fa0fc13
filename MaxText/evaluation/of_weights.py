"""Evaluates a run, a checkpoint or a Hugging Face model, without training."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import jax

from MaxText import console, storage
from MaxText.data.batch import Batch, Source, plan_batches
from MaxText.data.build.corpora import train_corpora
from MaxText.data.build.loaders import open_evaluation
from MaxText.data.build.spec import DataSpec
from MaxText.data.prefetch import Prefetcher
from MaxText.errors import Refusal
from MaxText.evaluation.evaluator import EvalData, Evaluator
from MaxText.evaluation.losses import LossEvaluator
from MaxText.evaluation.progress import EvalProgress
from MaxText.evaluation.scoring import BatchSize
from MaxText.evaluation.sets import mean_of_sets
from MaxText.inference.quantized import dequantize_tree
from MaxText.inference.weights import params_for_inference, with_exact_type_on_cpu
from MaxText.model.build import build_model
from MaxText.model.weights import Tree
from MaxText.parallel import hosts, runtime
from MaxText.pyconfig import Config, Request
from MaxText.store import origin
from MaxText.store.implied_keys import (
    of_sections,
    trained_source,
    with_keys_of_weights,
    with_weights_named,
)
from MaxText.store.tokenizers import tokenizer_if_any
from MaxText.telemetry.recorder import as_scalars
from MaxText.telemetry.results import Results
from MaxText.training.job import batch_sharding, rows_are_packed
from MaxText.training.objective import NextToken
from MaxText.training.step import Evaluated

_SHORTEST_ROW = 256
# The tokens that each device takes at once, unless the user sets a batch size. More would not be faster.
_BATCH_TOKENS = {"cpu": 1024}
_ACCELERATOR_BATCH_TOKENS = 8192
_BATCH_KEYS = {"per_device_batch_size", "eval_per_device_batch_size"}


def config_for_evaluation(request: Request) -> Config:
    """Returns the keys of `eval`. Unless something is named to evaluate, a run is evaluated as it was in training."""
    request, config = with_weights_named(request)
    saved = trained_source(config).keys
    is_as_in_training = bool(saved) and not _names_anything(config)
    implied: dict[str, Any] = {}
    if is_as_in_training:
        implied = of_sections(saved, "evaluation") | {"eval_output_file": ""}
        if not saved["use_dpo"]:  # Its own data has pairs, whose loss needs the reference model.
            implied |= of_sections(saved, "data", "chat") | {"chat_template": "", "chat_template_path": ""}
        implied |= {key: saved[key] for key in ("eval_steps", *_BATCH_KEYS)}
    config = with_keys_of_weights(request, config, implied)
    if not _names_anything(config):
        raise Refusal("There is nothing to evaluate. Set eval_sets, eval_tasks, eval_prompts or grain_eval_files.")
    if config.preference.use_dpo:
        raise Refusal("eval scores text, and use_dpo=true names pairs. Leave it out, and set eval_sets or eval_tasks.")
    if is_as_in_training:
        return config.override(dtype=config.precision.dtype)
    # The scores of named sets and tasks must not depend on whether the model is opened as a run or as its export.
    return _reading_conversations(config.replace(max_target_length=origin.context_length(config)))


def _reading_conversations(config: Config) -> Config:
    """Under `use_chat_template`, the records of sets and of evaluation data are conversations, as in SFT."""
    has_records = config.evaluation.eval_sets or _names_data(config)
    return config.replace(use_sft=True) if config.chat.use_chat_template and has_records else config


def evaluate(config: Config) -> Results:
    """Runs every evaluation that the keys name. All is read and checked before the weights are loaded."""
    devices = runtime.start(config.runtime)
    config = with_exact_type_on_cpu(config, devices)
    for hint in config.hints():
        console.say(f"note: {hint}")
    # A run's accumulation and global batch play no part, and may not fit these devices.
    one_pass = config.batch.model_copy(update={"global_batch_size": 0, "gradient_accumulation_steps": 1})
    rows = plan_batches(one_pass, len(devices)).evaluation
    if not config.given & _BATCH_KEYS and config.run.eval_steps <= 0:  # A model's whole context may be very long.
        rows = min(rows, batch_size(config, devices, rows).shape(config.batch.max_target_length)[0])
    with hosts.together():
        hosts.from_first(_check_output, config.evaluation.eval_output_file)
        spec = DataSpec.of(config)
        training = train_corpora(spec) if config.data.eval_holdout_fraction else []
        tokenizer = tokenizer_if_any(config)
        stop_ids = origin.of_weights(config, tokenizer).stop_ids(tokenizer) if tokenizer else []
        eval_data = EvalData.read(config, tokenizer, training, rows, stop_ids)
        source = open_evaluation(spec, eval_data.tokenizer, training, rows) if _names_data(config) else None
        if eval_data.tasks:
            eval_data.tasks.rehearse(config.batch.max_target_length)
    evaluator = Evaluator(config, devices, eval_data, batch_size(config, devices, rows))
    params = params_for_inference(config, build_model(config, devices))

    progress = EvalProgress()
    of_sets = evaluator.sets(params, progress)
    overall = _loss(config, devices, params, source, rows) if source else mean_of_sets(of_sets.metrics)
    results = Results(overall) | of_sets | evaluator.tasks(params, progress) | evaluator.samples(params, progress)
    results = Results(as_scalars(results.metrics), results.samples)
    if path := config.evaluation.eval_output_file:
        hosts.from_first(_write, path, json.dumps(results.metrics, indent=1) + "\n")
    return results


def _names_data(config: Config) -> bool:
    return config.data.names_eval_data and config.data.dataset_type != "synthetic"


def _names_anything(config: Config) -> bool:
    keys = config.evaluation
    return bool(keys.eval_sets or keys.eval_tasks or keys.eval_prompts or _names_data(config))


def batch_size(config: Config, devices: Sequence[Any], rows: int) -> BatchSize:
    length = config.batch.max_target_length
    if config.given & _BATCH_KEYS:
        return BatchSize(length, _SHORTEST_ROW, rows)
    tokens = _BATCH_TOKENS.get(devices[0].platform, _ACCELERATOR_BATCH_TOKENS)
    return BatchSize(length, _SHORTEST_ROW, len(devices), tokens * len(devices))


def _loss(config: Config, devices: Sequence[Any], params: Tree, source: Source, rows: int) -> dict[str, Any]:
    """Returns `eval/avg_loss` and its kin, from rows that are packed as in training."""
    model = build_model(config, devices, packed=rows_are_packed(config))
    objective = NextToken(model)

    @jax.jit
    def step(params: Tree, batch: Batch) -> Evaluated:
        params = dequantize_tree(params, model.execution.dtype)
        return Evaluated(objective.weight(batch), objective(params, {}, batch, None))

    batches = functools.partial(Prefetcher, source, rows, batch_sharding(config, model, rows))
    return LossEvaluator(functools.partial(step, params), batches, config.run.eval_steps)(EvalProgress())


def _check_output(path: str) -> None:
    """An evaluation may take hours, so a file that cannot be written is refused first. Nothing is changed yet."""
    if not path:
        return
    file = storage.locate(path)
    if file.is_dir():
        raise Refusal(f"eval_output_file={path} is a folder. Name a file.")
    storage.check_replaceable(file, "eval_output_file", rb'\s*{\s*("eval/|})')
    if not file.exists():
        _write(path, "{}")
        file.unlink()


def _write(path: str, text: str) -> None:
    try:
        storage.write(storage.locate(path), text.encode())
    except OSError as error:
        raise Refusal(f"eval_output_file={path} cannot be written: {storage.reason(error)}. Check the path.") from None
