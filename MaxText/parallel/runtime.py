"""Starts JAX in this process. Call it before anything touches a device."""

import importlib.util
import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import hardware_utils

from MaxText import console
from MaxText.errors import Refusal
from MaxText.parallel import heap, launchers
from MaxText.pyconfig.sections.cluster import RuntimeKeys


def start(keys: RuntimeKeys) -> list[Any]:
    """Returns the devices of all hosts."""
    heap.keep_freed_memory()
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax narrates routine work as warnings.
    if keys.jax_debug_log_modules:
        jax.config.update("jax_debug_log_modules", keys.jax_debug_log_modules)
    jax.config.update("jax_compilation_cache_dir", os.path.expanduser(keys.jax_cache_dir) or None)
    kind = keys.hardware.removesuffix("_multiprocess")
    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")
    chips = hardware_utils.num_available_tpu_chips_and_device_id()[0]
    if not chips:
        keep_libtpu_local()
        other_accelerator = hardware_utils.has_visible_nvidia_gpu() or importlib.util.find_spec("jax_plugins")
        if kind == "auto" and not (other_accelerator or jax.config.values["jax_platforms"]):
            jax.config.update("jax_platforms", "cpu")  # Spares loading the TPU compiler.
    add_compiler_flags(keys.compiler_flags, "tpu" if chips else kind)
    launchers.join(keys, chips)
    try:
        devices = jax.devices(None if kind == "auto" else kind)
    except RuntimeError as error:
        raise Refusal(
            f"hardware={keys.hardware}, but JAX finds no such device: {str(error).splitlines()[0]}\n"
            "Set hardware=auto or hardware=cpu, or install the driver with ./setup.sh DEVICE=gpu or DEVICE=tpu."
        ) from None
    if jax.process_index():
        console.mute()
    # A CPU program from the cache may run its collectives in another order than the same one freshly compiled, and
    # only the first process caches. JAX 0.10 does not show this.
    if (
        keys.jax_cache_dir
        and devices[0].platform == "cpu"
        and jax.process_count() > 1
        and jax.__version_info__ >= (0, 11)
    ):
        console.say("note: jax_cache_dir is not used by several CPU processes, which it can deadlock.")
        jax.config.update("jax_enable_compilation_cache", False)
    return devices


def keep_libtpu_local() -> None:
    """Without a TPU, libtpu would wait for a cloud's metadata server, and warn of what it did not learn."""
    for name, value in (("SKIP_MDS_QUERY", "1"), ("ACCELERATOR_TYPE", "v5e-4"), ("WORKER_HOSTNAMES", "localhost")):
        os.environ.setdefault(f"TPU_{name}", value)
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")


def add_compiler_flags(flags: Sequence[str], kind: str) -> None:
    """A flag that the environment already has keeps its value."""
    variable = "LIBTPU_INIT_ARGS" if kind == "tpu" else "XLA_FLAGS"
    present = os.environ.get(variable, "").split()
    names = {flag.partition("=")[0] for flag in present}
    if added := [flag for flag in flags if flag.partition("=")[0] not in names]:
        os.environ[variable] = " ".join([*present, *added])
