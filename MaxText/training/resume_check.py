"""Compares a run as it is started now with the run that wrote its checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from MaxText import console, storage
from MaxText.data.corpus.changes import Fingerprint
from MaxText.data.corpus.corpus import Corpus
from MaxText.errors import Refusal
from MaxText.pyconfig import Config, Trait, keys_with
from MaxText.pyconfig.phases import BATCH_SIZE_KEYS
from MaxText.pyconfig.suggestions import did_you_mean
from MaxText.training.job import Job

# Changing these is a usual part of resuming, and gets no note.
_UNREMARKABLE = {
    "run_name",
    "base_output_directory",
    "allow_resume_changes",
    "steps",
    "learning_rate_ramp",
    "skip_batches",
}
# Where the content behind a key is the same as before, these further keys may differ too.
_COVERED_BY_CONTENT = {
    "tokenizer_path": ("tokenizer_type",),
    "hf_path": ("hf_name", "hf_revision", "hf_data_dir"),
    "grain_train_files": ("train_split", "token_file_dtype", "token_file_separator"),
    "data_mixture": ("train_split", "token_file_dtype", "token_file_separator"),
}
_OF_FIRST_WEIGHTS = ("load_parameters_path", "load_full_state_path", "hf_lora_adapter_path", "use_ema")
_LEAVING_OUT = ("deduplicate", "decontaminate")
_MOST_CHANGES_SHOWN = 8


def describe(job: Job, identity: Mapping[str, str]) -> dict[str, Any]:
    """Returns what a checkpoint keeps for `check`. `identity` has a digest of the content that each data key names."""
    config = job.config
    return {
        "keys": config.flat(),
        "plugin_keys_set": sorted(config.plugin_keys.keys() & config.changed().keys()),
        "identity": dict(identity),
        "global_batch": job.plan.rows,
        "planned_devices": job.planned_devices,
        "steps": job.steps,
        "peak_rate": job.peak_rate,
    }


def of_data(identity: Mapping[str, str]) -> dict[str, str]:
    """Returns the digests without that of a teacher."""
    return {key: digest for key, digest in identity.items() if key != "distill_teacher_path"}


def check_allowed_names(config: Config) -> None:
    """Refuses an entry of `allow_resume_changes` that is not a key."""
    keys = config.flat(secrets=True)
    for key in config.checkpoint.allow_resume_changes:
        if key not in keys:
            raise Refusal(f"allow_resume_changes lists {key}, which is not a key.{did_you_mean(key, keys)}")


def check(job: Job, identity: Mapping[str, str], saved: Mapping[str, Any]) -> set[str]:
    """Refuses changes that would make this another run. Returns the guarded keys that changed with the user's leave."""
    config = job.config
    _check_plugin_keys_are_registered(config, saved)
    _check_nothing_new_is_loaded(config, saved)
    differences = changes(job, identity, saved)
    guarded = keys_with(Trait.GUARDED)
    allowed = set(config.checkpoint.allow_resume_changes)
    if allowed & BATCH_SIZE_KEYS:  # Allowing any of them allows them all, since only their product is guarded.
        allowed |= BATCH_SIZE_KEYS

    refused = {key: change for key, change in differences.items() if key in guarded and key not in allowed}
    if refused:
        raise Refusal(_refusal_message(config.run.run_name, refused))
    noted = [f"{key}: {change}" for key, change in differences.items() if key not in _UNREMARKABLE]
    if noted:
        console.say("note: changed since the checkpoint: " + "; ".join(noted))
    return differences.keys() & guarded


def check_files(config: Config, corpora: Sequence[Corpus], saved: Mapping[str, Any], changed: set[str]) -> None:
    """The digest of a large corpus rests on a few of its files. This looks at every one."""
    key = "data_mixture" if config.data.data_mixture else "grain_train_files"
    for corpus in corpora:
        before = saved.get("fingerprints", {}).get(corpus.name)
        if not before or changed & {"data_mixture", "grain_train_files"}:
            continue
        difference = corpus.fingerprint.difference(Fingerprint(*before))
        if difference and key not in config.checkpoint.allow_resume_changes:
            raise Refusal(_refusal_message(config.run.run_name, {key: f"the content of {corpus.key} {difference}"}))


def check_finished(job: Job, saved: Mapping[str, Any]) -> None:
    """Refuses to hand out a finished run as the result of other settings, which it would ignore."""
    before = saved.get("keys", {})
    now = job.config.flat("optimizer", "preference", "precision", "quantization", "guards")
    now |= job.config.distillation.model_dump(exclude={"distill_teacher_path"})
    now |= job.config.run.model_dump(include={"init_weights_seed", "enable_dropout"})
    del now["learning_rate_ramp"]
    if changed := [f"{key}={before[key]}" for key, value in now.items() if before.get(key, value) != value]:
        raise Refusal(
            f"run_name={job.config.run.run_name} is finished, and was trained with {', '.join(changed)}.\n"
            "Choose a new run_name to train with other values, or raise steps to go on with them."
        )


