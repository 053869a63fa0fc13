"""Turns a step's results into the step line, the progress bar, events and the sinks' records."""

import collections
import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from tqdm import tqdm

from MaxText import console, storage
from MaxText.errors import Interrupted, RunFailure
from MaxText.parallel import hosts
from MaxText.pyconfig.sections.telemetry import TelemetryKeys
from MaxText.telemetry.events import EventLog
from MaxText.telemetry.sinks import Attempt, Entry, Record, open_sinks

_USUAL_STEPS = 256  # The step time is compared with the median of this many.


@dataclasses.dataclass(frozen=True)
class StepCost:
    """The work of one device in one step."""

    tokens: float
    tflops: float
    peak_tflops: float | None  # Per second, where the device is known.


class _Every:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._last = seconds, time.monotonic()

    def is_due(self) -> bool:
        if due := (now := time.monotonic()) - self._last >= self._seconds:
            self._last = now
        return due


@dataclasses.dataclass
class Recorder:
    """A context for one attempt. A thread of its own does the writing, and calls `on_failure` if it cannot."""

    keys: TelemetryKeys
    attempt: Attempt
    cost: StepCost
    events: EventLog
    on_progress: Callable[[], None]
    on_failure: Callable[[Exception], None]
    is_evicted: Callable[[], bool]  # Another process has taken over the run's files.

    def __enter__(self) -> Self:
        keys, steps, first = self.keys, self.attempt.steps, hosts.is_first()
        self._entries: list[Entry] = []
        self._latest: Record = {}
        self._step_seconds: collections.deque[float] = collections.deque(maxlen=_USUAL_STEPS)
        self._goodput_timer = _Every(keys.goodput_upload_interval_seconds)
        self._deviation_timer = _Every(keys.step_deviation_interval_seconds)
        # What a kill takes from the event log counts as downtime. A bucket is not written to every second.
        self._events_timer = _Every(
            keys.goodput_upload_interval_seconds if storage.is_remote(self.attempt.folder) else 1
        )
        with contextlib.ExitStack() as stack:
            if keys.prometheus_port and first:
                from MaxText.telemetry.prometheus import Exporter

                stack.callback(Exporter(keys, self.attempt.folder.name, self._latest).close)
            self._sinks = open_sinks(keys, self.attempt, stack) if first else []
            self._thread = stack.enter_context(ThreadPoolExecutor(1, "metrics"))
            hidden = None if first else True  # None: unless on a terminal.
            self._bar = tqdm(total=steps.stop, initial=steps.start, unit="step", leave=False, disable=hidden)
            stack.callback(self._bar.close)
            self.events.start(steps.start)
            self._writing = self._thread.submit(self._write, [])
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        stopped = "interrupted" if isinstance(error, Interrupted) else "failed"
        self.events.add("end", outcome=stopped if error else "finished", reason=storage.reason(error) if error else "")
        self.flush()
        self._stack.__exit__(kind, error, traceback)
        if self.keys.monitor_goodput and not error:
            console.say(self.events.goodput.summary())

    def step(self, step: int, seconds: float, input_wait: float, metrics: Mapping[str, Any]) -> None:
        cost, keys, last = self.cost, self.keys, step == self.attempt.steps[-1]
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
        self.events.add("step", step=step, seconds=seconds, input_wait=min(input_wait, seconds))
        self._step_seconds.append(seconds)
        if keys.monitor_goodput and (self._goodput_timer.is_due() or last):
            record |= self.events.goodput.metrics()
        if keys.monitor_step_time_deviation and (self._deviation_timer.is_due() or last):
            record["perf/step_time_deviation_seconds"] = seconds - statistics.median(self._step_seconds)
        self._keep(step, record)
        if step % keys.log_period == 0:
            self.flush()
        elif self._events_timer.is_due() and self._writing.done():
            self._writing = self._thread.submit(self._write, [])

    def evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        record = _scalars(metrics)
        console.say(
            f"eval after step {step}: loss: {record['eval/avg_loss']:.3f}, "
            f"total_weights: {record['eval/total_weights']:.0f}"
        )
        self._keep(step, record)

    @contextlib.contextmanager
    def timing(self, use: str) -> Iterator[None]:
        """Logs a stretch in which the loop runs no step."""
        started = time.perf_counter()
        yield
        self.events.add(use, seconds=time.perf_counter() - started)

    def flush(self) -> Future[None]:
        """The result is done once all that has been recorded is written."""
        entries, self._entries = self._entries, []
        self._writing = self._thread.submit(self._write, entries)
        return self._writing

    def _keep(self, step: int, record: Record) -> None:
        self.on_progress()
        self._entries.append(entry := Entry(step, time.time(), record))
        self._latest.update(record, step=step, last_step_timestamp_seconds=entry.time)

    def _write(self, entries: list[Entry]) -> None:
        if self.is_evicted():
            return
        for sink in self._sinks if entries else ():
            with self._reporting():
                sink.write(entries)
        with self._reporting():
            self.events.flush()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Storage clients share no base class.
            message = f"The metrics of {self.attempt.folder} could not be written: {storage.reason(error)}"
            self.on_failure(
                RunFailure(f"{message}\nFree some space or repair the storage, and run the same command again.")
            )


def _scalars(metrics: Mapping[str, Any]) -> Record:
    """A vector has one value for each layer."""
    record: Record = {}
    for name, value in metrics.items():
        if getattr(value, "ndim", 0):
            record |= {f"{name}/layer_{index:03d}": float(entry) for index, entry in enumerate(value)}
        else:
            record[name] = float(value)
    return record
