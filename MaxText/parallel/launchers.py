"""Joins the other processes of a job, but only when a launcher is evident."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from MaxText import console, private
from MaxText.errors import RESTART_ADVICE, Refusal, RunFailure
from MaxText.pyconfig.sections.cluster import RuntimeKeys

_CPU_PORT = 1234
_JAX_HEARTBEAT_SECONDS = 100
# JAX takes a suspended job for a dead one, and aborts it. Where our own heartbeats watch the hosts, it need not.
_WATCHED_HEARTBEAT_SECONDS = 7 * 24 * 3600
_MPI_PORTS = range(2**16 - 2**12, 2**16)
# The variables with the number of processes, and with this one's rank.
_MPI_VARIABLES = {"Open MPI": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"), "MPI": ("PMI_SIZE", "PMI_RANK")}


class Launcher(NamedTuple):
    """What started the processes of a job, and how they find each other."""

    name: str
    arguments: dict[str, Any]  # For `jax.distributed.initialize`, which detects what is left out.


def detect(hardware: str, variables: Mapping[str, str], tpu_chips: int) -> Launcher | None:
    def number(name: str, default: str = "") -> int:
        if not (text := variables.get(name, default)).isdigit():
            raise Refusal(
                f"The launcher's variables are incomplete: {name} is {text or 'not set'}. Set it to a number."
            )
        return int(text)

    def explicit(name: str, address: str, count: int, rank: int) -> Launcher | None:
        if rank >= count:
            raise Refusal(f"{name} give this process rank {rank} among {count}. Ranks count from 0.")
        arguments = {"coordinator_address": address, "num_processes": count, "process_id": rank}
        # JAX's detection would give a task just one GPU. `gpu_shares` deals them out.
        return Launcher(name, arguments | {"cluster_detection_method": "deactivate"}) if count > 1 else None

    host = variables.get("JAX_COORDINATOR_IP") or variables.get("JAX_COORDINATOR_ADDRESS")
    if host and ("NNODES" in variables or "JAX_COORDINATOR_IP" in variables):
        address = host if ":" in host else f"{host}:{number('JAX_COORDINATOR_PORT')}"
        return explicit("NNODES and NODE_RANK", address, number("NNODES"), number("NODE_RANK"))
    if host and "JAX_PROCESS_COUNT" in variables:
        rank = number("JOB_INDEX", "0") * number("PROCESSES_IN_JOB", "1") + number("JOB_COMPLETION_INDEX")
        address = host if ":" in host else f"{host}:{_CPU_PORT}"
        return explicit("JAX_PROCESS_COUNT and JOB_COMPLETION_INDEX", address, number("JAX_PROCESS_COUNT"), rank)
    if tpu_chips and hardware in ("auto", "tpu"):
        return Launcher("the TPU pod", {})
    # A batch script sees SLURM_NTASKS too; only srun starts a step with several tasks. mpirun may run inside either.
    for name, (count_variable, rank_variable) in _MPI_VARIABLES.items():
        if number(count_variable, "1") > 1 and (name == "Open MPI" or "SLURM_STEP_NUM_TASKS" not in variables):
            address = _with_port(host, variables) if host else _mpirun_address(name, variables)
            return explicit(name, address, number(count_variable), number(rank_variable))
    # With local_device_ids, JAX does not give each task just one GPU.
    if number("SLURM_STEP_NUM_TASKS", "1") > 1:
        return Launcher("Slurm", {"num_processes": number("SLURM_STEP_NUM_TASKS"), "local_device_ids": []})
    if hardware == "gpu_multiprocess":
        return Launcher("hardware=gpu_multiprocess", {"local_device_ids": []})
    return None


def _mpirun_address(name: str, variables: Mapping[str, str]) -> str:
    """Returns a place on mpirun's own host, where the first rank usually runs. The port follows from the job."""
    if found := re.match(r"(\d+)\.\d+;.*?tcp://([^,:]+)", variables.get("OMPI_MCA_orte_hnp_uri", "")):  # Version 4.
        host, job = found[2], int(found[1]) >> 16
    elif found := re.fullmatch(r"prterun-(.+)-(\d+)@\d+", variables.get("PMIX_NAMESPACE", "")):  # Version 5.
        host, job = found[1], int(found[2])
    else:
        raise Refusal(f"{name} does not tell where its first rank runs. Pass JAX_COORDINATOR_ADDRESS=HOST:PORT to all.")
    return _with_port(host, variables, _MPI_PORTS[job % len(_MPI_PORTS)])


