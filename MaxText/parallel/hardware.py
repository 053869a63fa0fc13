"""The one table of accelerators. Sizes and speeds are those of one JAX device, from the makers' documents."""

import dataclasses
import re
from typing import Any

from MaxText.parallel import host_memory

GIB = 2**30
GPU_MEMORY_FRACTION = 0.9  # Of a GPU's memory, for JAX's pool. The rest is for NCCL and CUDA themselves.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accelerator:
    """What every kind of accelerator has."""

    device_kind: str  # A pattern for the whole of the name that JAX reports.
    memory_gib: float
    tflops: float  # Dense bfloat16.
    memory_tb_per_s: float
    link_gb_per_s: float  # One way, over all links within a slice. A TPU has them all only where its torus wraps.
    network_gb_per_s: float  # One way, to other slices. It depends on the cluster; these are the makers' own designs.
    chips_per_host: int
    largest_slice: int  # In chips.
    gke_name: str = ""  # Empty: GKE has no such machine.
    xpk_name: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tpu(Accelerator):
    """A generation of TPUs. Its slices are tori."""

    compiler_name: str
    torus_dimensions: int
    vmem_mib: int  # The fast memory that kernels work in.
    devices_per_chip: int = 1
    network_gb_per_s: float = 6
    chips_per_host: int = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu(Accelerator):
    """An NVIDIA GPU. A slice is the GPUs that NVLink joins."""

    full_name: str
    capability: tuple[int, int]
    cores: int  # Streaming multiprocessors.
    network_gb_per_s: float = 50
    chips_per_host: int = 8
    largest_slice: int = 8


_A100 = Gpu(
    device_kind="NVIDIA A100.*40GB.*",
    full_name="NVIDIA A100-SXM4-40GB",
    capability=(8, 0),
    cores=108,
    memory_gib=39.4,
    memory_tb_per_s=1.56,
    tflops=312,
    link_gb_per_s=300,
    network_gb_per_s=25,
    gke_name="nvidia-tesla-a100",
    xpk_name="a100-40gb",
)
_H100 = Gpu(
    device_kind="NVIDIA H100(?! PCIe| NVL).*",
    full_name="NVIDIA H100 80GB HBM3",
    capability=(9, 0),
    cores=132,
    memory_gib=79.1,
    memory_tb_per_s=3.35,
    tflops=989,
    link_gb_per_s=450,
    gke_name="nvidia-h100-80gb",
    xpk_name="h100-80gb",
)
_B200 = Gpu(
    device_kind="NVIDIA B200.*",
    full_name="NVIDIA B200",
    capability=(10, 0),
    cores=148,
    memory_gib=178.3,
    memory_tb_per_s=7.7,
    tflops=2250,
    link_gb_per_s=900,
    gke_name="nvidia-b200",
    xpk_name="b200",
)


def _card(base: Gpu, name: str, **differences: Any) -> Gpu:
    """Returns a PCIe card with the chip of `base`. GKE has none, and they have no NVLink switch."""
    return dataclasses.replace(
        base, device_kind=f"{name}.*", full_name=name, link_gb_per_s=64, gke_name="", xpk_name="", **differences
    )


