"""Faults that reach only one of two processes."""

import re
import shutil
import signal

import pytest

from tests import kit, mishaps

pytestmark = pytest.mark.slow


def start(run, **keys):
    usual = {"per_device_batch_size": 4, "ici_data_parallelism": 2, "steps": 100_000, "checkpoint_period": 10**6}
    return kit.start_hosts(2, "train", *kit.arguments(run.keys(**usual | keys)))


def until(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return "".join(lines)
    pytest.fail("".join(lines))


def test_a_signal_to_either_host_saves_one_step_on_all_and_local_checkpoints_need_all(run):
    disk = run.folder / "disk"
    keys = {"enable_emergency_checkpoint": True, "local_checkpoint_directory": disk, "local_checkpoint_period": 10}

    def stop(hosts, host, number, exit_code):
        output = until(hosts[0], "completed step")
        for _ in range(15):
            output += until(hosts[0], "completed step")
        hosts[host].send_signal(number)
        output += "".join(kit.finish(process, exit_code) for process in hosts)
        steps = [step for step, _ in run.metric()]
        assert steps == list(range(run.saved()[-1] + 1))
        assert mishaps.arrays(run.checkpoint(steps[-1]))["step"] == len(steps)
        shutil.rmtree(run.checkpoint(steps[-1]))  # As if the host had died before it could save.
        return output, run.metric()

    _, first = stop(start(run, **keys), 1, signal.SIGTERM, 143)
    output, second = stop(start(run, **keys), 0, signal.SIGINT, 130)
    assert f"from {disk}" in output
    shutil.rmtree(disk / "run" / "host_1")
    output, third = stop(start(run, enable_single_replica_ckpt_restoring=True, **keys), 1, signal.SIGINT, 130)
    assert "another host lacks it" in output and "resuming at step 1," in output and "one replica has read it" in output
    assert first[:16] == second[:16] == third[:16]


def test_a_failure_on_one_host_ends_both_saved(run):
    disk = run.folder / "disk"
    keys = {"enable_emergency_checkpoint": True, "local_checkpoint_directory": disk, "local_checkpoint_period": 10}
    (disk / "run").mkdir(parents=True)
    (disk / "run" / "host_1").write_text("in the way")
    for process in start(run, **keys):
        assert re.search(r"error: .*could not be written: .*Not a directory", kit.finish(process, 1))
    assert run.saved() == [0, run.metric()[-1][0]]
