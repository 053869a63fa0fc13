"""A run that hangs is ended, and on request dumps its stacks. One that is only slow goes on."""

import json
import queue
import re
import signal
import sys
import time

import pytest

from MaxText import activity
from MaxText.data.corpus.cache import TokenCache
from MaxText.evaluation.losses import LossEvaluator
from MaxText.store.checkpoints import CheckpointFolder
from MaxText.telemetry import watchdog
from MaxText.telemetry.watchdog import Watchdog
from tests import kit, mishaps
from tests.store.test_hosts import until

HANG_AT_STEP_400 = """
import time

def hang(event):
    if event.step == 400:
        time.sleep(600)

def register(plugin):
    plugin.add_callback(lambda keys: hang)
"""


@pytest.mark.parametrize("as_json", [False, True])
def test_a_hang_dumps_the_stacks(run, capsys, as_json):
    output = []

    def hang_here():
        deadline = time.monotonic() + 60
        while "hang_here" not in "".join(output) and time.monotonic() < deadline:
            time.sleep(0.3)
            captured = capsys.readouterr()
            output.append(captured.out if as_json else captured.err)

    with mishaps.after_step(2, hang_here):
        run.train(collect_stack_trace=True, stack_trace_interval_seconds=1, stack_trace_to_cloud=as_json)
    dump = output[-1]
    if as_json:
        entry = json.loads(dump.splitlines()[-1])
        assert entry["severity"] == "WARNING"
        dump = entry["message"] + entry["stack_trace"]
    assert "no step has ended" in dump and "Thread MainThread" in dump and "in hang_here" in dump


@pytest.fixture
def exits(monkeypatch):
    """The codes with which the watchdog would have ended the process."""
    codes = queue.Queue()

    def leave(code):
        codes.put(code)
        sys.exit()

    monkeypatch.setattr(watchdog.os, "_exit", leave)
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", 0.05)
    return codes


ends_a_thread = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


@ends_a_thread
def test_a_hang_ends_the_job_after_its_metrics_are_written(run, capsys, exits):
    seen = {}

    def hang_here(event):
        if event.step == 3:
            seen.update(code=exits.get(timeout=60), steps=run.metric(), end=run.events("end")[0])

    run.through_api(callbacks=[hang_here], step_timeout_seconds=1, checkpoint_period=100)
    assert seen["code"] == 1 and len(seen["steps"]) == 4
    assert seen["end"]["outcome"] == "failed" and "The run hangs" in seen["end"]["reason"]
    assert re.search(r"error: The run hangs.*\nThis is host 0 .* after step 3, in hang_here", capsys.readouterr().err)


def test_the_default_limit_follows_the_measured_step():
    watching = Watchdog(kit.config().telemetry, timeout=0)

    def limit_after(seconds):
        for step in range(40):
            watching.step_ended(step, seconds)
        return watching._standing().allowance

    with activity.doing(activity.TRAINING):
        assert watching._standing().allowance == 3600
        assert (limit_after(0.1), limit_after(90)) == (300, 900)
        with activity.doing(activity.COMPILING):
            assert limit_after(0.1) == 4 * 3600


@ends_a_thread
@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (kit.jax.stages.Lowered, "compile"),
        (CheckpointFolder, "write"),
        (LossEvaluator, "__call__"),
        (TokenCache, "open"),
    ],
)
def test_slow_work_beside_the_steps_is_no_hang(run, exits, monkeypatch, owner, name):
    original = getattr(owner, name)
    calls = []

    def slowly(*arguments, **keywords):
        calls.append(name)
        time.sleep(3)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, slowly)
    keys = {"eval_interval": 4, "grain_eval_files": str(run.corpus), "eval_steps": 1, "checkpoint_period": 4}
    kit.train(run.folder, **run.keys(step_timeout_seconds=2, **keys))
    assert calls and exits.empty()


@pytest.mark.slow
def test_a_suspend_is_no_hang_but_a_hang_is_exit_code_1(run):
    (run.folder / "hang.py").write_text(HANG_AT_STEP_400)
    keys = run.keys(steps=500, checkpoint_period=200, step_timeout_seconds=3, plugins=run.folder / "hang.py")
    process = kit.start("train", *kit.arguments(keys))
    until(process, "completed step: 3,")
    process.send_signal(signal.SIGSTOP)
    time.sleep(6)
    process.send_signal(signal.SIGCONT)
    output = kit.finish(process, exit_code=1)
    assert "after step 400, in hang (hang.py:6)" in output and "Traceback" not in output
    assert run.saved() == [0, 200] and run.metric()[-1][0] == 400
