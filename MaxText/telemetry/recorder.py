"""Turns a step's results into the step line, the progress bar and the sinks' records."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from tqdm import tqdm

from MaxText import console
from MaxText.parallel import hosts
from MaxText.pyconfig.sections.telemetry import TelemetryKeys
from MaxText.telemetry.sinks import JsonLinesSink, Record, Sink, TensorBoardSink


@dataclasses.dataclass(frozen=True)
class StepCost:
    """The work of one device in one step."""

    tokens: float
    tflops: float
    peak_tflops: float | None  # Per second, where the device is known.


class Recorder:
    def __init__(self, keys: TelemetryKeys, folder: epath.Path, steps: range, cost: StepCost) -> None:
        self._keys, self._cost = keys, cost
        self._sinks = _open_sinks(keys, folder, steps.start) if hosts.is_first() else ()
        hidden = None if hosts.is_first() else True  # None: unless on a terminal.
        self._bar = tqdm(total=steps.stop, initial=steps.start, unit="step", leave=False, disable=hidden)

    def step(self, step: int, seconds: float, metrics: Mapping[str, Any]) -> None:
        cost = self._cost
        record = _scalars(metrics) | {
            "perf/step_time_seconds": seconds,
            "perf/per_device_tflops": cost.tflops,
            "perf/per_device_tflops_per_sec": cost.tflops / seconds,
            "perf/per_device_tokens": cost.tokens,
            "perf/per_device_tokens_per_sec": cost.tokens / seconds,
        }
        if cost.peak_tflops:
            record["perf/mfu"] = cost.tflops / seconds / cost.peak_tflops
        console.say(
            f"completed step: {step}, seconds: {seconds:.3f}, TFLOP/s/device: {cost.tflops / seconds:.3f}, "
            f"Tokens/s/device: {cost.tokens / seconds:.3f}, total_weights: {record['learning/total_weights']:.0f}, "
            f"loss: {record['learning/loss']:.3f}"
        )
        self._bar.update()
        self._write(step, record)
        if step % self._keys.log_period == 0:
            self.flush()

    def evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        record = _scalars(metrics)
        console.say(
            f"eval after step {step}: loss: {record['eval/avg_loss']:.3f}, "
            f"total_weights: {record['eval/total_weights']:.0f}"
        )
        self._write(step, record)

    def flush(self) -> None:
        for sink in self._sinks:
            sink.flush()

    def close(self) -> None:
        self._bar.close()
        for sink in self._sinks:
            sink.close()

    def _write(self, step: int, record: Record) -> None:
        for sink in self._sinks:
            sink.write(step, record)


def _open_sinks(keys: TelemetryKeys, folder: epath.Path, first_step: int) -> Sequence[Sink]:
    files = {Path(path).resolve() for path in (folder / "metrics.jsonl", keys.metrics_file) if path}
    sinks: list[Sink] = [JsonLinesSink(path, folder.name, first_step) for path in files]
    if keys.enable_tensorboard:
        sinks.append(TensorBoardSink(str(folder / "tensorboard" / folder.name), first_step))
    return sinks


def _scalars(metrics: Mapping[str, Any]) -> Record:
    """A vector has one value for each layer."""
    record: Record = {}
    for name, value in metrics.items():
        if np.ndim(value):
            record |= {f"{name}/layer_{index:03d}": float(entry) for index, entry in enumerate(value)}
        else:
            record[name] = float(value)
    return record
