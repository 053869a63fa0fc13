"""All that is known of what older releases stored. Each function gives it in today's shape, as it is opened.

A run stores every key. So a changed default needs a row in `KEPT_ON_RESUME`, and a new key whose default is not
what older releases did needs one in `BEFORE_THE_KEY`. Neither asks which release wrote the run.
"""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from MaxText import console, storage, tokenizer
from MaxText.errors import Refusal
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.telemetry.files import METRICS, read_records
from MaxText.tokenizer import Tokenizer
from MaxText.tokenizer.chat.answers import ids_within_answers
from MaxText.tokenizer.prepared import PreparedTokenizer

# Keys whose default, or whose value in a packaged config, differs between releases.
KEPT_ON_RESUME = (
    "data_mixture_unit",
    "load_balance_loss_weight",
    "max_target_length",
    "routed_bias_update_rate",
)

# Keys that older runs lack, with the value that says what those runs did. These are kept on a resume too.
BEFORE_THE_KEY: dict[str, Any] = {
    "data_rules": 1,
    "hf_weight_units": False,
    "padding_idx": -1,
}

# Marks in the identity of a DPO run's data, which its checkpoints keep.
PAIRS_AS_CORPUS = "preference_reader"  # Without it, the run held its pairs in memory, which gives another order.
PAIRS_WITH_PROMPTS = "preference_prompts"  # Without it, such a run left out a prompt column that no key names.


def completed(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's stored keys, with those added that did not exist when it was stored."""
    # Muon once left multi-token prediction to AdamW, and the optimizer's state shows it.
    has_adamw_state = stored.get("opt_type") == "muon" and stored.get("mtp_num_layers")
    return BEFORE_THE_KEY | {"muon_include_mtp": not has_adamw_state} | dict(stored)


def kept_on_resume(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored keys that a resume keeps unless the user sets them."""
    return {key: value for key, value in completed(stored).items() if key in KEPT_ON_RESUME or key in BEFORE_THE_KEY}


def keys_of_optimizer_state(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys without which a checkpoint's optimizer state would not fit, on a resume or in a branch."""
    return {"muon_include_mtp": stored["muon_include_mtp"]}


def last_loss(metadata: Mapping[str, Any], run: epath.Path, step: int) -> float | None:
    """Returns the loss of a checkpoint's step. Where the checkpoint lacks it, the run's metrics have it."""
    if "loss" in metadata:
        return metadata["loss"]
    records = read_records(run / METRICS)
    return {record["step"]: record["learning/loss"] for record in records if "learning/loss" in record}.get(step)


def planned_devices(metadata: Mapping[str, Any]) -> int:
    """Returns the number of devices for which a checkpoint's batch keys count, or 0 if that cannot be told."""
    if "planned_devices" in metadata:
        return metadata["planned_devices"]
    keys = metadata["keys"]
    if keys["global_batch_size"]:
        return 0
    return round(metadata["global_batch"] / keys["gradient_accumulation_steps"] / keys["per_device_batch_size"])


def has_evaluated(metadata: Mapping[str, Any], digest: str, keys: Mapping[str, Any]) -> bool:
    """Returns whether a checkpoint's evaluation has this digest. Where it kept none, these keys are compared."""
    if "evaluated" in metadata:
        return metadata["evaluated"] == digest
    return all(metadata["keys"].get(key, defaults()[key]) == value for key, value in keys.items())


def holds_pairs_in_memory(metadata: Mapping[str, Any]) -> bool:
    """Returns whether a checkpoint's data position counts preference pairs that were held in memory."""
    return bool(metadata.get("keys", {}).get("use_dpo")) and PAIRS_AS_CORPUS not in metadata["identity"]


def stop_ids(stored: Iterable[int], encoder: PreparedTokenizer) -> list[int]:
    """Returns a run's stop tokens without the one that ends a model's reasoning, which was once taken for one."""
    ids = list(stored)
    if len(ids) < 2:
        return ids
    within = ids_within_answers(encoder)
    return [token for token in ids if token not in within] or ids


def began_without_side_files(kept: Tokenizer, keys: TokenizerKeys, token: str) -> bool:
    """Returns whether a run's tokenizer is the named file alone, without the settings beside it. Such ids stay."""
    try:
        alone = tokenizer.load(keys, token, alone=True)
    except Refusal:
        return False
    if tokenizer.digest(alone) != tokenizer.digest(kept):
        return False
    console.warn_once(
        "This run began with its tokenizer's file alone, without such settings as added tokens, and keeps those ids. "
        "'allow_resume_changes=[tokenizer_path]' reads them, and starts the data afresh."
    )
    return True


def with_chat_template(kept: PreparedTokenizer, keys: TokenizerKeys, location: str, token: str) -> PreparedTokenizer:
    """A run without origin.json kept no chat template, so its tokenizer is read again from where the run found it."""
    if kept.kind != "huggingface" or not location:
        return kept
    keys = keys.model_copy(update={"tokenizer_path": location})
    with contextlib.suppress(Refusal):
        first = tokenizer.load(keys, token)
        if tokenizer.digest(first) == tokenizer.digest(kept):
            return PreparedTokenizer(first, keys)
    console.warn(f"{location} no longer gives the run's tokenizer, so a chat template that was there is not written.")
    return kept


def has_prompts_of_format_1(folder: epath.Path) -> bool:
    """Such saved prompts are named by a digest of Python objects that cannot be repeated, so they are computed anew."""
    if not any(re.fullmatch(r"[0-9a-f]{32}\.safetensors", child.name) for child in storage.children(folder)):
        return False
    console.warn_once(
        f"An earlier release wrote {folder}, so the prompt is computed again. "
        "Decode once without load_from_prefill_dir to bring the folder up to date."
    )
    return True
