import sys

import psutil
import pytest

from benchmarks.timing import Command, side_by_side

# Each step notes who ran, and then waits for its next turn.
STEPS = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
for step in range(int(sys.argv[3])):
    with open(sys.argv[1], "a") as order:
        order.write(sys.argv[2])
    print("completed step:", step, flush=True)
    if not signal.sigtimedwait([signal.SIGCONT], 60):
        sys.exit("never continued")
"""


def train_step(order, name, steps):
    return Command([sys.executable, "-c", STEPS, order, name, steps], {})


def test_commands_take_turns_until_each_ends(tmp_path):
    order = tmp_path / "order"
    runs = side_by_side({"a": train_step(order, "a", 2), "b": train_step(order, "b", 4)}, steps_per_turn=1)
    assert order.read_text() == "ababbb"
    assert [len(run.step_ends) for run in runs.values()] == [2, 4]


def test_a_failure_is_shown_and_leaves_no_suspended_process(tmp_path):
    before = set(psutil.Process().children())
    failing = Command([sys.executable, "-c", "raise SystemExit('out of ' + 'thread')"], {})
    with pytest.raises(SystemExit, match="out of thread"):
        side_by_side({"a": train_step(tmp_path / "order", "a", 2), "b": failing}, steps_per_turn=1)
    assert set(psutil.Process().children()) <= before
