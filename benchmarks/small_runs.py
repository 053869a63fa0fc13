"""Small runs on real text, each at its best learning rate, for the benchmarks that compare ways to reach a loss."""

import contextlib
import io
from pathlib import Path
from typing import Any, NamedTuple

import texts
from etils import epath

from MaxText import api
from MaxText.telemetry.files import EVENTS, read_records
from MaxText.telemetry.goodput import Goodput

SHARED: dict[str, Any] = {
    "vocab_size": texts.VOCABULARY,
    "max_target_length": 64,
    "head_dim": 32,
    "dtype": "float32",
    "lr_schedule_type": "wsd",
    "warmup_steps": 50,
    "eval_interval": 10**6,
    "eval_per_device_batch_size": 64,
    "enable_tensorboard": False,
}


def shape(width: int, layers: int) -> dict[str, int]:
    heads = {"base_num_query_heads": width // 32, "base_num_kv_heads": width // 32}
    return heads | {"base_emb_dim": width, "base_mlp_dim": 3 * width, "base_num_decoder_layers": layers}


class Result(NamedTuple):
    name: str
    loss: float
    seconds: float  # In the steps.


def train(folder: Path, name: str, **keys: Any) -> Result:
    files = {"grain_train_files": str(folder / "train.npy"), "grain_eval_files": str(folder / "held_out.npy")}
    with contextlib.redirect_stdout(io.StringIO()):
        result = api.train(base_output_directory=str(folder), run_name=name, **SHARED | files | keys)
    seconds = Goodput.of(read_records(epath.Path(result.folder) / EVENTS)).seconds["productive"]
    assert result.eval_loss is not None
    print(f"{name}: {result.steps} steps, held-out loss {result.eval_loss:.4f}, {seconds:.1f} s", flush=True)
    return Result(name, result.eval_loss, seconds)


def tuned(folder: Path, name: str, **keys: Any) -> tuple[Result, float]:
    """Doubles or halves the learning rate until both its neighbours are worse. Returns the best run, and its rate."""
    results: dict[float, Result] = {}
    best = 0.008
    while not {best / 2, best, best * 2} <= results.keys():
        for rate in sorted({best / 2, best, best * 2} - results.keys()):
            results[rate] = train(folder, f"{name}-{rate:g}", learning_rate=rate, **keys)
        best = min(results, key=lambda rate: results[rate].loss)
    return results[best], best


def prepared(folder: Path) -> Path:
    """Returns the folder, with the tokens of Python's standard library in it."""
    folder = folder.resolve()
    if not (folder / "train.npy").exists():
        folder.mkdir(parents=True, exist_ok=True)
        texts.prepare("python", folder)
    return folder
