"""Each trainer's real command. A peer is installed when it is first needed."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from timing import Command

HERE = Path(__file__).resolve().parent
_ENVIRONMENTS = Path(os.environ.get("PEER_ENVIRONMENTS", HERE / ".environments"))
_SAME_FOR_ALL = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
    "PYTHONUNBUFFERED": "1",
    "TORCHINDUCTOR_CACHE_DIR": "{folder}",
    # No cloud look-ups.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "NO_GCE_CHECK": "true",
    "DECOUPLE_GCLOUD": "TRUE",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_ROOT": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
}


def program(*words: Any, **variables: str) -> Command:
    return Command(list(words), _SAME_FOR_ALL | variables)


def with_maxloom(*words: Any, **variables: str) -> Command:
    """A program that imports this checkout."""
    paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    return program(*words, PYTHONPATH=paths, **variables)


def maxloom(
    keys: dict[str, Any],
    command: str = "train",
    python: str = sys.executable,
    config: Path = HERE.parent / "configs" / "base.yml",
    **variables: str,
) -> Command:
    usual = {"run_name": "x", "dataset_type": "synthetic", "enable_checkpointing": False, "jax_cache_dir": "{folder}"}
    if keys.get("num_experts"):
        usual["decoder_block"] = "mistral"
    return with_maxloom(python, "-m", "MaxText", command, config, *_arguments(usual | keys), **variables)


def maxtext(keys: dict[str, Any], command: str = "train", **variables: str) -> Command:
    usual = {
        "run_name": "x",
        "base_output_directory": "{folder}",
        "jax_cache_dir": "{folder}",
        "dataset_type": "synthetic",
        "enable_checkpointing": False,
        "skip_jax_distributed_system": True,
        "enable_goodput_recording": False,
        "monitor_goodput": False,
    }
    if keys.get("num_experts"):
        usual |= {"decoder_block": "mixtral", "base_moe_mlp_dim": keys["base_mlp_dim"]}
    python = _environment("maxtext", "--resolution=lowest", "maxtext[tpu]==0.2.7")
    module = f"maxtext.trainers.pre_train.{command}"
    return program(python, "-m", module, *_arguments(usual | keys), JAX_PLATFORMS="cpu", **variables)


def torch_python() -> str | Path:
    return os.environ.get("TORCH_PYTHON") or _environment(
        "torch", "torch==2.13.0", "transformers", "lm-eval[hf]", "peft"
    )


def pytorch(shape: str, steps: int, *arguments: Path | str, **variables: str) -> Command:
    return program(torch_python(), HERE / "torch_peer.py", shape, steps, *arguments, **variables)


def _arguments(keys: dict[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in keys.items()]


@functools.cache
def _environment(name: str, *requirements: str) -> Path:
    folder, uv = _ENVIRONMENTS / name, [sys.executable, "-m", "uv"]
    if not (folder / "installed").exists():
        subprocess.run([*uv, "venv", "--clear", "--python=3.12", folder], check=True)
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", f"--python={folder}", *requirements], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"
