"""Installs the peers, and runs any trainer's real command while timing its step lines from outside."""

import dataclasses
import functools
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
_ENVIRONMENTS = Path(os.environ.get("PEER_ENVIRONMENTS", HERE / ".environments"))
_SAME_FOR_ALL = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
    "PYTHONUNBUFFERED": "1",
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
_WARM_UP_STEPS = 2


@dataclasses.dataclass(frozen=True)
class Run:
    output: str
    seconds: float
    step_ends: list[float]  # Seconds after the command started.
    peak_gib: float  # Of host memory.

    @property
    def step_seconds(self) -> float:
        """The median. The last line of a trainer that logs one step late comes early, so it is left out."""
        return statistics.median(b - a for a, b in itertools.pairwise(self.step_ends[_WARM_UP_STEPS - 1 : -1]))

    @property
    def eval_loss(self) -> float:
        return float(re.findall(r"eval after step \d+: loss: ([\d.]+)", self.output)[-1])


def execute(command: list[Any], **variables: str) -> Run:
    """In an empty folder and with empty compilation caches."""
    with tempfile.TemporaryDirectory() as folder:
        paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
        ours = {"PYTHONPATH": paths} if "MaxText" in command else {}
        environment = os.environ | _SAME_FOR_ALL | ours | {"TORCHINDUCTOR_CACHE_DIR": folder} | variables
        words = [str(word).replace("{folder}", folder) for word in command]
        started, lines, step_ends = time.perf_counter(), [], []
        process = subprocess.Popen(
            words, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        for line in process.stdout:
            lines.append(line)
            step_ends += [time.perf_counter() - started] * ("completed step:" in line)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(words)} failed:\n{''.join(lines[-30:])}")
        return Run("".join(lines), time.perf_counter() - started, step_ends, usage.ru_maxrss / 2**20)


def maxloom(keys: dict[str, Any], command: str = "train", python: str = sys.executable, **variables: str) -> Run:
    usual = {"run_name": "x", "dataset_type": "synthetic", "enable_checkpointing": False, "jax_cache_dir": "{folder}"}
    if keys.get("num_experts"):
        usual["decoder_block"] = "mistral"
    return execute([python, "-m", "MaxText", command, *_arguments(usual | keys)], **variables)


def maxtext(keys: dict[str, Any], command: str = "train", **variables: str) -> Run:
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
    program = [python, "-m", f"maxtext.trainers.pre_train.{command}", *_arguments(usual | keys)]
    return execute(program, **{"JAX_PLATFORMS": "cpu"} | variables)


def torch_python() -> str | Path:
    return os.environ.get("TORCH_PYTHON") or _environment("torch", "torch==2.13.0", "transformers")


def pytorch(shape: str, steps: int, *texts: Path) -> Run:
    return execute([torch_python(), HERE / "torch_peer.py", shape, steps, *texts])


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
