"""What kernels need to know of a device, and the compiler's options for it."""

import importlib.util
import re
from collections.abc import Sequence
from typing import Any

import jax

from MaxText.errors import Refusal
from MaxText.parallel import compiler_flags, described_gpu, hardware

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_cpu_prefer_vector_width": 512,  # Where the processor has it.
        "xla_cpu_copy_insertion_use_region_analysis": True,  # Spares copying Adam's moments in every step.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",  # An eighth less scratch space, and no slower.
    },
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,  # Overlaps collectives with compute.
        "xla_gpu_enable_triton_gemm": False,  # cuBLAS is as fast, and needs no long autotuning.
        # XLA takes 80% of the memory for its limit, and recomputes at will to stay under 95% of that. JAX has 90%.
        "xla_gpu_memory_limit_slop_factor": 108,
    },
}


def compiler_options(device: Any) -> dict[str, Any]:
    """Returns the options that every training step gets. A flag in XLA_FLAGS, or in `compiler_flags`, wins."""
    given = compiler_flags.in_environment(device.platform)
    options = {name: value for name, value in _COMPILER_OPTIONS.get(device.platform, {}).items() if name not in given}
    if device.platform == "gpu" and hardware.is_described(device):
        options |= described_gpu.COMPILER_OPTIONS
    return options


def options_for_recurrence(devices: Sequence[Any]) -> dict[str, Any]:
    """Returns what a step with recurrent mixers adds to those.

    JAX 0.10 gives a batch of small matmuls one core, so the others get work only from matmuls that run beside it.
    """
    is_one_cpu = len(devices) == 1 and devices[0].platform == "cpu"
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_CONCURRENCY_OPTIMIZED"} if is_one_cpu else {}


def compute_capability(gpu: Any) -> float:
    """Returns 8.0 for an A100, 9.0 for Hopper and 10.0 for Blackwell."""
    return float(getattr(gpu, "compute_capability", 9))


def stating_flops(kind: str, flops: float) -> Any:
    """Returns a scope that names the FLOPs of each hand-written kernel in it, which a compiled program cannot show."""
    return jax.named_scope(f"{kind}_of_{round(flops)}_flops")


def stated_flops(source: str) -> re.Match[str] | None:
    """Finds that scope in an instruction's source. The match has the groups `kind` and `flops`."""
    return re.search(r"(?P<kind>\w+?)_of_(?P<flops>\d+)_flops", source)


def has_tokamax() -> bool:
    return importlib.util.find_spec("tokamax") is not None


def import_tokamax(key: str) -> Any:
    """Imports tokamax, which `key` has asked for."""
    try:
        import tokamax
    except ImportError:
        raise Refusal(f"{key}=tokamax needs Python 3.12 or newer, and: pip install 'maxloom[gpu]'") from None
    return tokamax
