"""Runs the real GPU compiler on a machine without a GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from MaxText import private
from MaxText.parallel import hardware
from MaxText.parallel.hardware import GIB, Gpu

CAVEAT = (
    "compiled without a GPU: nothing is autotuned, and cuDNN's attention is a stand-in of the same shapes. "
    "So the memory lacks cuDNN's workspace, and cuDNN has not been asked whether it takes these shapes."
)
# The stand-in for cuDNN has no code, so the compiler is told not to look for any.
COMPILER_OPTIONS = {"xla_gpu_mock_custom_calls": True}
_CUDNN_VERSION = (9, 13, 0)
_CUDA_VERSION = (13, 0, 0)


def devices(gpu: Gpu, slices: int, hosts_per_slice: int, gpus_per_host: int) -> list[Any]:
    from jax.experimental import topologies

    jax.devices()  # Registers the CUDA plug-in.
    shape = f"{slices}x{hosts_per_slice}x{gpus_per_host}"
    return topologies.get_topology_desc(platform="cuda", topology=shape, target_config=_target_config(gpu)).devices


@contextlib.contextmanager
def lowering_for(device: Any) -> Iterator[None]:
    """Makes kernels that ask for the local device see this one, if it is a described GPU."""
    gpu = hardware.identify(device.device_kind)
    if not (isinstance(gpu, Gpu) and hardware.is_described(device)):
        yield
        return
    major, minor, patch = _CUDNN_VERSION
    with private.standing_in_for_cudnn(gpu.capability, 10000 * major + 100 * minor + patch), jax.default_device(device):
        yield


def _target_config(gpu: Gpu) -> str:
    """Returns XLA's `GpuTargetConfigProto` as text."""
    major, minor = gpu.capability
    hopper_or_later = major >= 9
    shared_memory_kib = 228 if hopper_or_later else 164
    device = {
        "core_count": gpu.cores,
        "fpus_per_core": 128 if hopper_or_later else 64,
        "clock_rate_ghz": 1.98 if hopper_or_later else 1.41,
        "device_memory_size": int(gpu.memory_gib * GIB),
        "memory_bandwidth": int(gpu.memory_tb_per_s * 1e12),
        "l2_cache_size": {8: 40, 9: 50, 10: 126}[major] << 20,
        "shared_memory_per_core": shared_memory_kib << 10,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": (shared_memory_kib - 1) << 10,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    features = "ACCELERATED_FEATURES" if hopper_or_later else "NONE"
    return f"""
        gpu_device_info {{
          {" ".join(f"{name}: {value}" for name, value in device.items())}
          cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
        }}
        platform_name: "CUDA"
        device_description_str: "{gpu.full_name}"
        dnn_version_info {_version(_CUDNN_VERSION)}
        runtime_version {_version(_CUDA_VERSION)}
    """


def _version(numbers: tuple[int, int, int]) -> str:
    return "{{ major: {} minor: {} patch: {} }}".format(*numbers)
