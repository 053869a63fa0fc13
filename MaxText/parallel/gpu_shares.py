"""Deals a machine's GPUs out among its processes, so that each is used once, however the tasks were laid out."""

import contextlib
import glob
import json
import os
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from MaxText import private
from MaxText.errors import Refusal

_PATIENCE_MS = 600_000


class View(NamedTuple):
    """The GPUs that one process sees, under names that mean the same to every process of its machine."""

    machine: str
    gpus: list[str]


def choose() -> None:
    """Limits JAX to this process's share. Call it after joining the others, and before any device is started."""
    client = private.coordinator_client()
    if not client or "JAX_LOCAL_DEVICE_IDS" in os.environ or jax.config.values["jax_cuda_visible_devices"] != "all":
        return
    rank, _ = private.coordinator_place()
    own = View(socket.gethostname(), visible(os.environ, _usable_device_files()))
    if client.key_value_dir_get(f"maxloom/gpus/{rank}/"):  # An earlier run in this process has chosen.
        return
    client.key_value_set(f"maxloom/gpus/{rank}/view", json.dumps(own))
    client.wait_at_barrier("maxloom/gpus", _PATIENCE_MS)
    views = {
        int(key.split("/")[-2]): View(*json.loads(text)) for key, text in client.key_value_dir_get("maxloom/gpus/")
    }
    shares = deal([views[index] for index in sorted(views)])
    if len(shares[rank]) < len(own.gpus):
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, shares[rank])))


def visible(variables: Mapping[str, str], device_files: Sequence[str]) -> list[str]:
    """Returns the GPUs that CUDA will show. Under a cgroup each task calls its own GPU 0; their files differ."""
    named = variables.get("CUDA_VISIBLE_DEVICES")
    if named is None:
        return list(device_files)
    names = [name.strip() for name in named.split(",") if name.strip()]
    return [device_files[int(name)] if name.isdecimal() and int(name) < len(device_files) else name for name in names]


def deal(views: Sequence[View]) -> list[range]:
    """Returns which of its visible GPUs each process takes. Those that see the same ones split them evenly."""
    shares = []
    for rank, view in enumerate(views):
        sharing = [other for other, theirs in enumerate(views) if theirs == view]
        each, left_over = divmod(len(view.gpus), len(sharing))
        if left_over:
            raise Refusal(
                f"{len(sharing)} processes on {view.machine} cannot share its {len(view.gpus)} GPU(s) evenly. "
                "Start one for each machine, or one for each GPU."
            )
        first = sharing.index(rank) * each
        shares.append(range(first, first + each))
    return shares


def _usable_device_files() -> list[str]:
    usable = []
    for path in sorted(glob.glob("/dev/nvidia[0-9]*"), key=lambda path: (len(path), path)):
        with contextlib.suppress(OSError):  # A cgroup leaves the file in place, but does not let it be opened.
            os.close(os.open(path, os.O_RDONLY))
            usable.append(path)
    return usable
