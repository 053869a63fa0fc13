import sys
import time

import psutil
import pytest

from benchmarks.timing import Command, side_by_side, started_together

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


def test_a_command_that_fails_or_hangs_does_not_cost_the_others_their_results():
    programs = {
        "hangs": "import time; time.sleep(600)",
        "fails": "raise SystemExit(3)",
        "trains": "for step in range(12): print('completed step:', step, flush=True)",
    }
    commands = {name: Command([sys.executable, "-S", "-c", text], {}) for name, text in programs.items()}
    runs = dict(started_together(commands, time.monotonic() + 6))
    assert {name: run.exit_code for name, run in runs.items()} == {"hangs": -9, "fails": 3, "trains": 0}
    assert len(runs["trains"].step_ends) == 12
