"""A real Slurm and a real mpirun, on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from tests import kit, xla_flags

pytestmark = pytest.mark.peer
CONFIGURATION = """\
ClusterName=loom
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
SLOW_WHILE_HELD = """
import pathlib, time

def register(plugin):
    plugin.add_callback(lambda keys: lambda event: time.sleep(pathlib.Path(__file__).with_name("held").exists()))
"""


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    if not shutil.which("slurmctld") or os.geteuid():
        pytest.skip("needs root, and Debian's slurmctld, slurmd and munge")
    folder = tmp_path / "slurm"
    folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [free.getsockname()[1] for free in (first, second)]
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    munge = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
    commands = [
        ["munged", "--foreground", "--force", *(f"--{option}={folder / name}" for option, name in munge.items())],
        ["slurmctld", "-D"],
        ["slurmd", "-D"],
    ]
    with contextlib.ExitStack() as stack:
        for command in commands:
            log = stack.enter_context(open(folder / f"{command[0]}.log", "w"))
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            wait_until((folder / "munge.socket").exists, 30)
        wait_until(lambda: "idle" in output_of("sinfo", "--noheader"), 60)
        yield
        subprocess.run(["scancel", "--user=root"], check=True)


def keys_of(folder, **keys):
    kit.write_corpus(folder / "corpus.jsonl")
    return kit.run_keys(folder, grain_train_files=folder / "corpus.jsonl", per_device_batch_size=4) | keys


def unbroken_losses(keys):
    for process in kit.start_hosts(2, "train", *kit.arguments(keys | {"run_name": "unbroken"})):
        kit.finish(process)
    return kit.metric(f"{keys['base_output_directory']}/unbroken")


def launch(keys):
    options = ["--nodes=1", "--ntasks=2", "--time=30"]
    own = {"launch_backend": "slurm", "launch_options": options, "launch_compile": False}
    return kit.finish(kit.start("launch", *kit.arguments(keys | own))).split()[-1]


def test_a_slurm_job_is_preempted_and_warned_and_ends_with_the_unbroken_losses(tmp_path, slurm):
    (tmp_path / "slow.py").write_text(SLOW_WHILE_HELD)
    (tmp_path / "held").touch()
    keys = keys_of(tmp_path, steps=60, run_name="it's 100%", plugins=tmp_path / "slow.py")
    job = launch(keys)
    log = tmp_path / keys["run_name"] / f"slurm-{job}.log"

    def wait_for_steps(after):
        def has_them():
            if output_of("squeue", "--noheader", f"--jobs={job}", "--format=%T") == "PENDING":
                # A requeued job would wait two minutes. One that starts in the second of its requeue is killed,
                # as Slurm takes its new credential for the revoked one.
                time.sleep(3)
                subprocess.run(["scontrol", "update", f"job={job}", "StartTime=now"], capture_output=True)
            return log.exists() and "completed step" in log.read_text().partition(after)[2]

        wait_until(has_them)

    wait_for_steps("devices: 2 x")
    subprocess.run(["sbatch", "--partition=urgent", "--ntasks=2", "--output=/dev/null", "--wrap=true"], check=True)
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
