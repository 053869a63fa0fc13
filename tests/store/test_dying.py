"""Exit codes that a scheduler can act on, and ends that say why."""

import re
import signal
from unittest import mock

import pytest

from MaxText import private
from MaxText.errors import LostPeer
from MaxText.parallel.hosts import noticing_lost_peers
from MaxText.training.loop import Loop
from tests import kit, mishaps
from tests.store.test_hosts import start, until


def test_the_second_divergence_at_one_step_is_not_restarted(run, capsys):
    def diverge(exit_code, first_index, **keys):
        with mishaps.with_nan_at(range(first_index, 99)):
            run.train(exit_code, steps=20, **keys)
        return capsys.readouterr()

    diverge(1, first_index=3)
    assert "diverged twice at step 12" in diverge(2, first_index=0).err
    assert "completed step" not in diverge(2, first_index=0).out
    assert "twice" not in diverge(1, first_index=0, adam_eps=1e-7).err


@pytest.mark.parametrize("error", [MemoryError(), kit.jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")])
def test_too_little_memory_gets_two_lines(run, capsys, error):
    with mock.patch.object(Loop, "_dispatch", side_effect=error):
        run.train(exit_code=1)
    assert re.fullmatch(r"error: There is too little memory.*\nLower the batch.*\n", capsys.readouterr().err)


@pytest.mark.slow
def test_a_closed_pipe_stops_the_run_with_a_save(run):
    process = kit.start("train", *kit.arguments(run.keys(steps=100_000, checkpoint_period=10**6)))
    until(process, "completed step: 3,")
    process.stdout.close()
    assert process.wait(120) == 1
    assert run.saved()[-1] == run.metric()[-1][0] >= 3
    assert "Nothing reads this run's output" in run.events("end")[0]["reason"]


def test_a_collective_that_has_lost_its_peer_gets_two_lines():
    lost = kit.jax.errors.JaxRuntimeError("UNKNOWN: Gloo all-reduce failed: Connection closed by peer")
    with (
        mock.patch.object(private, "coordinator_client"),
        pytest.raises(LostPeer, match=r"^Another host has died.*closed by peer\)\.\n.*resumes.*$") as caught,
        noticing_lost_peers(),
    ):
        raise lost
    assert caught.value.exit_code == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "fault"),
    [
        (0, signal.SIGKILL),
        pytest.param(1, signal.SIGKILL, marks=pytest.mark.exhaustive),
        pytest.param(0, signal.SIGSTOP, marks=pytest.mark.exhaustive),
        (1, signal.SIGSTOP),
    ],
)
def test_a_dead_or_frozen_peer_gets_our_message_and_exit_code_1(run, victim, fault):
    hosts = start(run, checkpoint_period_seconds=0.2)
    try:
        until(hosts[0], "completed step: 100,")
        hosts[victim].send_signal(fault)
        output = kit.finish(hosts[1 - victim], exit_code=1)
    finally:
        hosts[victim].kill()
    kit.finish(hosts[victim], -signal.SIGKILL)
    silence = re.search(rf"error: A host is dead or frozen.\nHost {victim} .*has not answered for (\d+) s", output)
    assert (silence and int(silence[1]) < 30) or (fault == signal.SIGKILL and "error: Another host has died" in output)
    assert "Traceback" not in output and "preemption notice" not in output
    assert run.saved()[-1] > 0  # The hosts have agreed on a save by the clock.


@pytest.mark.slow
def test_sigterm_ends_a_host_that_has_joined_but_does_not_train_yet():
    program = """
import os, signal, socket, sys
from MaxText.parallel import launchers
from tests import kit
with socket.create_server(("127.0.0.1", 0)) as free:
    alone = {"coordinator_address": f"127.0.0.1:{free.getsockname()[1]}", "num_processes": 1, "process_id": 0}
launchers.detect = lambda *_: launchers.Launcher("a TPU", alone)
launchers.join(kit.config().runtime, 1, may_exit=True)
os.kill(os.getpid(), signal.SIGTERM)
"""
    assert kit.subprocess.run([kit.sys.executable, "-c", program], cwd=kit.ROOT).returncode == -signal.SIGTERM
