"""Ends a job that hangs or has lost a host, and on request dumps every thread's stack when no step ends."""

import collections
import os
import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Self

from MaxText import activity, console
from MaxText.activity import Activity
from MaxText.errors import RESTART_ADVICE, Interrupted, LostPeer, MaxloomError, RunFailure
from MaxText.parallel import hosts, runtime
from MaxText.parallel.heartbeats import BEAT_SECONDS, AwakeClock, Heartbeats, JobStanding, Standing
from MaxText.pyconfig.sections.telemetry import TelemetryKeys

_LEAST_STEP_LIMIT = 300.0
_LIMIT_IN_STEPS = 10
_MEASURED_STEPS = 32
_SILENCE_SECONDS = 20.0  # With the delays of a beat and of ending, a dead host ends the job within 30 s.
_TICK_SECONDS = 0.25
_SECONDS_FOR_SAVES = 60.0  # That a hung job gives to a checkpoint which is being written.
# For each host to print its own message before another's exit ends it. The first waits twice, as JAX aborts without it.
_SECONDS_FOR_PEERS = 1.5 * BEAT_SECONDS
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Watchdog:
    """A thread that watches the job while this context is open.

    The job hangs if no host makes progress for as long as any host's present work allows.
    `timeout` is `step_timeout_seconds`.
    """

    def __init__(self, keys: TelemetryKeys, timeout: float) -> None:
        self.last_words: Callable[[str], None] | None = None  # Writes what can still be written.
        self._keys = keys
        self._timeout = timeout
        self._watched_thread = threading.get_ident()
        self._step_seconds: collections.deque[float] = collections.deque(maxlen=_MEASURED_STEPS)
        self._last_step: int | None = None
        self._position = 0
        self._closed = threading.Event()
        self._heartbeats: Heartbeats | None = None
        # Somebody else's program, such as a notebook, is ended only if it asks for that, or holds up other hosts.
        self._may_exit = not runtime.is_guest() or timeout > 0

    def __enter__(self) -> Self:
        if self._timeout >= 0 or self._keys.collect_stack_trace:
            threading.Thread(target=self._monitor, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        self._closed.set()
        if self._heartbeats:
            is_orderly = error is None or isinstance(error, MaxloomError | Interrupted)
            self._heartbeats.close(is_orderly and not isinstance(error, LostPeer))

    def watch_peers(self) -> None:
        """Call it on every host, as soon as they have joined."""
        if self._timeout >= 0 and hosts.place()[1] > 1:
            self._may_exit = True
            self._heartbeats = Heartbeats(self._standing)

    def step_dispatched(self) -> None:
        self._position += 1
        activity.advance()

    def step_ended(self, step: int, seconds: float) -> None:
        self._step_seconds.append(seconds)
        self._last_step = step
        self._position += 1
        activity.advance()

    def forget_steps(self) -> None:
        """Call it when the steps to come may take longer than those so far."""
        self._step_seconds = collections.deque(maxlen=_MEASURED_STEPS)

    def _activity(self) -> Activity:
        """Returns this host's present work, with the time that it may take."""
        measured = list(self._step_seconds)
        step_limit = self._timeout
        if step_limit <= 0:
            step_limit = max(_LEAST_STEP_LIMIT, _LIMIT_IN_STEPS * statistics.median(measured or [0.0]))
        own = activity.current()
        if own == activity.TRAINING and not measured:
            own = activity.FIRST_STEP
        return own._replace(allowance=max(own.allowance, step_limit))

    def _standing(self) -> Standing:
        doing = self._activity()
        place = doing.name
        if self._last_step is not None:
            place += f" after step {self._last_step}"
        place += _line_of(self._watched_thread)
        return Standing(hosts.name(), activity.advances(), self._position, doing.allowance, place)

    def _monitor(self) -> None:
        clock = AwakeClock(4 * _TICK_SECONDS)
        progress, first_host, steps, dumps = (_Unchanged() for _ in range(4))
        dumped = 0
        while not self._closed.wait(_TICK_SECONDS):
            now = clock.tick()
            job = self._heartbeats.job if self._heartbeats else JobStanding(has_ended=True)
            without_step = steps.seconds(self._position, now)
            since_dump = dumps.seconds((self._position, dumped), now)
            if self._keys.collect_stack_trace and since_dump >= self._keys.stack_trace_interval_seconds:
                self._dump(without_step)
                dumped += 1

            # The allowance is read first: work that ends in between counts as progress.
            allowance = max(self._activity().allowance, job.allowance)
            idle = progress.seconds((activity.advances(), job.advances), now)
            silence = first_host.seconds((job.beat, job.has_ended), now)
            if self._timeout < 0:
                continue
            if not job.has_ended and silence > _SILENCE_SECONDS:
                self._end(f"A host is dead or frozen.\nHost 0 has not answered for {silence:.0f} s.")
            elif not job.has_ended and job.silence > _SILENCE_SECONDS:
                self._end(f"A host is dead or frozen.\n{job.behind}")
            elif idle > allowance:
                self._end_hang(idle, job, silence)
                progress = _Unchanged()

    def _end_hang(self, idle: float, job: JobStanding, silence_of_first: float) -> None:
        lines = [f"The run hangs: nothing has advanced for {idle:.0f} s."]
        all_answer = job.has_ended or max(silence_of_first, job.silence) < 3 * BEAT_SECONDS
        if not job.has_ended and silence_of_first >= 3 * BEAT_SECONDS:
            lines.append(f"Host 0 has not answered for {silence_of_first:.0f} s.")
        elif job.behind:
            lines.append(job.behind)
        lines.append(f"This is host {hosts.place()[0]} ({hosts.name()}), which is {self._standing().place}.")
        if not self._may_exit:
            console.warn("\n".join([*lines, "Set step_timeout_seconds to have api.train end such a process."]))
            return
        lines.append("If it was only slow, raise step_timeout_seconds.")
        self._end("\n".join(lines), _SECONDS_FOR_SAVES if all_answer else 0)

    def _end(self, reason: str, seconds_for_saves: float = 0) -> None:
        """Exits from this thread, since the main one may be inside a collective that never returns."""
        began = time.monotonic()
        console.fail(f"{reason}\n{RESTART_ADVICE}")
        writing = threading.Thread(target=self.last_words, args=(" ".join(reason.splitlines()[:2]),), daemon=True)
        writing.start()
        writing.join(max(seconds_for_saves, _SECONDS_FOR_PEERS))
        if self._heartbeats:
            is_first = hosts.place()[0] == 0
            time.sleep(max(began + _SECONDS_FOR_PEERS - time.monotonic(), 0) + _SECONDS_FOR_PEERS * is_first)
        os._exit(RunFailure.exit_code)

    def _dump(self, idle_seconds: float) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = "".join(
            f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
            for ident, frame in sys._current_frames().items()
            if ident != threading.get_ident()
        )
        message = f"no step has ended on {hosts.name()} for {idle_seconds:.0f} s"
        if self._keys.stack_trace_to_cloud:
            console.structured("WARNING", message, event="stack_trace", stack_trace=stacks)
        else:
            console.warn(f"{message}. Its threads are here:\n{stacks}")


class _Unchanged:
    """Tells for how long a value has been the same."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = 0.0

    def seconds(self, value: object, now: float) -> float:
        if value != self._value:
            self._value = value
            self._since = now
        return now - self._since


def _line_of(thread: int) -> str:
    """Names the line that a thread is at, in our code or the user's. One inside a library would say little."""
    for frame, line in traceback.walk_stack(sys._current_frames().get(thread)):
        file = frame.f_code.co_filename
        is_library = file.startswith((os.path.dirname(os.__file__), "<")) or "site-packages" in file
        if file.startswith(_PACKAGE) or not is_library:
            return f", in {frame.f_code.co_name} ({os.path.basename(file)}:{line})"
    return ""
