"""Runs commands side by side, and times their step lines from outside.

A shared machine changes speed within seconds. So all commands are started, but only one runs at a time: after its turn
of a few steps it is suspended, and so is its clock.
"""

import contextlib
import dataclasses
import itertools
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

_WARM_UP_STEPS = 5  # The allocator takes a few steps to settle.
_SHARE_TO_START = 0.85  # Of the time until a deadline. A command that is slower must not use up the others' turns.


class Command(NamedTuple):
    """It runs in an empty folder, whose path replaces `{folder}`."""

    words: list[Any]
    variables: dict[str, str]


@dataclasses.dataclass
class Run:
    """What a command has printed and taken."""

    exit_code: int = 0
    output: str = ""
    seconds: float = 0.0
    step_ends: list[float] = dataclasses.field(default_factory=list)  # Seconds after the command started.
    peak_gib: float = 0.0  # Of host memory.

    @property
    def step_seconds(self) -> float:
        """The median. The last line of a trainer that logs one step late comes early, so it is left out."""
        return statistics.median(b - a for a, b in itertools.pairwise(self.step_ends[_WARM_UP_STEPS - 1 : -1]))

    @property
    def last_loss(self) -> float:
        return float(re.findall(r"completed step:.* loss: (\S+)", self.output)[-1].rstrip(","))

    @property
    def eval_loss(self) -> float:
        return float(re.findall(r"eval after step \d+: loss: ([\d.]+)", self.output)[-1])


def side_by_side(commands: Mapping[str, Command], steps_per_turn: int = 0) -> dict[str, Run]:
    """With 0 steps per turn, each command runs to its end before the next starts."""
    runs = {name: Run() for name in commands}
    with contextlib.ExitStack() as stack:
        turns = [
            stack.enter_context(contextlib.closing(_turns(command, steps_per_turn, runs[name])))
            for name, command in commands.items()
        ]
        for _ in itertools.zip_longest(*turns):
            _exit_if_any_failed(runs)
    _exit_if_any_failed(runs)
    return runs


def started_together(commands: Mapping[str, Command], deadline: float) -> Iterator[tuple[str, Run]]:
    """Lets all compile and warm up at once, then runs each alone, and yields it when it has ended.

    A command that is not done by the `deadline`, in `time.monotonic`, is killed. None that fails stops the others.
    """
    runs = {name: Run() for name in commands}
    now = time.monotonic()
    start_by = now + _SHARE_TO_START * (deadline - now) if len(commands) > 1 else deadline
    with contextlib.ExitStack() as stack:
        turns = {}
        for name, command in commands.items():
            deadlines = itertools.chain([start_by], itertools.repeat(deadline))
            own_turns = _turns(command, _WARM_UP_STEPS, runs[name], deadlines)
            turns[name] = stack.enter_context(contextlib.closing(own_turns))
        with ThreadPoolExecutor(len(turns)) as pool:
            list(pool.map(lambda own_turns: next(own_turns, None), turns.values()))
        for name, own_turns in turns.items():
            for _ in own_turns:
                pass
            yield name, runs[name]


def _exit_if_any_failed(runs: Mapping[str, Run]) -> None:
    for name, run in runs.items():
        if run.exit_code:
            sys.exit("\n".join([f"{name} failed:", *run.output.splitlines()[-30:]]))


def _turns(command: Command, steps_per_turn: int, run: Run, deadlines: Iterator[float] | None = None) -> Iterator[None]:
    """Fills in `run`, and yields whenever the command is suspended. Each turn has the next of the `deadlines`."""
    with tempfile.TemporaryDirectory() as folder:
        words = [str(word).replace("{folder}", folder) for word in command.words]
        variables = os.environ | {name: value.replace("{folder}", folder) for name, value in command.variables.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started = time.perf_counter()
        process = subprocess.Popen(words, cwd=folder, env=variables, start_new_session=True, **pipes)
        try:
            while True:
                with _killed_at(next(deadlines), process) if deadlines else contextlib.nullcontext():
                    has_ended = _read_turn(process, steps_per_turn, run, started)
                if has_ended:
                    break
                os.killpg(process.pid, signal.SIGSTOP)
                suspended = time.perf_counter()
                yield
                started += time.perf_counter() - suspended
                os.killpg(process.pid, signal.SIGCONT)
        except BaseException:  # A suspended process would stay for ever.
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
        _, status, usage = os.wait4(process.pid, 0)
        run.exit_code = os.waitstatus_to_exitcode(status)
        run.seconds = time.perf_counter() - started
        run.peak_gib = usage.ru_maxrss / 2**20


def _read_turn(process: subprocess.Popen[str], steps: int, run: Run, started: float) -> bool:
    """Reads the lines of so many steps. Returns whether the output has ended instead."""
    for line in process.stdout:
        run.output += line
        if "completed step:" in line:
            run.step_ends.append(time.perf_counter() - started)
            if steps and len(run.step_ends) % steps == 0:
                return False
    return True


@contextlib.contextmanager
def _killed_at(deadline: float, process: subprocess.Popen[str]) -> Iterator[None]:
    timer = threading.Timer(deadline - time.monotonic(), os.killpg, (process.pid, signal.SIGKILL))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
