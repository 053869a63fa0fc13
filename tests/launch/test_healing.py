"""Under a real Slurm, a run meets every kind of fault, and nobody touches it."""

import json
import os
import re
import signal

import numpy as np
import pytest

from tests import kit, xla_flags
from tests.launch.conftest import output_of, wait_until
from tests.training.test_rollback import write_corpus

pytestmark = [pytest.mark.peer, pytest.mark.exhaustive]
FAULTS = """
import os, pathlib, signal, time
import jax.numpy as jnp

HERE = pathlib.Path(__file__).parent

def once(name):
    is_first_time = not (HERE / name).exists()
    (HERE / name).touch()
    return is_first_time

def misbehave(event):
    node = os.environ.get("SLURMD_NODENAME")
    if (node, event.step) == ("node2", 12) and once("killed"):
        os.kill(os.getpid(), signal.SIGKILL)
    if (node, event.step) == ("node1", 18) and once("frozen"):
        os.kill(os.getpid(), signal.SIGSTOP)
    if node == "node2" and 20 <= event.step < 42:
        time.sleep(0.5)
    if (node, event.step) == ("node3", 68):
        (HERE / "pid").write_text(str(os.getpid()))
        (HERE / "pid").rename(HERE / "node3_fails")
        time.sleep(600)

def poisonous(output, batch):
    is_noise = (batch.targets > 60) & (batch.targets < 90)
    return output.cross_entropy * jnp.where(is_noise, 1e4, 1)

def register(plugin):
    plugin.add_callback(lambda keys: misbehave)
    plugin.set_objective(lambda keys: poisonous)
"""
WRONG_ON_NODE_1 = """
import os
from MaxText.parallel import health

def register(plugin):
    multiply = health._multiply
    if os.environ.get("SLURMD_NODENAME") == "node1":
        health._multiply = lambda *operands: multiply(*operands) + 1
"""


def launch(keys, nodes):
    options = [f"--nodes={nodes}", "--ntasks-per-node=1", "--time=30"]
    own = {"launch_backend": "slurm", "launch_options": options, "launch_compile": False}
    own["launch_env"] = [f"XLA_FLAGS={xla_flags.for_cpu(1)}"]
    return kit.finish(kit.start("launch", *kit.arguments(keys | own))).split()[-1]


def log_at_end(run, job):
    wait_until(lambda: not output_of("squeue", "--noheader"), 900)
    log = (run / f"slurm-{job}.log").read_text()
    assert "JobState=COMPLETED" in output_of("scontrol", "show", "job", job), log
    return log


def test_a_run_ends_with_the_losses_of_an_unbroken_one_that_skips_the_same_batches(tmp_path, slurm):
    write_corpus(tmp_path / "corpus.jsonl", noisy_steps=(45, 45))
    (tmp_path / "faults.py").write_text(FAULTS)
    keys = kit.run_keys(tmp_path, grain_train_files=tmp_path / "corpus.jsonl", plugins=tmp_path / "faults.py")
    keys |= {"per_device_batch_size": 2, "steps": 80, "checkpoint_period": 5, "enable_data_shuffling": False}
    # Nothing limits an update, so the one poisoned batch wrecks the weights.
    keys |= {"opt_type": "sgd", "learning_rate": 0.3, "gradient_clipping_threshold": 0}
    job = launch(keys | {"max_rollbacks": 2, "planned_devices": 4}, nodes="3-4")

    wait_until(lambda: (tmp_path / "node3_fails").exists() or not output_of("squeue", "--noheader"), 900)
    slurm["node3"].kill()
    os.kill(int((tmp_path / "node3_fails").read_text()), signal.SIGKILL)
    log = log_at_end(tmp_path / "run", job)

    assert "Host 1 (node1) has not answered" in log and "host 2 (node2) is a straggler" in log
    assert "loss spike at step 45" in log and "planned for 4 devices, and has 3" in log
    [rollback] = json.loads((tmp_path / "run/rollbacks.json").read_text())["rollbacks"]
    skips = [[rollback["first_step"], rollback["last_step"]]]
    assert skips[0][0] <= 45 <= skips[0][1]
    unbroken = kit.arguments(keys | {"run_name": "unbroken", "skip_batches": skips})
    for process in kit.start_hosts(4, "train", *unbroken):
        kit.finish(process)

    losses, expected = (kit.metric(tmp_path / name) for name in ("run", "unbroken"))
    on_three = int(re.findall(r"resuming at step (\d+)", log)[-1])
    assert [step for step, _ in losses] == list(range(80)) and skips[0][1] < on_three < 70
    np.testing.assert_array_equal(losses[:on_three], expected[:on_three])
    np.testing.assert_allclose(losses[on_three:], expected[on_three:], rtol=0, atol=1e-4)
    print(f"on three nodes from step {on_three}, within {np.abs(np.subtract(losses, expected))[on_three:].max():.1e}")


def test_a_node_that_fails_its_check_is_kept_out_of_the_next_attempt(tmp_path, slurm):
    (tmp_path / "wrong.py").write_text(WRONG_ON_NODE_1)
    job = launch(kit.run_keys(tmp_path, plugins=tmp_path / "wrong.py", per_device_batch_size=4), nodes="2")
    log = log_at_end(tmp_path / "run", job)
    assert log.count("Host 1 (node1) failed its check") == 2  # Each of the two hosts says it, in one attempt.
    assert {"ExcNodeList=node1", "Restarts=1"} <= set(output_of("scontrol", "show", "job", job).split())
    assert len(kit.metric(tmp_path / "run")) == 6
