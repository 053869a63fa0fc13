"""Translates the YAML of the LUNA trainer into our keys."""

from pathlib import Path, PurePosixPath
from typing import Any

from MaxText import console
from MaxText.errors import Refusal

PATHS = ("data_path", "out_dir", "tokenizer_dir")  # These may also be given on the command line.
_RENAMED = {
    "auto_config": "auto_config",
    "data_path": "grain_train_files",
    "tokenizer_dir": "tokenizer_path",
    "model.vocab_size": "vocab_size",
    "model.seq_len": "max_target_length",
    "model.n_layer": "base_num_decoder_layers",
    "model.n_embd": "base_emb_dim",
    "model.n_head": "base_num_query_heads",
    "train.max_tokens": "max_train_tokens",
    "train.lr_warmup_steps": "warmup_steps",
    "train.save_interval": "checkpoint_period",
    "train.log_interval": "log_period",
    "train.max_norm": "gradient_clipping_threshold",
    "optimizer.lr": "learning_rate",
    "optimizer.weight_decay": "adam_weight_decay",
    "optimizer.eps": "adam_eps",
    "batch.global_batch": "global_batch_size",
    "batch.micro_batch": "per_device_batch_size",
}
# Entries from which `_derived` works out keys.
_DERIVED = (
    "out_dir",
    "optimizer.min_lr",
    "optimizer.betas",
    "batch.grad_accum",
    "dataloader.num_workers",
    "hardware.precision",
)
_NOT_IN_JAX = ("dataloader.pin_memory", "hardware.compile")
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_REFERENCE_BATCH = 120  # The global batch that LUNA's learning rate is meant for.


def recognises(keys: dict[str, Any]) -> bool:
    """Returns whether a file's keys are LUNA's, which are nested."""
    return isinstance(keys.get("model"), dict)


def translate(nested: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns our keys for the content of the LUNA config at `path`."""
    luna: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, dict):
            luna |= {f"{name}.{inner}": inner_value for inner, inner_value in value.items()}
        else:
            luna[name] = value
    if unknown := luna.keys() - {*_RENAMED, *_DERIVED, *_NOT_IN_JAX}:
        raise Refusal(f"{path} reads as a LUNA config, but has unknown entries: {', '.join(sorted(unknown))}.")
    if unused := [name.partition(".")[2] for name in _NOT_IN_JAX if name in luna]:
        console.warn_once(f"{' and '.join(unused)} in {path.name} do not apply in JAX, which always does both.")
    try:
        return {ours: luna[theirs] for theirs, ours in _RENAMED.items() if theirs in luna} | _derived(luna, path)
    except KeyError as error:
        raise Refusal(f"{path} reads as a LUNA config, but {error} is missing or not known.") from None
    except Refusal:  # It is a ValueError too.
        raise
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise Refusal(f"{path} reads as a LUNA config, but a value is not the number it should be: {error}.") from None


def _derived(luna: dict[str, Any], path: Path) -> dict[str, Any]:
    micro = luna["batch.micro_batch"]
    accumulation = luna["batch.grad_accum"]
    global_batch = luna["batch.global_batch"]
    if not luna.get("auto_config") and micro * accumulation != global_batch:
        raise Refusal(f"{path}: micro_batch={micro} x grad_accum={accumulation} is not global_batch={global_batch}.")
    width = luna["model.n_embd"]
    heads = luna["model.n_head"]
    out = PurePosixPath(luna["out_dir"])
    first_beta, second_beta = luna["optimizer.betas"]
    keys = {
        "model_name": "luna-100m",
        "run_name": out.name,
        "base_output_directory": luna["out_dir"].rstrip("/").removesuffix(out.name) or ".",
        "mask_across_documents": False,
        "base_num_kv_heads": heads,
        "head_dim": width // heads,
        "base_mlp_dim": 4 * width,
        "cosine_learning_rate_final_fraction": float(luna["optimizer.min_lr"]) / float(luna["optimizer.lr"]),
        "adam_b1": first_beta,
        "adam_b2": second_beta,
        "dtype": _DTYPES[luna["hardware.precision"]],
        "auto_config_reference_batch": _REFERENCE_BATCH,
    }
    workers = luna.get("dataloader.num_workers", -1)
    if workers >= 0:
        keys["grain_worker_count"] = workers
    return keys
