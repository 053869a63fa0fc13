"""A real Slurm and a real mpirun, on loopback."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import kit, xla_flags
from tests.launch.conftest import output_of, wait_until

pytestmark = pytest.mark.peer
SLOW_WHILE_HELD = """
import pathlib, time

def register(plugin):
    plugin.add_callback(lambda keys: lambda event: time.sleep(pathlib.Path(__file__).with_name("held").exists()))
"""


def keys_of(folder, **keys):
    kit.write_corpus(folder / "corpus.jsonl")
    return kit.run_keys(folder, grain_train_files=folder / "corpus.jsonl", per_device_batch_size=4) | keys


def unbroken_losses(keys):
    for process in kit.start_hosts(2, "train", *kit.arguments(keys | {"run_name": "unbroken"})):
        kit.finish(process)
    return kit.metric(f"{keys['base_output_directory']}/unbroken")


def launch(keys):
    options = ["--nodelist=node0", "--nodes=1", "--ntasks=2", "--time=30"]
    own = {"launch_backend": "slurm", "launch_options": options, "launch_compile": False}
    return kit.finish(kit.start("launch", *kit.arguments(keys | own))).split()[-1]


def test_a_slurm_job_is_preempted_and_warned_and_ends_with_the_unbroken_losses(tmp_path, slurm):
    (tmp_path / "slow.py").write_text(SLOW_WHILE_HELD)
    (tmp_path / "held").touch()
    keys = keys_of(tmp_path, steps=60, run_name="it's 100%", plugins=tmp_path / "slow.py")
    job = launch(keys)
    log = tmp_path / keys["run_name"] / f"slurm-{job}.log"

    def wait_for_steps(after):
        wait_until(lambda: log.exists() and "completed step" in log.read_text().partition(after)[2])

    wait_for_steps("devices: 2 x")
    subprocess.run(
        ["sbatch", "--partition=urgent", "--nodelist=node0", "--ntasks=2", "--output=/dev/null", "--wrap=true"],
        check=True,
    )
    wait_for_steps("resuming at step")
    subprocess.run(["scancel", "--signal=TERM", job], check=True)  # As the warning before the time limit.
    wait_until(lambda: log.read_text().count("Stopped after") == 2)
    wait_for_steps(log.read_text().split("Stopped after")[2].splitlines()[0])
    (tmp_path / "held").unlink()
    wait_until(lambda: not output_of("squeue", "--noheader"))

    assert "PREEMPTION" in log.read_text() and "JobState=COMPLETED" in output_of("scontrol", "show", "job", job)
    assert kit.metric(log.parent) == unbroken_losses(keys)

    refused = launch(keys | {"base_emb_dim": 64})
    wait_until(lambda: not output_of("squeue", "--noheader"))
    assert {"Restarts=0", "ExitCode=2:0"} <= set(output_of("scontrol", "show", "job", refused).split())


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_two_ranks_of_mpirun_train(tmp_path):
    keys = keys_of(tmp_path)
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable, "-m", "MaxText", "train"]
    variables = os.environ | {"XLA_FLAGS": xla_flags.for_cpu(1), "OMPI_MCA_oob_tcp_if_include": "lo"}
    result = subprocess.run(
        [*command, *kit.arguments(keys)], cwd=kit.ROOT, env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0 and "devices: 2 x" in result.stdout, result.stderr
    assert kit.metric(tmp_path / "run") == unbroken_losses(keys)
