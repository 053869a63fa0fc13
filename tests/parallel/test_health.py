"""Sick hosts are named: by the check at start-up, as stragglers, and as the one that a hung job waits for."""

import re
from unittest import mock

import jax
import numpy as np
import pytest

from MaxText.errors import RunFailure
from MaxText.parallel import health
from MaxText.parallel.health import Checked
from MaxText.parallel.heartbeats import Standing, who_is_behind
from tests import kit, mishaps
from tests.training.test_rollback import IN_ORDER, write_corpus

SLOW_AND_THEN_HUNG = """
import os, time

def stall(event):
    if os.environ["JOB_COMPLETION_INDEX"] == "1":
        time.sleep(600 if event.step == 75 else 0.3 * (event.step < 22))

def register(plugin):
    plugin.add_callback(lambda keys: stall)
"""


def test_one_wrong_value_of_a_matmul_is_found(tmp_path, monkeypatch):
    assert health._check_matmul(jax.devices()[:2]).faults == []
    assert health._sums_rightly(jax.devices())

    multiply = health._multiply
    with mock.patch.object(health, "_multiply", lambda *operands: multiply(*operands).at[7, 200].add(1)):
        sick = health._check_matmul(jax.devices()[:1])._replace(name="node7")
    (tmp_path / "failed").touch()
    monkeypatch.setenv(health.FAILED_NODES_FILE, str(tmp_path / "failed"))
    with pytest.raises(RunFailure, match=r"^Host 1 \(node7\) failed its check: a matmul on .* wrong result"):
        health.judge([Checked("node6", [], 1.0), sick])
    assert (tmp_path / "failed").read_text() == "node7"


def test_a_slow_host_gets_a_warning(capsys):
    health.judge([Checked("a", [], 700), Checked("b", [], 300), Checked("c", [], 650)])
    assert re.fullmatch(
        r"warning: host 1 \(b\) multiplies matrices at 300 TFLOP/s.* 650\..*\n", capsys.readouterr().err
    )


def test_a_silent_host_is_named_before_one_that_is_behind():
    standings = [Standing(name, 0, position, 1, f"at {name}") for name, position in (("a", 9), ("b", 8), ("c", 9))]
    assert who_is_behind(standings, [0, 0, 0]) == "Host 1 (b) is behind the others. It is at b."
    assert who_is_behind(standings, [0, 0, 7]) == "Host 2 (c) has not answered for 7 s. It was at c."
    assert who_is_behind(standings[::2], [0, 0]).startswith("No host is behind")


@pytest.mark.slow
def test_two_hosts_name_a_straggler_roll_back_and_end_a_hang_inside_a_collective(tmp_path):
    write_corpus(tmp_path / "corpus.jsonl", noisy_steps=(45, 54))
    (tmp_path / "stall.py").write_text(SLOW_AND_THEN_HUNG)
    run = mishaps.Run(tmp_path, tmp_path / "corpus.jsonl")
    keys = IN_ORDER | {"steps": 80, "max_rollbacks": 1, "step_timeout_seconds": 8, "per_device_batch_size": 4}
    hosts = kit.start_hosts(2, "train", *kit.arguments(run.keys(plugins=tmp_path / "stall.py", **keys)))
    outputs = [kit.finish(process, exit_code=1) for process in hosts]

    assert re.search(r"warning: host 1 \(.*\) is a straggler", outputs[0])
    lags = [
        np.mean([lag for step, lag in run.metric(f"perf/lag_seconds/host_00{host}") if 5 < step < 22])
        for host in (0, 1)
    ]
    assert lags[1] > lags[0] and run.metric("perf/input_wait_seconds/host_001")
    assert [step for step, skipped in run.metric("learning/skipped") if skipped] == list(range(43, 55))
    for output in outputs:
        assert re.search(
            r"The run hangs.*\nHost 1 .* is behind the others. .* after step 75, in stall \(stall.py", output
        )
    assert run.metric()[-1][0] >= 75 and "hangs" in run.events("end")[-1]["reason"]
