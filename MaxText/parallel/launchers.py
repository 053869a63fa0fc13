"""Joins the other processes of a job, but only when a launcher is evident."""

import os
import socket
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from MaxText.errors import Refusal
from MaxText.pyconfig.sections.cluster import RuntimeKeys

_CPU_PORT = 1234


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
        # One process drives all of a host's devices, whatever scheduler started it.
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
    # A batch script sees SLURM_NTASKS too; only srun starts a step with several tasks.
    for name, variable in (("Slurm", "SLURM_STEP_NUM_TASKS"), ("MPI", "OMPI_COMM_WORLD_SIZE")):
        if number(variable, "1") > 1:
            return Launcher(name, {})
    return Launcher("hardware=gpu_multiprocess", {}) if hardware == "gpu_multiprocess" else None


def join(keys: RuntimeKeys, tpu_chips: int, may_exit: bool) -> None:
    """Waits for the other processes. If they do not come, it ends this one with a message, where it `may_exit`."""
    if keys.skip_jax_distributed_system or jax.distributed.is_initialized():
        return
    if not (launcher := detect(keys.hardware, os.environ, tpu_chips)):
        return
    patience = keys.jax_distributed_initialization_timeout
    arguments = launcher.arguments
    if (address := arguments.get("coordinator_address", "")).startswith(("127.", "localhost:")):
        arguments["coordinator_bind_address"] = address

    def give_up() -> None:
        # JAX's own time-out would abort the process with a page of native stack.
        print(
            f"error: after {patience} s, {socket.gethostname()} has not met all the processes that {launcher.name} "
            f"announced{f' at {address}' if address else ''}.\nCheck that each one started and can reach the first, "
            "or raise jax_distributed_initialization_timeout.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    timer = threading.Timer(patience, give_up)
    if may_exit:
        timer.start()
    try:
        jax.distributed.initialize(**arguments, initialization_timeout=patience + 60 if may_exit else patience)
    except ValueError as error:
        raise Refusal(
            f"The other processes cannot be found through {launcher.name}: {error}\n"
            "Start under srun or mpirun, or set skip_jax_distributed_system=true."
        ) from None
    finally:
        timer.cancel()
