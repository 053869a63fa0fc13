"""Places that metrics are written to. Each gets the records since the last flush, off the loop's thread."""

import contextlib
import importlib.util
import json
import re
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from etils import epath

from MaxText import console, storage
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.telemetry import TelemetryKeys
from MaxText.telemetry.files import METRICS, SAMPLES, GrowingFile, parse_lines
from MaxText.telemetry.results import Sample

Record = dict[str, float]  # Values by metric name.


class Entry(NamedTuple):
    """The metrics of one step or one evaluation, and when they were recorded."""

    step: int
    time: float
    record: Record
    samples: Sequence[Sample] = ()


class Attempt(NamedTuple):
    """One start of a run."""

    folder: epath.Path
    run_id: str
    steps: range  # The steps that this attempt is to run.
    eval_pending: bool  # Whether it begins by evaluating the step before its first.
    keys: dict[str, Any]

    def repeats(self, record: dict[str, Any]) -> bool:
        """Returns whether this attempt will write anew a record that an earlier one wrote."""
        step = record["step"]
        is_pending_evaluation = self.eval_pending and step == self.steps.start - 1 and "learning/loss" not in record
        return step >= self.steps.start or is_pending_evaluation


class Sink(Protocol):
    """A place that metrics are written to."""

    def write(self, entries: Sequence[Entry]) -> None: ...


def open_sinks(keys: TelemetryKeys, attempt: Attempt, stack: contextlib.ExitStack) -> list[Sink]:
    """Returns the sinks that the keys ask for. Those that need closing are put on `stack`."""
    # W&B is opened first, since it may refuse, and opening a file drops the records that this attempt will repeat.
    wandb = WandbSink(keys.wandb_project, attempt, stack) if keys.wandb_project else None
    if keys.metrics_file:
        _make_room(storage.locate(keys.metrics_file), attempt)
    paths = {storage.locate(path) for path in (attempt.folder / METRICS, keys.metrics_file) if path}
    sinks: list[Sink] = [JsonLinesSink(path, attempt) for path in paths]
    if attempt.keys.get("eval_prompts") or (attempt.folder / SAMPLES).exists():
        sinks.append(SamplesSink(attempt))
    if wandb:
        sinks.append(wandb)
    if keys.gcs_metrics:
        sinks.append(FilePerFlushSink(attempt))
    if keys.enable_tensorboard:
        sinks.append(TensorBoardSink(attempt))
    return sinks


class JsonLinesSink:
    """A JSON lines file in which each step appears once, however often the run is resumed."""

    def __init__(self, path: epath.Path, attempt: Attempt) -> None:
        self._run_name = attempt.folder.name
        try:
            self._file = GrowingFile(path, size=_drop_repeats(path, attempt))
        except OSError as error:
            raise Refusal(f"{path} cannot be written: {storage.reason(error)}. Check the path.") from None

    def write(self, entries: Sequence[Entry]) -> None:
        self._file.append(_json_lines(entries, self._run_name))


class SamplesSink:
    """samples.jsonl: a line for each completion of one of `eval_prompts`."""

    def __init__(self, attempt: Attempt) -> None:
        path = attempt.folder / SAMPLES
        self._file = GrowingFile(path, size=_drop_repeats(path, attempt))

    def write(self, entries: Sequence[Entry]) -> None:
        records = [{"step": entry.step} | sample._asdict() for entry in entries for sample in entry.samples]
        self._file.append("".join(json.dumps(record) + "\n" for record in records).encode())


class FilePerFlushSink:
    """The sink of `gcs_metrics`: one JSON lines file for each flush, named as MaxText names them."""

    def __init__(self, attempt: Attempt) -> None:
        self._folder = attempt.folder / "metrics"
        self._run_name = attempt.folder.name
        for path in storage.children(self._folder):
            match = re.fullmatch(r"metrics_step_(\d+)_to_step_(\d+)\.txt", path.name)
            if not match:
                continue
            first_step, last_step = map(int, match.groups())
            if first_step >= attempt.steps.start:
                storage.remove_file(path)
            elif last_step >= attempt.steps.start - 1:
                _drop_repeats(path, attempt)

    def write(self, entries: Sequence[Entry]) -> None:
        first, last = (max(entry.step, 0) for entry in (entries[0], entries[-1]))  # Loaded weights have step -1.
        path = self._folder / f"metrics_step_{first:06d}_to_step_{last:06d}.txt"
        storage.write(path, storage.read(path) + _json_lines(entries, self._run_name))


