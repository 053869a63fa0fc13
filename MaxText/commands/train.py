"""Train a model, or resume the run of that name.

maxloom train run_name=demo
maxloom train run_name=mine grain_train_files='corpus/*.jsonl' tokenizer_path=my.model steps=1000
"""

import json
import os
import shlex
import shutil
import sys

from MaxText import console
from MaxText.pyconfig import Config, Request
from MaxText.run.config import config_for_training
from MaxText.run.train import train_run
from MaxText.store.quiet import mute_echoes_of_failed_writes
from MaxText.store.run_store import RunStore

MAIN_KEYS = (
    "run_name",
    "base_output_directory",
    "model_name",
    "base_emb_dim",
    "base_num_decoder_layers",
    "base_num_query_heads",
    "base_num_kv_heads",
    "head_dim",
    "base_mlp_dim",
    "vocab_size",
    "grain_train_files",
    "data_mixture",
    "tokenizer_path",
    "steps",
    "per_device_batch_size",
    "max_target_length",
    "learning_rate",
    "lr_schedule_type",
    "phases",
    "eval_interval",
    "eval_sets",
    "checkpoint_period",
    "checkpoint_period_seconds",
    "load_parameters_path",
)


def run(request: Request) -> None:
    mute_echoes_of_failed_writes()
    config = config_for_training(request)
    progress = train_run(config)
    folder = RunStore.named(config.run)
    console.say(f"Trained {progress.steps} steps. The run is in {folder.path}")
    if config.checkpoint.enable_checkpointing and folder.tokenizer.exists():
        console.say(f"Sample from it with:\n  {_decode_command(config)}")


def _decode_command(config: Config) -> str:
    """Returns a command that works as printed, from this folder, however maxloom was installed."""
    changed = config.changed()
    keys = [f"{key}={changed[key]}" for key in ("run_name", "base_output_directory", "prompt") if key in changed]
    if config.model.token_mixers and config.run.plugins:
        keys.append(f"plugins={json.dumps(config.run.plugins)}")
    half = config.batch.max_target_length // 2
    if config.decode.max_prefill_predict_length > half:
        keys.append(f"max_prefill_predict_length={half}")
    return shlex.join([*_decode_program(), *keys])


def _decode_program() -> list[str]:
    """Whoever runs a checkout's scripts may have no `maxloom` on the PATH of their shell, or that of another Python."""
    python = _short(sys.executable)
    if sys.argv[0].endswith("train.py") and "site-packages" not in __file__:
        script = os.path.join(os.path.dirname(os.path.dirname(__file__)), "decode.py")
        return [python, _short(script), "configs/base.yml"]
    is_on_path = shutil.which("maxloom") == os.path.join(os.path.dirname(sys.executable), "maxloom")
    return ["maxloom", "decode"] if is_on_path else [python, "-m", "MaxText", "decode"]


def _short(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative
