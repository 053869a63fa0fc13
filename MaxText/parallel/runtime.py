"""Starts JAX in this process. Call it before anything touches a device."""

import contextlib
import contextvars
import importlib.util
import logging
import os
import pkgutil
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from MaxText import console, private, storage
from MaxText.errors import Refusal, RunFailure, with_true_exit_code
from MaxText.parallel import compiler_flags, gpu_shares, heap, hosts, launchers
from MaxText.parallel.hardware import GPU_MEMORY_FRACTION
from MaxText.pyconfig.sections.cluster import RuntimeKeys

_GPU_MEMORY_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
# All that `start` changes, and so all that `as_guest` puts back.
_SETTINGS = ("jax_debug_log_modules", "jax_compilation_cache_dir", "jax_enable_compilation_cache", "jax_platforms")
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", _LOG_LEVEL, *_GPU_MEMORY_VARIABLES, *_WITHOUT_A_TPU)
_SET_BY_LIBRARIES = ("CRC32C_SW_MODE", "WANDB_SERVICE")  # By tensorboardX and by wandb.

_is_guest = contextvars.ContextVar("is_guest", default=False)


def start(keys: RuntimeKeys, is_watched: bool = False) -> list[Any]:
    """Joins the other processes, and returns the devices of all hosts. `is_watched`: a watchdog will follow."""
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax narrates routine work as warnings.
    if keys.jax_debug_log_modules:
        jax.config.update("jax_debug_log_modules", keys.jax_debug_log_modules)
    if storage.is_bucket(keys.jax_cache_dir):  # This sets up the bucket's client, which JAX then uses.
        storage.locate(keys.jax_cache_dir)
    jax.config.update("jax_compilation_cache_dir", os.path.expanduser(keys.jax_cache_dir) or None)
    asked = keys.hardware.removesuffix("_multiprocess")
    tpu_chips = private.count_tpu_chips()
    platform = _expected_platform(asked, tpu_chips)
    _prepare(keys, platform, tpu_chips)
    launchers.join(keys, tpu_chips, may_exit=not is_guest(), is_watched=is_watched)
    if platform == "gpu":
        gpu_shares.choose()
    try:
        devices = jax.devices(None if asked == "auto" else asked)
    except RuntimeError as error:
        raise Refusal(
            f"hardware={keys.hardware}, but JAX finds no such device: {str(error).splitlines()[0]}\n"
            "Set hardware=cpu, or install JAX for the device with ./setup.sh DEVICE=gpu or DEVICE=tpu."
        ) from None
    if jax.process_count() > 1 and not private.coordinator_client():
        raise Refusal(
            f"This is one of {jax.process_count()} hosts of a pod, which cannot work together unless they join. "
            "Leave skip_jax_distributed_system out."
        )
    if jax.process_index():
        console.mute()
    if devices[0].platform == "cpu":
        _check_for_an_idle_gpu(asked)
        _avoid_the_cache_on_several_cpus(keys)
    if devices[0].platform == "gpu":
        avoid_an_unshared_cache(keys)
    return devices


@contextlib.contextmanager
def as_guest() -> Iterator[None]:
    """Inside it, `start` leaves the allocator alone. Afterwards, what else it has set is as it was before."""
    settings = {name: jax.config.values[name] for name in _SETTINGS}
    variables = {name: os.environ.get(name) for name in (*_VARIABLES, *_SET_BY_LIBRARIES)}
    absl_level = logging.getLogger("absl").level
    token = _is_guest.set(True)
    try:
        # Imports add filters for warnings.
        with with_true_exit_code(Refusal), heap.left_alone(), _root_logger_left_alone(), warnings.catch_warnings():
            yield
    finally:
        _is_guest.reset(token)
        logging.getLogger("absl").setLevel(absl_level)
        for name, setting in settings.items():
            if jax.config.values[name] != setting:
                jax.config.update(name, setting)
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _root_logger_left_alone() -> Iterator[None]:
    """Orbax logs through absl, which calls `logging.basicConfig`. The caller's own call would then do nothing."""
    had_handlers = bool(logging.root.handlers)
    try:
        yield
    finally:
        if not had_handlers and logging.root.handlers:
            logging.root.removeHandler(logging.root.handlers[0])


def is_guest() -> bool:
    """Tells whether this runs inside somebody else's program, which it must not end."""
    return _is_guest.get()


def keep_libtpu_local() -> None:
    """Stops libtpu, on a host without a TPU, from waiting for a cloud's metadata server."""
    for name, value in _WITHOUT_A_TPU.items():
        os.environ.setdefault(name, value)


def mute_compiler_warnings() -> None:
    """Without a device, XLA warns of what it cannot tune and of layouts that `auto` then drops. Errors still show."""
    if os.environ.get(_LOG_LEVEL, "1") == "1":  # That is JAX's own default. The user's level stays.
        os.environ[_LOG_LEVEL] = "2"


def jax_plugins() -> list[str]:
    """Returns the names of the installed device plug-ins, such as xla_cuda13."""
    package = importlib.util.find_spec("jax_plugins")
    folders = package.submodule_search_locations if package else None
    return [module.name for module in pkgutil.iter_modules(folders)] if folders else []


def has_cuda_plugin() -> bool:
    return any(name.startswith("xla_cuda") for name in jax_plugins())


def _expected_platform(asked: str, tpu_chips: int) -> str:
    """Foretells JAX's choice, since much has to be set before it starts. `auto` stands for another maker's device."""
    if asked != "auto":
        return asked
    if named := jax.config.values["jax_platforms"]:
        return named.split(",")[0].replace("cuda", "gpu")
    if tpu_chips:
        return "tpu"
    if private.has_nvidia_gpu() and has_cuda_plugin():
        return "gpu"
    other_plugins = [name for name in jax_plugins() if not name.startswith("xla_cuda")]
    return "auto" if other_plugins else "cpu"


def _prepare(keys: RuntimeKeys, platform: str, tpu_chips: int) -> None:
    if not tpu_chips:
        keep_libtpu_local()
    if platform == "cpu":
        heap.keep_freed_memory()
        if keys.hardware == "cpu" or not jax.config.values["jax_platforms"]:
            jax.config.update("jax_platforms", "cpu")  # Spares loading the accelerators' compilers.
    if platform == "gpu" and not any(name in os.environ for name in _GPU_MEMORY_VARIABLES):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_MEMORY_FRACTION)
    if platform == "tpu":
        compiler_flags.add(keys.compiler_flags, platform)
    else:
        compiler_flags.add_checked(keys.compiler_flags, platform)


def _check_for_an_idle_gpu(asked: str) -> None:
    """Speaks up where `hardware=auto` has ended on the CPU of a machine that has a GPU."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    chosen = asked != "auto" or hidden or os.environ.get("JAX_PLATFORMS")
    if chosen or not private.has_nvidia_gpu():
        return
    if not has_cuda_plugin():
        console.warn_once("this machine's GPU is idle, since JAX has no CUDA plug-in. Run ./setup.sh DEVICE=gpu.")
    elif jax.config.values["jax_platforms"] != "cpu":
        raise Refusal(
            "This machine has an NVIDIA GPU, but JAX could not start it. CUDA 13 needs driver 580 or newer.\n"
            "With an older one, run ./setup.sh DEVICE=gpu-cuda12. To train on the CPU, set hardware=cpu."
        )


def _avoid_the_cache_on_several_cpus(keys: RuntimeKeys) -> None:
    # A CPU program from the cache may run its collectives in another order than the same one freshly compiled, and
    # only the first process caches.
    if keys.jax_cache_dir and jax.process_count() > 1:
        console.say("note: jax_cache_dir is not used by several CPU processes, which it can deadlock.")
        jax.config.update("jax_enable_compilation_cache", False)


def avoid_an_unshared_cache(keys: RuntimeKeys) -> None:
    """GPU hosts share the work of autotuning. One that has the program in a cache would leave the others waiting."""
    folders = hosts.gather(keys.jax_cache_dir)
    if len(folders) == 1 or not any(folders):
        return
    try:
        is_shared = len(set(folders)) == 1 and hosts.shares(storage.locate(keys.jax_cache_dir))
    except (OSError, RunFailure):  # The first host cannot write there.
        is_shared = False
    if not is_shared:
        console.say("note: jax_cache_dir is not used, since the hosts do not share it. Name a shared folder.")
        jax.config.update("jax_enable_compilation_cache", False)
