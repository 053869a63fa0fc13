"""Places that metrics are written to. Each gets the records since the last flush, off the loop's thread."""

import contextlib
import importlib.util
import json
import re
import socket
import struct
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from etils import epath

from MaxText import storage
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.telemetry import TelemetryKeys
from MaxText.telemetry.files import METRICS, GrowingFile, parse_lines

Record = dict[str, float]


class Entry(NamedTuple):
    step: int
    time: float
    record: Record


class Attempt(NamedTuple):
    """One start of a run."""

    folder: epath.Path
    run_id: str
    steps: range
    eval_pending: bool  # It begins by evaluating the step before its first.
    keys: dict[str, Any]

    def repeats(self, record: dict[str, Any]) -> bool:
        step, first = record.get("step", -1), self.steps.start
        return step >= first or (self.eval_pending and step == first - 1 and "eval/avg_loss" in record)


class Sink(Protocol):
    def write(self, entries: Sequence[Entry]) -> None: ...


def open_sinks(keys: TelemetryKeys, attempt: Attempt, stack: contextlib.ExitStack) -> list[Sink]:
    sinks: list[Sink] = [WandbSink(keys.wandb_project, attempt, stack)] if keys.wandb_project else []
    paths = {storage.locate(path) for path in (attempt.folder / METRICS, keys.metrics_file) if path}
    sinks[:0] = [JsonLinesSink(path, attempt) for path in paths]
    if keys.gcs_metrics:
        sinks.append(PiecesSink(attempt))
    if keys.enable_tensorboard:
        sinks.append(TensorBoardSink(attempt))
    return sinks


class JsonLinesSink:
    """Drops what an earlier attempt wrote and this one will repeat, so that each step appears once."""

    def __init__(self, path: epath.Path, attempt: Attempt) -> None:
        try:
            self._file, self._run_name = _without_repeats(path, attempt), attempt.folder.name
        except OSError as error:
            raise Refusal(f"{path} cannot be written: {storage.reason(error)}. Check the path.") from None

    def write(self, entries: Sequence[Entry]) -> None:
        self._file.append(_json_lines(entries, self._run_name))


class PiecesSink:
    """`gcs_metrics`: one file for each flush, named as MaxText names them."""

    def __init__(self, attempt: Attempt) -> None:
        self._folder, self._run_name = attempt.folder / "metrics", attempt.folder.name
        for piece in storage.children(self._folder):
            span = re.fullmatch(r"metrics_step_(\d+)_to_step_(\d+)\.txt", piece.name)
            if span and int(span[1]) >= attempt.steps.start:
                piece.unlink()
            elif span and int(span[2]) >= attempt.steps.start - 1:
                _without_repeats(piece, attempt)

    def write(self, entries: Sequence[Entry]) -> None:
        piece = self._folder / f"metrics_step_{entries[0].step:06d}_to_step_{entries[-1].step:06d}.txt"
        storage.write(piece, storage.read(piece) + _json_lines(entries, self._run_name))


class TensorBoardSink:
    """One event holds all of a step's values. tensorboardX's own writer makes one for each, at many times the cost."""

    def __init__(self, attempt: Attempt) -> None:
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._file = GrowingFile(attempt.folder / "tensorboard" / attempt.folder.name / name)
        self._restart: int | None = attempt.steps.start

    def write(self, entries: Sequence[Entry]) -> None:
        from tensorboardX.proto import event_pb2, summary_pb2  # Slow to import, and so not before the first step.
        from tensorboardX.record_writer import masked_crc32c

        proto: Any = event_pb2
        summaries: Any = summary_pb2
        events = []
        if self._restart is not None:  # TensorBoard hides what earlier attempts wrote from this step on.
            restart = proto.SessionLog(status=proto.SessionLog.START)
            events.append(proto.Event(wall_time=time.time(), file_version="brain.Event:2"))
            events.append(proto.Event(wall_time=time.time(), step=self._restart, session_log=restart))
            self._restart = None
        for step, moment, record in entries:
            values = [{"tag": name, "simple_value": value} for name, value in record.items()]
            events.append(proto.Event(wall_time=moment, step=step, summary=summaries.Summary(value=values)))
        content = bytearray()
        for event in events:
            data = event.SerializeToString()
            for part in (struct.pack("<Q", len(data)), data):
                content += part + struct.pack("<I", masked_crc32c(part))
        self._file.append(bytes(content))


class WandbSink:
    def __init__(self, project: str, attempt: Attempt, stack: contextlib.ExitStack) -> None:
        if not importlib.util.find_spec("wandb"):
            raise Refusal("wandb_project needs the wandb extra. Install it with: pip install wandb")
        import wandb

        folder = tempfile.gettempdir() if storage.is_remote(attempt.folder) else str(attempt.folder)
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
        for step, _, record in entries:
            self._run.log(record | {"step": step})


def _json_lines(entries: Sequence[Entry], run_name: str) -> bytes:
    lines = (json.dumps(record | {"step": float(step), "run_name": run_name}) + "\n" for step, _, record in entries)
    return "".join(lines).encode()


def _without_repeats(path: epath.Path, attempt: Attempt) -> GrowingFile:
    content = storage.read(path) if attempt.steps.start else b""
    kept = b"".join(line for line, record in parse_lines(content, path) if not attempt.repeats(record))
    if storage.is_remote(path) or not content.startswith(kept):
        storage.write(path, kept)
    else:
        storage.append(path, b"", len(kept))
    return GrowingFile(path, len(kept))
