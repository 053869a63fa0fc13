"""A real Slurm on loopback, with four nodes."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import pytest

CONFIGURATION = """\
ClusterName=loom
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdTimeout=20
KillWait=10
{nodes}
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    """Yields each node's daemon, by its name. Jobs find their first task on loopback, as the names are in no DNS."""
    if not shutil.which("slurmctld") or os.geteuid():
        pytest.skip("needs root, and Debian's slurmctld, slurmd and munge")
    folder = tmp_path_factory.mktemp("slurm")  # Under a test's own folder, the sockets' paths would be too long.
    port, coordinator, *node_ports = free_ports(6)
    host = socket.gethostname().partition(".")[0]
    nodes = {f"node{index}": own for index, own in enumerate(node_ports)}
    lines = [f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={own} CPUs=2" for name, own in nodes.items()]
    (folder / "slurm.conf").write_text(
        CONFIGURATION.format(host=host, port=port, folder=folder, nodes="\n".join(lines))
    )
    (folder / "munge.key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", f"127.0.0.1:{coordinator}")
    munge = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
    commands = {
        "munged": ["munged", "--foreground", "--force", *(f"--{key}={folder / name}" for key, name in munge.items())],
        "slurmctld": ["slurmctld", "-D"],
        **{name: ["slurmd", "-D", "-N", name] for name in nodes},
    }
    daemons = {}
    with contextlib.ExitStack() as stack:
        for name, command in commands.items():
            log = stack.enter_context(open(folder / f"{name}.log", "w"))
            daemons[name] = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemons[name].terminate)
            wait_until((folder / "munge.socket").exists, 30)
        wait_until(lambda: output_of("sinfo", "--noheader", "--partition=usual", "--format=%D %t") == "4 idle", 60)
        yield daemons
        subprocess.run(["scancel", "--user=root"], check=True)
