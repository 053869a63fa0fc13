"""Ways to see what a set of keys does. Each returns a value that is equal whenever nothing that a user sees differs."""

import contextlib
import io
import json
import os
import re
import shutil
import time
from unittest import mock

import jax

from MaxText import cli, console
from MaxText.errors import Refusal
from MaxText.training import phases
from tests import kit, mishaps

# What differs from one start to the next, and the lines that merely repeat the keys.
_INCIDENTAL = re.compile(
    r"(?m)(?<=^keys:).*(\n {6}.*)*|^(goodput|Sample from|  \S*python|  maxloom|data: tokenizing|data: epoch).*\n"
    r"|seconds: .*(?=total_w)|[\d.,]+ (ms|tokens/s)"
)


@contextlib.contextmanager
def _listening():
    heard = io.StringIO()
    with (
        contextlib.redirect_stdout(heard),
        contextlib.redirect_stderr(heard),
        mock.patch.object(console, "_said", set()),
        mock.patch.dict(os.environ),
    ):
        yield heard


def step(keys, _):
    """The traced training step on eight devices, with its shardings and the way its weights start."""
    with _listening() as heard:
        try:
            [job] = phases.build_jobs(kit.config(per_device_batch_size=1, **keys), jax.devices())
            traced = job.trace().jaxpr
        except Refusal as refusal:
            return f"error: {refusal}"
    program = [traced, traced.consts, job.train_step.abstract_state, job.model.weights, job.batch_sharding(8)]
    return re.sub(r"0x[0-9a-f]+", "", repr(program)) + heard.getvalue()


def _command(name, keys, folder):
    """A command's exit code, its output, the files that it makes and the metrics that it logs."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with _listening() as heard, contextlib.chdir(folder), kit.on_devices(1), mishaps.sharing_programs():
        exit_code = cli.main([name, *kit.arguments(keys)])
    files = {re.sub(r"[0-9a-f]{16,}|tfevents.*", "", str(path.relative_to(folder))) for path in folder.rglob("*")}
    records = [json.loads(line) for path in folder.glob("**/metrics.jsonl") for line in path.read_text().splitlines()]
    metrics = [
        {name: None if name.startswith(("perf", "goodput")) else x for name, x in own.items()} for own in records
    ]
    # The loader and the checkpointer speak from threads of their own, so the order of the lines is incidental too.
    lines = sorted(_INCIDENTAL.sub("", heard.getvalue()).splitlines())
    return "\n".join(map(str, [exit_code, *lines, sorted(files), metrics]))


def train(keys, places):
    usual = kit.run_keys("runs", grain_train_files=places.corpus, token_cache_dir=places.folder / "cache")
    return _command("train", usual | keys, places.folder / "work")


def stalled(keys, places):
    """As `train`, with a pause after one step. The watchdog's exit is only noted."""
    with mishaps.after_step(2, lambda: time.sleep(2)), mock.patch.object(os, "_exit"):
        return train(keys, places)


def on_weights(name, **usual):
    def observe(keys, places):
        own = {"load_parameters_path": places.path, "jax_cache_dir": kit.JAX_CACHE}
        return _command(name, own | usual | keys, places.folder / "work")

    return observe


decode = on_weights("decode", prompt="warp", max_prefill_predict_length=8)
microbenchmark = on_weights(
    "inference_microbenchmark", inference_microbenchmark_prefill_lengths=8, max_prefill_predict_length=8
)


def command(name):
    return lambda keys, places: _command(
        name, kit.run_keys("runs", grain_train_files=places.corpus) | keys, places.folder / "work"
    )


def launch(keys, places):
    usual = {
        "base_output_directory": "gs://b",
        "compile_topology": "v5e-4",
        "launch_image": "i",
        "launch_compile": False,
    }
    return _command("launch", kit.run_keys("", sharding_tolerance=9) | usual | keys, places.folder / "work")
