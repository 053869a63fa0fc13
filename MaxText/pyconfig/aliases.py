"""Other spellings of our keys, which today's MaxText uses. They become ours on loading, and are never stored."""

from collections.abc import Callable, Mapping
from typing import Any

from MaxText import console
from MaxText.errors import Refusal

RENAMED = {
    "learning_rate_final_fraction": "cosine_learning_rate_final_fraction",
    "dpo.dpo_beta": "dpo_beta",
    "dpo.dpo_label_smoothing": "dpo_label_smoothing",
    "lora.enable_lora": "enable_lora",
    "lora.lora_rank": "lora_rank",
    "lora.lora_alpha": "lora_alpha",
    "lora.lora_module_path": "lora_module_path",
    "original_max_position_embeddings": "original_seq_len",
    "compile_xla_flags": "compiler_flags",
    "ici_context_parallelism": "ici_sequence_parallelism",
    "dcn_context_parallelism": "dcn_sequence_parallelism",
    "fsdp_shard_on_exp": "shard_exp_on_fsdp",
}
WANDB_SWITCH = "enable_wandb"
WANDB_NAME = "wandb_project_name"
NAMES = frozenset({*RENAMED, WANDB_SWITCH, WANDB_NAME})

_GROUPS = ("dpo", "lora")  # In YAML, the keys `dpo.*` are nested under `dpo:`.
_DEFAULT_WANDB_NAME = "maxtext"


def respell(keys: Mapping[str, Any], where: str, same: Callable[[str, Any, Any], bool]) -> dict[str, Any]:
    """Returns the keys of one source in our spelling. `same(key, a, b)` says whether two values of a key are equal."""
    ours: dict[str, Any] = {}
    as_written: dict[str, str] = {}
    for name, value in _with_dots(keys):
        key = RENAMED.get(name, name)
        written = f"{name}={value}"
        if name == "compile_xla_flags" and isinstance(value, str | None):
            value = (value or "").split()
        if key in ours and not same(key, ours[key], value):
            raise Refusal(f"{as_written[key]} and {written} {where} are two spellings of one key. Keep one.")
        ours[key] = value
        as_written[key] = written
    return ours


def _with_dots(keys: Mapping[str, Any]) -> list[tuple[str, Any]]:
    pairs = []
    for name, value in keys.items():
        if name in _GROUPS and isinstance(value, Mapping):
            pairs += [(f"{name}.{inner}", inner_value) for inner, inner_value in value.items()]
        else:
            pairs.append((name, value))
    return pairs


def wandb_project(project: str, enabled: bool | None, name: str | None) -> str:
    """Returns `wandb_project`, given that key, `enable_wandb` and `wandb_project_name`. None stands for not set."""
    if project and enabled is False:
        raise Refusal(f"{WANDB_SWITCH}=false, but wandb_project={project} switches W&B on. Keep one.")
    if project and name not in (None, project):
        raise Refusal(f"wandb_project={project} and {WANDB_NAME}={name} are two spellings of one key. Keep one.")
    if enabled:
        return project or name or _DEFAULT_WANDB_NAME
    if enabled is None and not project and name not in (None, _DEFAULT_WANDB_NAME):
        console.warn_once(f"{WANDB_NAME}={name} has no effect without {WANDB_SWITCH}=true.")
    return project
