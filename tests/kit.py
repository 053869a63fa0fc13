"""A tiny model, and ways to run it. Tests that keep these shapes share compiled programs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from MaxText import api, pyconfig
from MaxText.data.batch import Batch
from MaxText.inference.cache import CacheFormat, empty_cache
from MaxText.inference.runner import Runner
from MaxText.parallel import runtime
from MaxText.pytrees import flat
from MaxText.training.job import build_job
from tests import xla_flags

ROOT = Path(__file__).resolve().parents[1]
JAX_CACHE = os.environ.get("TEST_JAX_CACHE") or str(ROOT / ".pytest_cache" / "jax")
TINY = {
    "base_emb_dim": 32,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 2,
    "head_dim": 8,
    "base_mlp_dim": 48,
    "base_num_decoder_layers": 2,
    "vocab_size": 264,
    "max_target_length": 16,
    "dtype": "float32",
    "scan_layers": True,
    "learning_rate": 0.01,
    "steps": 6,
    "enable_tensorboard": False,
    "jax_cache_dir": JAX_CACHE,
}
ROWS = 8


def config(**keys):
    return pyconfig.load(pyconfig.Request(overrides=TINY | keys))


def job(devices=1, **keys):
    """Returns the tiny model's job, with a global batch of `ROWS`."""
    rows = ROWS / devices / keys.get("gradient_accumulation_steps", 1)
    return build_job(config(**{"per_device_batch_size": rows} | keys), jax.devices()[:devices])


def packed_batch(rows=ROWS, length=16, vocab_size=264, seed=0):
    """Returns a batch of random documents, with very uneven padding."""
    rng = np.random.default_rng(seed)
    batch = Batch.padding(rows, length)
    for row in range(rows):
        filled = length if row % 3 == 0 else rng.integers(2, length)
        segments = 1 + np.cumsum(rng.random(filled) < 3 / length)
        batch.segment_ids[row, :filled] = segments
        batch.loss_weights[row, :filled] = 1
        batch.positions[row, :filled] = np.arange(filled) - np.searchsorted(segments, segments)
    batch.inputs[:], batch.targets[:] = rng.integers(vocab_size, size=(2, rows, length))
    return batch


def loss_and_gradients(job, batch=None):
    """Returns the loss and the gradients of the first step, as NumPy values."""
    batch = batch or packed_batch(job.plan.rows, job.plan.length, job.model.spec.vocab_size)
    state = job.train_step.initial_state(job.model.init(0))
    sums, grads = jax.jit(job.train_step.gradients)(state, jax.device_put(batch, job.batch_sharding(job.plan.rows)))
    return jax.device_get({"loss": sums.objective / batch.loss_weights.sum(), "gradients": grads})


def assert_close(actual, expected, tolerance=1e-5):
    """Compares two trees leaf by leaf. The tolerance is relative to each leaf's largest value."""
    actual = flat(actual)
    expected = flat(expected)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        value = np.asarray(value, np.float64)
        limit = tolerance * np.abs(value).max() + 1e-12
        np.testing.assert_allclose(np.asarray(actual[name], np.float64), value, rtol=0, atol=limit, err_msg=name)


def run_keys(folder, **keys):
    """Returns keys for the tiny run `folder/run`; on synthetic data unless `keys` name other data."""
    named = keys.keys() & {"grain_train_files", "data_mixture", "dataset_type", "load_lingua_state_path"}
    data = {"tokenizer_type": "bytes"} if named else {"dataset_type": "synthetic"}
    if "tokenizer_path" in keys:
        data.pop("tokenizer_type", None)
    return TINY | {"base_output_directory": str(folder), "run_name": "run", "per_device_batch_size": ROWS} | data | keys


def on_devices(count):
    """Lets `api` see only the first devices of this process."""
    start = runtime.start
    return mock.patch.object(runtime, "start", lambda *arguments: start(*arguments)[:count])


def train(folder, devices=1, **keys):
    """Trains in this process."""
    with on_devices(devices):
        return api.train(**run_keys(folder, **{"per_device_batch_size": ROWS / devices} | keys))


def load(source, devices=1, **keys):
    with on_devices(devices):
        return api.load(source, **{"jax_cache_dir": JAX_CACHE} | keys)


def arguments(keys):
    """Returns the keys as a command line."""
    return [f"{key}={json.dumps(value) if isinstance(value, list) else value}" for key, value in keys.items()]


def start(*command, devices=1, env=(), cwd=ROOT):
    """Starts `maxloom COMMAND...` in a process of its own. Its errors are merged into its output."""
    flags = xla_flags.for_cpu(devices)
    variables = os.environ | {"XLA_FLAGS": flags, "PYTHONPATH": f"{ROOT}:{os.getenv('PYTHONPATH', '')}"} | dict(env)
    program = [sys.executable, "-m", "MaxText", *map(str, command)]
    return subprocess.Popen(
        program, cwd=cwd, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def start_hosts(count, *command, devices=1, env=()):
    """Starts the command as a job of `count` processes on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = {"JAX_COORDINATOR_ADDRESS": address, "JAX_PROCESS_COUNT": str(count)} | dict(env)
    return [start(*command, devices=devices, env=shared | {"JOB_COMPLETION_INDEX": str(rank)}) for rank in range(count)]


def finish(process, exit_code=0, seconds=540):
    """Waits, checks the exit code and returns the output."""
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.kill()
    assert process.returncode == exit_code, output
    return output


def metric(run_folder, name="learning/loss"):
    """Returns [(step, value)] from metrics.jsonl."""
    records = map(json.loads, (Path(run_folder) / "metrics.jsonl").read_text().splitlines())
    return [(int(record["step"]), record[name]) for record in records if name in record]


def write_corpus(path, documents=40, seed=0):
    """Writes JSON lines of made-up words, and returns the texts."""
    rng = np.random.default_rng(seed)
    words = ["warp", "weft", "loom", "thread", "shuttle", "naïve", "reed"]
    texts = [" ".join(rng.choice(words, rng.integers(1, 9))) for _ in range(documents)]
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def cached_logits(model, params, tokens, prompt, **form):
    """Returns the logits of one sequence, from a prefill of `prompt` tokens and then one token at a time."""
    runner = Runner(model, jax.tree.map(lambda leaf: leaf, params))
    form = CacheFormat(model.execution.layout, model.execution.dtype, **form)
    hidden, entries = runner.prefill(tokens[:, :prompt])

    @jax.jit
    def start(entries):
        caches = (empty_cache(block.mixer, form, 1).resized(tokens.shape[1]) for block in model.spec.blocks)
        return [cache.with_prompt(0, own, prompt) for cache, own in zip(caches, entries, strict=True)]

    pieces = [hidden]
    caches = start(entries)
    for index in range(prompt, tokens.shape[1]):
        hidden, caches = runner.advance(tokens[:, index, None], np.array([[index]]), caches)
        pieces.append(hidden)
    finish = jax.jit(lambda params, hidden: model.head.logits(model.finish(params, hidden), model.head_kernel(params)))
    return finish(params, jax.numpy.concatenate(pieces, axis=1))
