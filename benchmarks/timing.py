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
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_WARM_UP_STEPS = 5  # The allocator takes a few steps to settle.


class Command(NamedTuple):
    """It runs in an empty folder, whose path replaces `{folder}`."""

    words: list[Any]
    variables: dict[str, str]


@dataclasses.dataclass
class Run:
    output: str = ""
    seconds: float = 0.0
    step_ends: list[float] = dataclasses.field(default_factory=list)  # Seconds after the command started.
    peak_gib: float = 0.0  # Of host memory.

    @property
    def step_seconds(self) -> float:
        """The median. The last line of a trainer that logs one step late comes early, so it is left out."""
        return statistics.median(b - a for a, b in itertools.pairwise(self.step_ends[_WARM_UP_STEPS - 1 : -1]))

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
            pass
    return runs


def _turns(command: Command, steps_per_turn: int, run: Run) -> Iterator[None]:
    """Fills in `run`, and yields whenever the command is suspended."""
    with tempfile.TemporaryDirectory() as folder:
        words = [str(word).replace("{folder}", folder) for word in command.words]
        variables = os.environ | {name: value.replace("{folder}", folder) for name, value in command.variables.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started, lines = time.perf_counter(), []
        process = subprocess.Popen(words, cwd=folder, env=variables, start_new_session=True, **pipes)
        try:
            for line in process.stdout:
                lines.append(line)
                if "completed step:" not in line:
                    continue
                run.step_ends.append(time.perf_counter() - started)
                if steps_per_turn and len(run.step_ends) % steps_per_turn == 0:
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
        run.output, run.seconds, run.peak_gib = "".join(lines), time.perf_counter() - started, usage.ru_maxrss / 2**20
        if status:
            sys.exit(f"{' '.join(words)} failed:\n{''.join(lines[-30:])}")
