"""Turns a step's results into the step line, the live line, events and the sinks' records."""

import collections
import contextlib
import dataclasses
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from tqdm import tqdm

from MaxText import console, storage
from MaxText.errors import Interrupted, RunFailure, Setback
from MaxText.parallel import hosts
from MaxText.pyconfig.sections.telemetry import TelemetryKeys
from MaxText.telemetry.events import EventLog
from MaxText.telemetry.results import Results, Sample, is_score, lines
from MaxText.telemetry.sinks import Attempt, Entry, Record, open_sinks

_MEDIAN_WINDOW = 256  # A step's time is compared with the median of this many.
_LIVE_FORMAT = "step {n}/{total}  {desc}  {remaining} left {bar}"


@dataclasses.dataclass(frozen=True)
class StepCost:
    """The work of one device in one step."""

    tokens: float
    tflops: float
    peak_tflops: float | None  # The device's peak in TFLOP/s, where it is known.


class _Timer:
    """Comes due at most once in a given number of seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._last_due = time.monotonic()

    def poll(self) -> bool:
        """Returns whether the time is up, and starts it anew if so."""
        now = time.monotonic()
        if now - self._last_due < self._seconds:
            return False
        self._last_due = now
        return True


@dataclasses.dataclass
class Recorder:
    """Records the metrics of one attempt. Use it as a context manager.

    A thread of its own does the writing, so that a step never waits for storage.
    """

    keys: TelemetryKeys
    attempt: Attempt
    cost: StepCost
    events: EventLog
    on_failure: Callable[[Exception], None]  # Called, from the writing thread, if a sink cannot be written.
    is_evicted: Callable[[], bool]  # Whether another process has taken over the run's files.
    totals: Callable[[int], Record] = lambda step: {}  # Gives the parameters, tokens and FLOPs after a step.

    def __enter__(self) -> Self:
        keys = self.keys
        steps = self.attempt.steps
        self._entries: list[Entry] = []
        self._latest: Record = {}
        self._step_seconds: collections.deque[float] = collections.deque(maxlen=_MEDIAN_WINDOW)
        self._goodput_timer = _Timer(keys.goodput_upload_interval_seconds)
        self._deviation_timer = _Timer(keys.step_deviation_interval_seconds)
        # Events that a kill takes with it count as downtime, so they are written every second, except to a bucket.
        in_bucket = storage.is_remote(self.attempt.folder)
        self._events_timer = _Timer(keys.goodput_upload_interval_seconds if in_bucket else 1)
        with contextlib.ExitStack() as stack:
            if keys.prometheus_port and hosts.is_first():
                from MaxText.telemetry.prometheus import Exporter

                stack.callback(Exporter(keys, self.attempt.folder.name, self._latest).close)
            self._sinks = open_sinks(keys, self.attempt, stack) if hosts.is_first() else []
            self._thread = stack.enter_context(ThreadPoolExecutor(1, "metrics"))
            hidden = None if hosts.is_first() else True  # With None, tqdm shows the bar on a terminal only.
            self._bar = tqdm(
                total=steps.stop,
                initial=steps.start,
                leave=False,
                disable=hidden,
                bar_format=_LIVE_FORMAT,
                dynamic_ncols=True,
            )
            stack.callback(self._bar.close)
            self.events.start(steps.start)
            self._writing = self._thread.submit(self._write, [])
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            self.events.add("end", outcome="finished", reason="")
        elif isinstance(error, Setback):
            self.events.add("end", outcome="rolled back", reason=str(error), step=error.first_step)
        else:
            outcome = "interrupted" if isinstance(error, Interrupted) else "failed"
            self.events.add("end", outcome=outcome, reason=storage.reason(error))
        self.flush()
        self._stack.__exit__(kind, error, traceback)
        if self.keys.monitor_goodput and error is None:
            console.say(self.events.goodput.summary())

    def abandon(self, reason: str) -> None:
        """Writes what is recorded, and why the process is about to be ended. Another thread may call it."""
        self.events.add("end", outcome="failed", reason=reason)
        self.flush().result()

    def step(self, step: int, seconds: float, input_wait: float, metrics: Mapping[str, Any]) -> None:
        """Records a train step that took `seconds`, of which it waited `input_wait` for its batch."""
        keys = self.keys
        record = as_scalars(metrics) | _speed_metrics(self.cost, seconds) | as_scalars(self.totals(step))
        self._show(step, record)
        self.events.add("step", step=step, seconds=seconds, input_wait=min(input_wait, seconds))
        self._step_seconds.append(seconds)

        is_last = step == self.attempt.steps[-1]
        if keys.monitor_goodput and (self._goodput_timer.poll() or is_last):
            record |= self.events.goodput.metrics()
        if keys.monitor_step_time_deviation and (self._deviation_timer.poll() or is_last):
            record["perf/step_time_deviation_seconds"] = seconds - statistics.median(self._step_seconds)
        self._keep(step, record)

        if step % keys.log_period == 0:
            self.flush()
        elif self._events_timer.poll() and self._writing.done():
            self._writing = self._thread.submit(self._write, [])  # The events alone.

    def evaluation(self, step: int, results: Results) -> None:
        """Records the evaluation that followed a step. That of loaded weights follows step -1."""
        record = as_scalars(results.metrics)
        headline = f"eval after step {step}:" if step >= 0 else "eval before the first step:"
        if "eval/avg_loss" in record:
            headline += f" loss: {record['eval/avg_loss']:.3f}, total_weights: {record['eval/total_weights']:.0f}"
        console.say(headline)
        shown = {name: value for name, value in record.items() if is_score(name) and name != "eval/avg_loss"}
        for line in lines(Results(shown, results.samples)):
            console.say(f"  {line}")
        self._keep(step, record, results.samples)

    @contextlib.contextmanager
    def timing(self, use: str) -> Iterator[None]:
        """Logs the time inside this context as an event: `use` is "checkpoint" or "evaluation"."""
        started = time.perf_counter()
        yield
        self.events.add(use, seconds=time.perf_counter() - started)

    def flush(self) -> Future[None]:
        """Starts writing all that has been recorded. Returns a future that is done when it is written."""
        self._writing = self._thread.submit(self._write, self._entries)
        self._entries = []
        return self._writing

    def _show(self, step: int, record: Record) -> None:
        """A terminal gets one live line, and keeps a step line every `log_period` steps. A log gets every one."""
        is_watched = not self._bar.disable and sys.stdout.isatty()
        if not is_watched or step % self.keys.log_period == 0 or step == self.attempt.steps[-1]:
            console.say(_step_line(step, record))
        if not self._bar.disable:
            self._bar.set_description_str(_live_line(record), refresh=False)
            self._bar.update()

    def _keep(self, step: int, record: Record, samples: Sequence[Sample] = ()) -> None:
        entry = Entry(step, time.time(), record, samples)
        self._entries.append(entry)
        self._latest.update(record, step=step, last_step_timestamp_seconds=entry.time)

    def _write(self, entries: list[Entry]) -> None:
        if self.is_evicted():
            return
        if entries:
            for sink in self._sinks:
                with self._reporting_failure():
                    sink.write(entries)
        with self._reporting_failure():
            self.events.flush()

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Storage clients share no base class.
            message = f"The metrics of {self.attempt.folder} could not be written: {storage.reason(error)}"
            self.on_failure(
                RunFailure(f"{message}\nFree some space or repair the storage, and run the same command again.")
            )


def _speed_metrics(cost: StepCost, seconds: float) -> Record:
    record = {
        "perf/step_time_seconds": seconds,
        "perf/per_device_tflops": cost.tflops,
        "perf/per_device_tflops_per_sec": cost.tflops / seconds,
        "perf/per_device_tokens": cost.tokens,
        "perf/per_device_tokens_per_sec": cost.tokens / seconds,
    }
    if cost.peak_tflops:
        record["perf/mfu"] = cost.tflops / seconds / cost.peak_tflops
    return record


def _step_line(step: int, record: Record) -> str:
    """Returns the console's line for a step. Scripts parse it, so it begins as MaxText's does."""
    line = (
        f"completed step: {step}, seconds: {record['perf/step_time_seconds']:.3f}, "
        f"TFLOP/s/device: {record['perf/per_device_tflops_per_sec']:.3f}, "
        f"Tokens/s/device: {record['perf/per_device_tokens_per_sec']:.3f}, "
        f"total_weights: {record['learning/total_weights']:.0f}, loss: {record['learning/loss']:.3f}"
    )
    if "learning/current_learning_rate" in record:  # A user's optimizer keeps its own.
        line += f", learning_rate: {record['learning/current_learning_rate']:.2e}"
    line += f", grad_norm: {record['learning/raw_grad_norm']:.3f}"
    if "perf/mfu" in record:
        line += f", MFU: {record['perf/mfu']:.1%}"
    return line


def _live_line(record: Record) -> str:
    parts = [f"loss {record['learning/loss']:.3f}"]
    if "learning/current_learning_rate" in record:  # A user's optimizer keeps its own.
        parts.append(f"lr {record['learning/current_learning_rate']:.2e}")
    parts.append(f"grad {record['learning/raw_grad_norm']:.3g}")
    parts.append(f"{tqdm.format_sizeof(record['perf/per_device_tokens_per_sec'])} tok/s/dev")
    if "perf/mfu" in record:
        parts.append(f"MFU {record['perf/mfu']:.1%}")
    return "  ".join(parts)


def as_scalars(metrics: Mapping[str, Any]) -> Record:
    """Returns the metrics as floats. A metric of shape [layers] becomes one for each layer."""
    record: Record = {}
    for name, value in metrics.items():
        if getattr(value, "ndim", 0):
            record |= {f"{name}/layer_{index:03d}": float(entry) for index, entry in enumerate(value)}
        else:
            record[name] = float(value)
    return record
