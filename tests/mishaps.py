"""A tiny run on text, and ways to make things go wrong in it."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from MaxText import api, cli
from MaxText.data.batch import Source
from MaxText.model.transformer import Transformer
from MaxText.planning import fit
from MaxText.run import train as training
from MaxText.telemetry.recorder import Recorder
from tests import kit

_compiled = {}
_drawn = {}
_compile = fit.compile_step
_draw = Transformer.init


@dataclasses.dataclass
class Run:
    """The tiny run in `folder/run`. Unbroken, it has six steps, and checkpoints 0, 2, 4 and 5."""

    folder: Path
    corpus: Path

    @property
    def path(self):
        return self.folder / "run"

    def keys(self, **keys):
        return kit.run_keys(self.folder, **{"grain_train_files": str(self.corpus), "checkpoint_period": 2} | keys)

    def train(self, exit_code=0, devices=1, **keys):
        arguments = kit.arguments(self.keys(**{"per_device_batch_size": kit.ROWS / devices} | keys))
        with kit.on_devices(devices), sharing_programs():
            assert cli.main(["train", *arguments]) == exit_code
        return self

    def through_api(self, **arguments):
        """Returns what `api.train` does. It takes the extensions too."""
        with kit.on_devices(1), sharing_programs():
            return api.train(**self.keys(**arguments))

    def checkpoint(self, step):
        return self.path / "checkpoints" / str(step)

    def saved(self):
        return sorted(int(path.name) for path in (self.path / "checkpoints").glob("*") if path.name.isdigit())

    def set_aside(self):
        return sorted(path.name for path in (self.path / "checkpoints" / "set_aside").glob("*"))

    def metric(self, name="learning/loss"):
        return kit.metric(self.path, name)

    def events(self, kind):
        events = map(json.loads, (self.path / "events.jsonl").read_text().splitlines())
        return [event for event in events if event["event"] == kind]

    def copy(self, folder, without=()):
        shutil.copytree(self.path, folder / "run")
        copy = Run(folder, self.corpus)
        for step in without:
            shutil.rmtree(copy.checkpoint(step))
        return copy


@contextlib.contextmanager
def sharing_programs():
    with (
        mock.patch.object(fit, "compile_step", _compiled_once),
        mock.patch.object(Transformer, "init", _drawn_once),
    ):
        yield


def _compiled_once(job):
    """Tracing is most of a tiny run's time, so runs that differ only in keys outside the step share it."""
    config = job.config
    if config.extensions.replacements.keys() - {"dataset"}:
        return _compile(job)
    outside = {"run_name", "base_output_directory", "eval_interval", "eval_steps", "target_eval_loss", "plugins"}
    outside |= set(config.flat("checkpoint", "recovery", "telemetry", "data", "tokenizer")) - {
        "record_internal_nn_metrics"
    }
    keys = {key: value for key, value in config.flat().items() if key not in outside}
    execution = job.model.execution
    name = json.dumps([keys, str(job.tuning), str(job.plan), execution.packed, execution.layout.mesh.size])
    if name not in _compiled:
        _compiled[name] = _compile(job)
    return _compiled[name]


def _drawn_once(model, seed, **which):
    if which:
        return _draw(model, seed, **which)
    shapes = model.abstract_params()
    if (name := (model.spec, seed, str(shapes))) not in _drawn:
        _drawn[name] = kit.jax.tree.map(np.array, _draw(model, seed))
    return kit.jax.tree.map(lambda value, leaf: kit.jax.device_put(value.copy(), leaf.sharding), _drawn[name], shapes)


_unbroken = []


@pytest.fixture
def unbroken(tmp_path_factory):
    """The finished run. It is trained once for all tests, which must not change it."""
    if not _unbroken:
        folder = tmp_path_factory.mktemp("unbroken")
        kit.write_corpus(folder / "corpus.jsonl")
        _unbroken.append(Run(folder, folder / "corpus.jsonl").train())
    return _unbroken[0]


@pytest.fixture
def run(tmp_path, unbroken):
    """A run that has not started yet."""
    return Run(tmp_path, unbroken.corpus)


@contextlib.contextmanager
def after_step(number, action):
    """Calls the action once that step has been recorded."""
    record = Recorder.step

    def step(self, step, *rest):
        record(self, step, *rest)
        if step == number:
            action()

    with mock.patch.object(Recorder, "step", step):
        yield


@contextlib.contextmanager
def with_batches(change, source="train"):
    """Passes each batch through `change(index, batch)`, counting from the attempt's first."""
    open_phases = training.open_phases

    class Changed(Source):
        def __init__(self, inner):
            self.inner = inner

        def batches(self, *arguments):
            for index, loaded in enumerate(self.inner.batches(*arguments)):
                yield loaded._replace(batch=change(index, loaded.batch))

    def opened(*arguments):
        return [data._replace(**{source: Changed(getattr(data, source))}) for data in open_phases(*arguments)]

    with mock.patch.object(training, "open_phases", opened):
        yield


def with_nan_at(steps):
    def poison(index, batch):
        return batch._replace(loss_weights=np.full_like(batch.loss_weights, np.inf)) if index in steps else batch

    return with_batches(poison)


def flip(path, count=64):
    """Flips a bit in each of `count` bytes in the middle of the file."""
    content = bytearray(path.read_bytes() or b"\0")
    for index in range(len(content) // 2, min(len(content) // 2 + count, len(content))):
        content[index] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def arrays(checkpoint):
    """Returns a checkpoint's arrays by name, as any program with Orbax would read them."""
    import orbax.checkpoint as ocp

    reader = ocp.PyTreeCheckpointer()
    tree = reader.metadata(checkpoint / "items").item_metadata.tree
    plain = kit.jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    return kit.flat(reader.restore(checkpoint / "items", restore_args=plain))