class TensorBoardSink:
    """A TensorBoard event file for each attempt.

    One event holds all of a step's values: `SummaryWriter` would make one for each, at many times the cost.
    """

    def __init__(self, attempt: Attempt) -> None:
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._file = GrowingFile(attempt.folder / "tensorboard" / attempt.folder.name / name)
        self._first_step = attempt.steps.start
        self._has_header = False

    def write(self, entries: Sequence[Entry]) -> None:
        # tensorboardX is slow to import, and so is not imported before the first step.
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter

        events = []
        if not self._has_header:
            events.append(Event(wall_time=time.time(), file_version="brain.Event:2"))
            # TensorBoard hides what earlier attempts wrote from this step on.
            events.append(Event(wall_time=time.time(), step=self._first_step, session_log={"status": SessionLog.START}))
            self._has_header = True
        for entry in entries:
            values = [{"tag": name, "simple_value": value} for name, value in entry.record.items()]
            events.append(Event(wall_time=entry.time, step=entry.step, summary={"value": values}))

        # The writer cannot append, so it frames the events in a scratch file.
        with tempfile.NamedTemporaryFile() as scratch:
            with contextlib.closing(RecordWriter(scratch.name)) as writer:
                for event in events:
                    writer.write(event.SerializeToString())
            self._file.append(Path(scratch.name).read_bytes())


class WandbSink:
    """A Weights & Biases run, which all attempts share."""

    def __init__(self, project: str, attempt: Attempt, stack: contextlib.ExitStack) -> None:
        if not importlib.util.find_spec("wandb"):
            raise Refusal("wandb_project needs the wandb extra. Install it with: pip install wandb")
        import wandb

        folder = tempfile.gettempdir() if storage.is_remote(attempt.folder) else str(attempt.folder)
        # wandb replaces these two for good, to learn the exit code. `finish` tells it that instead.
        stack.callback(setattr, sys, "exit", sys.exit)
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        try:
            self._run = wandb.init(
                project=project, name=attempt.folder.name, id=attempt.run_id, dir=folder, resume="allow"
            )
        except wandb.Error as error:
            advice = "Run `wandb login`, or set WANDB_MODE=offline."
            raise Refusal(f"Weights & Biases did not start: {storage.reason(error)}\n{advice}") from None
        stack.push(lambda kind, *_: self._run.finish(exit_code=int(kind is not None)))
        self._run.config.update(attempt.keys, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # Its own counter cannot go back to a checkpoint.

    def write(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._run.log(entry.record | {"step": entry.step})


def _make_room(path: epath.Path, attempt: Attempt) -> None:
    """Refuses a `metrics_file` that holds no metrics. Those of another run are kept under that run's name."""
    storage.check_replaceable(path, "metrics_file", rb'[^\n]*"step": [\d.]+, "run_name": ')
    if not storage.is_file(str(path)):
        return
    content = storage.read(path)
    first_line, first = next(parse_lines(content, path), (b"", {}))
    name = first.get("run_name", attempt.folder.name)
    if name != attempt.folder.name and not storage.read(attempt.folder / METRICS).startswith(first_line):
        kept = path.with_name(f"{path.name}.{str(name).replace('/', '-')}")
        storage.write(kept, content)
        storage.write(path, b"")
        console.warn(f"metrics_file={path} held the metrics of the run {name}. They are now in {kept}.")


def _json_lines(entries: Sequence[Entry], run_name: str) -> bytes:
    records = (entry.record | {"step": float(entry.step), "run_name": run_name} for entry in entries if entry.record)
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _drop_repeats(path: epath.Path, attempt: Attempt) -> int:
    """Removes from a JSON lines file what the attempt will write anew. Returns the size that is left, in bytes."""
    content = storage.read(path) if attempt.steps.start else b""
    kept = b"".join(line for line, record in parse_lines(content, path) if not attempt.repeats(record))
    if storage.is_remote(path) or not content.startswith(kept):
        storage.write(path, kept)
    else:
        storage.append(path, b"", len(kept))  # Cuts the file in place, so that `tail -f` goes on following it.
    return len(kept)