def _check_plugin_keys_are_registered(config: Config, saved: Mapping[str, Any]) -> None:
    missing = [key for key in saved.get("plugin_keys_set", ()) if key not in config.plugin_keys]
    if missing:
        plugins = ",".join(saved["keys"]["plugins"])
        fix = f"Add 'plugins=[{plugins}]'" if plugins else "Call register_key as the first start did"
        raise Refusal(
            f"run_name={config.run.run_name} was saved with {', '.join(missing)}, which no plug-in registers now. "
            f"{fix}, or choose a new run_name."
        )


def _check_nothing_new_is_loaded(config: Config, saved: Mapping[str, Any]) -> None:
    """A restart names the weights that the run began from again, or leaves them out. Any others would be ignored."""
    keys = config.flat()
    for key in _OF_FIRST_WEIGHTS:
        before = saved["keys"].get(key)
        if not keys[key] or key in config.checkpoint.allow_resume_changes or _is_same_source(before, keys[key]):
            continue
        began = f"with {key}={before}" if before else "without it"
        raise Refusal(
            f"run_name={config.run.run_name} has checkpoints, so {key}={keys[key]} would not be loaded.\n"
            f"The run began {began}. "
            f"Choose a new run_name to start from that. To resume, leave it out; if the weights have only moved, add "
            f"'allow_resume_changes=[{key}]'."
        )


def _is_same_source(first: Any, second: Any) -> bool:
    if not first or not isinstance(first, str):
        return first == second
    names = [name.removeprefix("hf://").rstrip("/").removesuffix("/items") for name in (first, second)]
    return len({name if storage.is_remote(name) else storage.locate(name) for name in names}) == 1


def _refusal_message(run_name: str, refused: Mapping[str, str]) -> str:
    lines = [f"run_name={run_name} was saved with other settings:"]
    lines += [f"  {key}: {change}" for key, change in refused.items()][:_MOST_CHANGES_SHOWN]
    if len(refused) > _MOST_CHANGES_SHOWN:
        lines.append(f"  and {len(refused) - _MOST_CHANGES_SHOWN} more")
    lines.append(f"Put them back, choose a new run_name, or add 'allow_resume_changes=[{','.join(refused)}]'.")
    return "\n".join(lines)


def changes(job: Job, identity: Mapping[str, str], saved: Mapping[str, Any]) -> dict[str, str]:
    """Returns each key whose meaning has changed since the checkpoint, with words that say how."""
    now = job.config.flat()
    before = saved["keys"]
    not_default = job.config.changed()
    changes = {}
    for key, value in now.items():
        if key in before and before[key] != value:
            changes[key] = f"{_short(before[key])} -> {_short(value)}"
        elif key not in before and key in not_default:  # The key is newer than the checkpoint.
            changes[key] = f"the default -> {_short(value)}"

    # For data and tokenizers, the content counts and not where it lies.
    for key in identity.keys() & saved["identity"].keys() & now.keys():
        if identity[key] == saved["identity"][key]:
            for covered in (key, *_COVERED_BY_CONTENT.get(key, ())):
                changes.pop(covered, None)
        elif key in _LEAVING_OUT:
            if now[key] not in ("none", False):
                changes.setdefault(key, "it leaves out other records, since the data or what is evaluated has changed")
        elif _short(before[key]) == _short(now[key]):
            changes[key] = f"the content of {_short(now[key])} has changed"

    # dataset_type=auto means whichever source is named.
    same_sources = of_data(identity).keys() == of_data(saved["identity"]).keys()
    if same_sources and "auto" in (before["dataset_type"], now["dataset_type"]):
        changes.pop("dataset_type", None)

    # The batch counts as it works out over all devices, however the keys spell it.
    changes.pop("global_batch_size", None)
    if saved["global_batch"] != job.plan.rows:
        changes["global_batch_size"] = (
            f"{saved['global_batch']} -> {job.plan.rows} sequences per step, over all devices"
        )
    return changes


def _short(value: Any) -> str:
    """Returns a value as text of at most 60 characters, or a data mixture as its names and weights."""
    is_mixture = isinstance(value, list) and all(isinstance(entry, dict) and "files" in entry for entry in value)
    if value and is_mixture:
        return ", ".join(f"{entry['name']}={entry['weight']} {entry['tokenizer']}".strip() for entry in value)
    text = str(value) or "''"
    return text if len(text) <= 60 else "..." + text[-57:]
