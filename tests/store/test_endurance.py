"""Runs that are killed many times, or that go on for long."""

import gc
import subprocess
import sys
import threading
from unittest import mock

import psutil
import pytest

from MaxText.telemetry.recorder import Recorder
from tests import kit


@pytest.mark.parametrize("kills", [8, 50])
@pytest.mark.exhaustive
def test_a_run_that_is_killed_again_and_again_equals_the_unbroken_one(tmp_path, kills):
    command = [sys.executable, "-m", "tests.chaos", tmp_path, f"--kills={kills}"]
    result = subprocess.run(command, cwd=kit.ROOT, text=True, capture_output=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(": equal") == 2


@pytest.mark.exhaustive
def test_memory_and_open_files_stay_flat(run, capfd):
    process = psutil.Process()
    samples = []
    record = Recorder.step

    def step(self, step, *rest):
        record(self, step, *rest)
        if step % 1000 == 950:
            samples.append(
                (process.memory_info().rss / 2**20, process.num_fds(), threading.active_count(), len(gc.get_objects()))
            )

    keys = {"steps": 20_000, "checkpoint_period": 200, "max_num_checkpoints_to_keep": 2, "enable_tensorboard": True}
    with mock.patch.object(Recorder, "step", step):
        run.train(grain_eval_files=str(run.corpus), eval_interval=200, eval_steps=2, **keys)
    with capfd.disabled():
        print("\nMiB, files, threads, objects:", *(tuple(map(round, sample)) for sample in samples), sep="\n")
    # The least of five samples, since a save that is under way holds more.
    early, late = (list(map(min, zip(*part, strict=True))) for part in (samples[3:8], samples[-5:]))
    assert late[0] - early[0] < 8 and late[1] <= early[1] and late[2] <= early[2] and late[3] - early[3] < 6000