# By the name that `compile_topology` starts with.
ACCELERATORS: dict[str, Tpu | Gpu] = {
    "v4": Tpu(
        device_kind="TPU v4",
        compiler_name="v4",
        torus_dimensions=3,
        memory_gib=30.75,
        vmem_mib=16,
        tflops=275,
        memory_tb_per_s=1.2,
        link_gb_per_s=270,
        largest_slice=4096,
        gke_name="tpu-v4-podslice",
        xpk_name="v4",
    ),
    "v5e": Tpu(
        device_kind="TPU v5( lite|e)",
        compiler_name="v5e",
        torus_dimensions=2,
        memory_gib=15.75,
        vmem_mib=128,
        tflops=197,
        memory_tb_per_s=0.82,
        link_gb_per_s=180,
        largest_slice=256,
        gke_name="tpu-v5-lite-podslice",
        xpk_name="v5litepod",
    ),
    "v5p": Tpu(
        device_kind="TPU v5p?",
        compiler_name="v5",
        torus_dimensions=3,
        memory_gib=95.7,
        vmem_mib=64,
        tflops=459,
        memory_tb_per_s=2.77,
        link_gb_per_s=540,
        largest_slice=6144,
        gke_name="tpu-v5p-slice",
        xpk_name="v5p",
    ),
    "v6e": Tpu(
        device_kind="TPU v6( lite|e)",
        compiler_name="v6e",
        torus_dimensions=2,
        memory_gib=31.25,
        vmem_mib=128,
        tflops=918,
        memory_tb_per_s=1.64,
        link_gb_per_s=360,
        largest_slice=256,
        gke_name="tpu-v6e-slice",
        xpk_name="v6e",
    ),
    "tpu7x": Tpu(
        device_kind="TPU7x",
        compiler_name="tpu7x",
        torus_dimensions=3,
        devices_per_chip=2,
        memory_gib=94.75,
        vmem_mib=64,
        tflops=1153.5,
        memory_tb_per_s=3.69,
        link_gb_per_s=300,
        largest_slice=9216,
        gke_name="tpu7x",
        xpk_name="tpu7x",
    ),
    "a100": _A100,
    "a100-80gb": dataclasses.replace(
        _A100,
        device_kind="NVIDIA A100.*80GB.*",
        full_name="NVIDIA A100-SXM4-80GB",
        memory_gib=79.2,
        memory_tb_per_s=2.04,
        gke_name="nvidia-a100-80gb",
        xpk_name="",
    ),
    "h100": _H100,
    "h100-mega": dataclasses.replace(_H100, gke_name="nvidia-h100-mega-80gb", xpk_name="h100-mega-80gb"),
    "h100-pcie": _card(_H100, "NVIDIA H100 PCIe", cores=114, memory_tb_per_s=2.0, tflops=756),
    "h100-nvl": _card(_H100, "NVIDIA H100 NVL", memory_gib=93.1, memory_tb_per_s=3.9, tflops=835),
    "h200": dataclasses.replace(
        _H100,
        device_kind="NVIDIA H200(?! NVL).*",
        full_name="NVIDIA H200",
        memory_gib=139.8,
        memory_tb_per_s=4.8,
        gke_name="nvidia-h200-141gb",
        xpk_name="h200-141gb",
    ),
    "h200-nvl": _card(_H100, "NVIDIA H200 NVL", memory_gib=139.8, memory_tb_per_s=4.8, tflops=835),
    "b200": _B200,
    "gb200": dataclasses.replace(
        _B200,
        device_kind="NVIDIA GB200.*",
        full_name="NVIDIA GB200",
        cores=152,
        memory_gib=184.3,
        memory_tb_per_s=7.9,
        tflops=2500,
        chips_per_host=4,
        largest_slice=72,
        gke_name="nvidia-gb200",
        xpk_name="gb200",
    ),
}


def identify(device_kind: str) -> Tpu | Gpu | None:
    """Returns the table's entry for a device's name, or None for a CPU or an accelerator that it lacks."""
    for accelerator in ACCELERATORS.values():
        if re.fullmatch(accelerator.device_kind, device_kind):
            return accelerator
    return None


def peak_tflops(device_kind: str) -> float | None:
    accelerator = identify(device_kind)
    return accelerator.tflops if accelerator else None


def usable_bytes(accelerator: Tpu | Gpu) -> float:
    """Returns the memory that programs get on such a device."""
    share = GPU_MEMORY_FRACTION if isinstance(accelerator, Gpu) else 1.0
    return share * accelerator.memory_gib * GIB


def is_described(device: Any) -> bool:
    """Tells a device that can only be compiled for from one that is there."""
    return not hasattr(device, "client") or device.client.runtime_type == "compile_only_runtime"


def device_memory(device: Any) -> float:
    """Returns the bytes that programs get on a device of this kind. A host's CPU devices share its memory."""
    if device.platform == "cpu":
        return host_memory.total()
    if not is_described(device):
        statistics = device.client.local_devices()[0].memory_stats() or {}
        if "bytes_limit" in statistics:
            return statistics["bytes_limit"]
    accelerator = identify(device.device_kind)
    return usable_bytes(accelerator) if accelerator else float("inf")
