"""Facts and defaults that depend on the device."""

import os
from typing import Any

import psutil

from MaxText.pyconfig.sections.execution import MemoryKeys

# Dense bfloat16 TFLOP/s of one JAX device, from the makers' data sheets. The first match in `device_kind` counts.
_PEAK_TFLOPS = {
    "TPU v4": 275.0,
    "TPU v5 lite": 197.0,
    "TPU v5": 459.0,
    "TPU v6 lite": 918.0,
    "A100": 312.0,
    "H100 PCIe": 756.0,
    "H100 NVL": 835.0,
    "H100": 989.0,
    "H200 NVL": 835.0,
    "H200": 989.0,
}
_DEEPEST_UNROLLED_ON_CPU = 12
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_cpu_prefer_vector_width": 512,  # Where the processor has it.
        "xla_cpu_copy_insertion_use_region_analysis": True,  # Spares copying Adam's moments in every step.
    },
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,  # Overlaps collectives with compute.
        "xla_gpu_enable_triton_gemm": False,  # cuBLAS is as fast, and needs no long autotuning.
    },
}


def compiler_options(platform: str) -> dict[str, Any]:
    """For the training step. A flag in XLA_FLAGS, or in `compiler_flags`, wins."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in _COMPILER_OPTIONS.get(platform, {}).items() if name not in flags}


def peak_tflops(device_kind: str) -> float | None:
    return next((running_max for name, running_max in _PEAK_TFLOPS.items() if name in device_kind), None)


def settle_memory_keys(keys: MemoryKeys, device: Any, layers: int, bytes_without_remat: float) -> MemoryKeys:
    """Replaces `auto`. A CPU is fastest unrolled and without recomputing, as far as compile time and memory allow."""
    on_cpu = device.platform == "cpu"
    # Total rather than free memory, so that a restart compiles the same program.
    roomy = on_cpu and bytes_without_remat < psutil.virtual_memory().total / 3
    chosen = {
        "scan_layers": not (roomy and layers <= _DEEPEST_UNROLLED_ON_CPU),
        "remat_policy": "none" if roomy else "full",
    }
    return keys.model_copy(update={key: value for key, value in chosen.items() if getattr(keys, key) == "auto"})
