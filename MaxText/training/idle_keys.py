"""Says which changed keys a training run has no use for. `model/idle_keys.py` does so for the architecture."""

import re
from collections.abc import Iterable, Iterator

from MaxText import console, tokenizer
from MaxText.data.build.phases import Data
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.training.job import Job

Reasons = Iterator[tuple[Iterable[str], str]]  # Some keys, and why they have no effect.

_OF_EVALUATION = (
    "eval_steps",
    "eval_per_device_batch_size",
    "max_eval_tokens",
    "grain_eval_files",
    "eval_data_columns",
    "tokenize_eval_data",
    "eval_dataset_name",
    "eval_split",
    "hf_eval_split",
    "hf_eval_files",
)
_OF_PROFILER = (
    "skip_first_n_steps_for_profiler",
    "profiler_steps",
    "profile_cleanly",
    "profile_periodically_period",
    "upload_all_profiler_results",
)
_OF_LOADING = {"load_parameters_path", "load_full_state_path", "use_ema", "enable_single_replica_ckpt_restoring"}
# Keys that only say how another one works, by that one.
_DETAILS = {
    "collect_stack_trace": ("stack_trace_interval_seconds",),
    "monitor_step_time_deviation": ("step_deviation_interval_seconds",),
    "report_heartbeat_metric_for_gcp_monitoring": ("heartbeat_reporting_interval_in_seconds",),
    "auto_config": ("auto_config_memory_fraction", "auto_config_reference_batch"),
    "profiler": _OF_PROFILER,
}
# Keys that change the model which is trained, each with the key and the value that they need.
_SWITCHES = (
    ("wsd_.*", "lr_schedule_type", "wsd"),
    ("muon_(beta|weight_decay|consistent_rms)", "opt_type", "muon"),
    ("per_device_batch_size_(start|increment)|global_rampup_samples", "enable_rampup_batch_size", True),
)


def refuse_forgotten_switches(config: Config) -> None:
    """Refuses keys that ask for another way of training, where the key that turns it on has not been written.

    With that key written, the user has decided, and gets a warning. It is for new runs: a stored one goes on.
    """
    keys = config.flat()
    asked = config.chosen & config.changed().keys()
    for pattern, switch, value in _SWITCHES:
        details = sorted(key for key in asked if re.fullmatch(pattern, key))
        if details and keys[switch] != value and switch not in config.chosen:
            raise Refusal(
                f"{details[0]} has no effect without {switch}={str(value).lower()}. Add that, or leave it out."
            )


def announce(job: Job, data: Data) -> None:
    config = job.config
    changed = config.changed()
    for names, reason in (*_of_switches(config), *_of_step(job), *_of_data(config, data)):
        if idle := [name for name in names if name in changed]:
            console.warn_once(f"{', '.join(idle)} has no effect: {reason}.")


def _of_switches(config: Config) -> Reasons:
    keys = config.flat()
    for switch, details in _DETAILS.items():
        if not keys[switch]:
            yield details, f"it needs {switch}"
    if config.run.eval_interval <= 0 and not config.evaluation.eval_tasks:
        yield _OF_EVALUATION, "nothing is evaluated without eval_interval"
    if not config.checkpoint.enable_checkpointing:
        saving = config.flat("checkpoint").keys() - {"enable_checkpointing", *_OF_LOADING}
        yield [*sorted(saving), "enable_checkpoint_cloud_logger"], "it needs enable_checkpointing=true"
    if not config.runtime.dump_hlo:
        yield [key for key in keys if key.startswith("dump_hlo_")], "it needs dump_hlo=true"


def _of_step(job: Job) -> Reasons:
    config = job.config
    keys = config.flat()
    if (kernel := job.model.execution.attention.name) != "splash":
        yield [key for key in keys if key.startswith("sa_")], f"it tunes splash, and the attention kernel is {kernel}"
    layout = job.model.execution.layout
    if not layout.offered("activation_length"):
        yield ["context_parallel_strategy"], "it needs ici_context_parallelism or dcn_context_parallelism"
    if not layout.offered("exp"):
        yield ["expert_exchange"], "it needs ici_expert_parallelism or dcn_expert_parallelism"
    optimizer = config.optimizer
    if optimizer.warmup_steps != -1:
        yield ["warmup_steps_fraction"], "warmup_steps replaces it"
    if optimizer.wsd_decay_steps != -1:
        yield ["wsd_decay_steps_fraction"], "wsd_decay_steps replaces it"
    if optimizer.lr_schedule_type == "constant":
        yield ["cosine_learning_rate_final_fraction"], "lr_schedule_type=constant does not decay"


def _of_data(config: Config, data: Data) -> Reasons:
    if tokenizer.is_named(config.tokenizer) or data.tokenizer is None:
        yield ["max_corpus_chars"], "no tokenizer is trained"
    formats = {file.format for corpus in data.corpora for file in corpus.files}
    if formats and formats <= {"text", "tokens", "megatron", "litdata"}:
        yield ["train_data_columns"], "the training files have no columns"
    names_files = config.data.grain_eval_files or config.evaluation.eval_sets
    if (config.data.hf_path or config.data.dataset_path) and not config.data.grain_train_files and not names_files:
        yield ["grain_file_type"], "hf_path and dataset_path know their own formats"