def _with_port(host: str, variables: Mapping[str, str], port: int = _CPU_PORT) -> str:
    return host if ":" in host else f"{host}:{variables.get('JAX_COORDINATOR_PORT', port)}"


def join(keys: RuntimeKeys, tpu_chips: int, may_exit: bool, is_watched: bool = False) -> None:
    """Waits for the other processes. If they do not come, it ends this one with a message, where it `may_exit`."""
    if keys.skip_jax_distributed_system:
        _warn_of_copies(keys.hardware)
        return
    if jax.distributed.is_initialized() or not (launcher := detect(keys.hardware, os.environ, tpu_chips)):
        return
    patience = keys.jax_distributed_initialization_timeout
    arguments = launcher.arguments
    if (address := arguments.get("coordinator_address", "")).startswith(("127.", "localhost:")):
        arguments["coordinator_bind_address"] = address

    is_ours_alone = is_watched and may_exit
    arguments["heartbeat_timeout_seconds"] = _WATCHED_HEARTBEAT_SECONDS if is_ours_alone else _JAX_HEARTBEAT_SECONDS

    def give_up() -> None:
        # JAX's own time-out would abort the process with a page of native stack.
        console.fail(
            f"after {patience} s, {socket.gethostname()} has not met all the processes that {launcher.name} "
            f"announced{f' at {address}' if address else ''}.\nCheck that each one started and can reach the first, "
            "or raise jax_distributed_initialization_timeout."
        )
        os._exit(1)

    timer = threading.Timer(patience, give_up)
    if may_exit:
        timer.start()
    try:
        with _without_preemption_service():
            jax.distributed.initialize(**arguments, initialization_timeout=patience + 60 if may_exit else patience)
    except ValueError as error:
        raise Refusal(
            f"The other processes cannot be found through {launcher.name}: {error}\n"
            "Start under srun or mpirun, or set skip_jax_distributed_system=true."
        ) from None
    finally:
        timer.cancel()
    if may_exit and private.coordinator_place()[0]:
        ctypes.CDLL(None).signal(signal.SIGABRT, _explain_abort)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _explain_abort(_: int) -> None:
    """JAX aborts as soon as the first host closes its connection, and takes no callback that could prevent that.

    Python's own handlers run too late for an abort, so this is one of C's. Any other abort goes on when it returns.
    """
    host, _colon, port = private.coordinator_address().rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except OSError:
        console.fail(f"Another host has died or cannot be reached: host 0 has closed its connection.\n{RESTART_ADVICE}")
        os._exit(RunFailure.exit_code)


def _warn_of_copies(hardware: str) -> None:
    with contextlib.suppress(Refusal):
        launcher = detect(hardware, os.environ, tpu_chips=0)
        if launcher and "num_processes" in launcher.arguments:
            console.warn_once(
                f"{launcher.arguments['num_processes']} processes were started through {launcher.name}, but with "
                "skip_jax_distributed_system=true each works by itself."
            )


@contextlib.contextmanager
def _without_preemption_service() -> Iterator[None]:
    """JAX's service would take over SIGTERM and only note it, and nothing here reads that note."""
    before = jax.config.values["jax_enable_preemption_service"]
    jax.config.update("jax_enable_preemption_service", False)
    try:
        yield
    finally:
        jax.config.update("jax_enable_preemption_service", before)
