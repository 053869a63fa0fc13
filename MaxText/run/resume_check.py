"""Compares a run as it is started now with the run that wrote its checkpoint."""

import difflib
from collections.abc import Mapping
from typing import Any

from MaxText import console
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.pyconfig.config import OWNERS
from MaxText.run.job import Job

# Keys of the guarded sections that change neither what the model computes nor what it is trained on.
_FREE = """
    use_iota_embed megablox sparse_matmul max_corpus_chars grain_worker_count token_cache_dir rebuild_token_cache
    expansion_factor_real_data lingua_data_root num_epoch grain_eval_files eval_data_columns tokenize_eval_data
    token_cache eval_dataset_name eval_split hf_eval_split hf_eval_files max_eval_tokens
"""
_BATCH = {"global_batch_size", "per_device_batch_size", "gradient_accumulation_steps"}
_UNREMARKABLE = {"run_name", "base_output_directory", "allow_resume_changes", "steps"}
_ALSO_COVERED = {"tokenizer_path": ("tokenizer_type",), "hf_path": ("hf_data_dir",)}
_SHOWN = 8


def describe(job: Job, identity: Mapping[str, str]) -> dict[str, Any]:
    """What a checkpoint keeps for `check`."""
    return {"keys": job.config.flat(), "identity": dict(identity), "global_batch": job.plan.rows, "steps": job.steps}


def check_allowed_names(config: Config) -> None:
    for key in config.checkpoint.allow_resume_changes:
        if key not in OWNERS:
            nearest = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(key, OWNERS, n=1))
            raise Refusal(f"allow_resume_changes lists {key}, which is not a key.{nearest}")


def check(job: Job, identity: Mapping[str, str], saved: Mapping[str, Any]) -> set[str]:
    """Refuses what would make this another run. Returns the changes of that kind that the user has allowed."""
    config = job.config
    changes, allowed = _differences(job, identity, saved), set(config.checkpoint.allow_resume_changes)
    guarded = data_keys(config) | set(config.flat("model", "positions", "experts"))
    guarded = (guarded | {"global_batch_size", "opt_type", "weight_dtype", "use_dpo"}) - set(_FREE.split())
    if allowed & _BATCH:
        allowed |= _BATCH
    if refused := [key for key in changes if key in guarded - allowed]:
        more = [f"  and {len(refused) - _SHOWN} more"] if len(refused) > _SHOWN else []
        lines = [f"run_name={config.run.run_name} was saved with other settings:"]
        lines += [*(f"  {key}: {changes[key]}" for key in refused[:_SHOWN]), *more]
        lines.append(f"Put them back, choose a new run_name, or add 'allow_resume_changes=[{','.join(refused)}]'.")
        raise Refusal("\n".join(lines))
    if noted := [f"{key}: {change}" for key, change in changes.items() if key not in _UNREMARKABLE]:
        console.say("note: changed since the checkpoint: " + "; ".join(noted))
    _warn_about_schedule(job, saved["steps"])
    return guarded & set(changes)


def data_keys(config: Config) -> set[str]:
    """The keys that decide which rows there are, and their order."""
    return (set(config.flat("tokenizer", "data")) | {"max_target_length", "use_dpo"}) - set(_FREE.split())


def _differences(job: Job, identity: Mapping[str, str], saved: Mapping[str, Any]) -> dict[str, str]:
    now, before, unusual = job.config.flat(), saved["keys"], job.config.changed()
    changes = {
        key: f"{_short(before[key]) if key in before else 'the default'} -> {_short(value)}"
        for key, value in now.items()
        if (before[key] != value if key in before else key in unusual)  # A later release has more keys.
    }
    for key in identity.keys() & saved["identity"].keys():  # Content counts, and not where it lies.
        if identity[key] == saved["identity"][key]:
            for covered in (key, *_ALSO_COVERED.get(key, ())):
                changes.pop(covered, None)
        elif _short(before[key]) == _short(now[key]):
            changes[key] = f"the content of {_short(now[key])} has changed"
    if {before["dataset_type"], now["dataset_type"]} >= {"auto"} and identity.keys() == saved["identity"].keys():
        changes.pop("dataset_type", None)  # `auto` is whichever source is named, and the same ones are.
    changes.pop("global_batch_size", None)
    if saved["global_batch"] != job.plan.rows:
        changes["global_batch_size"] = f"{saved['global_batch']} -> {job.plan.rows} rows per step, over all devices"
    return changes


def _warn_about_schedule(job: Job, steps_before: int) -> None:
    length = job.config.optimizer.learning_rate_schedule_steps
    if job.steps != steps_before and length == -1 and job.config.optimizer.lr_schedule_type != "constant":
        console.warn(
            f"steps has changed from {steps_before} to {job.steps}. The learning rate schedule follows it, so the rate "
            "jumps here; set learning_rate_schedule_steps to give the schedule a length of its own."
        )
    elif job.steps > steps_before and job.steps > length > 0:
        console.warn(f"steps={job.steps} runs past the schedule: the learning rate is 0 from step {length} on.")


def _short(value: Any) -> str:
    if value and isinstance(value, list) and isinstance(value[0], dict):  # A mixture.
        return ", ".join(f"{entry['name']}={entry['weight']} {entry['tokenizer']}".strip() for entry in value)
    text = str(value) or "''"
    return text if len(text) <= 60 else "..." + text[-57:]
