"""Splash's blocks and the compiler's options, by TPU generation and shape.

The options are those that Google's published jobs for a generation have in common. None has been timed here.
"""

from typing import Any

from MaxText.model.spec import ModelSpec
from MaxText.parallel.hardware import Tpu

VMEM_OPTION = "xla_tpu_scoped_vmem_limit_kib"
_SMALL_BLOCK = 512  # Fits the fast memory that a kernel gets by default.
_LARGE_BLOCK = 1024
_LEAST_VMEM_KIB = 48 << 10  # For large blocks.
_MOST_PARTIAL_GRADIENTS = 8  # The fused backward kernel holds a copy of the queries' gradient for each key block.

_OVERLAP = {
    "xla_tpu_overlap_compute_collective_tc": True,
    "xla_tpu_enable_data_parallel_all_reduce_opt": True,
    "xla_tpu_data_parallel_opt_different_sized_ops": True,
}
_OPTIONS: dict[str, dict[str, Any]] = {
    # The compiler warns of wrong results from collective fusion on any other generation.
    "v5e": _OVERLAP
    | {
        "xla_tpu_enable_async_collective_fusion": True,
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
        "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
        "xla_enable_async_all_gather": True,
    },
    "v6e": _OVERLAP,
    "tpu7x": {
        "xla_tpu_enable_sparse_core_collective_offload_all_reduce": True,
        "xla_tpu_use_single_sparse_core_for_all_gather_offload": True,
    },
}


def compiler_options(tpu: Tpu, devices: int) -> dict[str, Any]:
    """Returns options that overlap collectives with compute."""
    return dict(_OPTIONS.get(tpu.compiler_name, {})) if devices > 1 else {}


def vmem_limit_kib(tpu: Tpu) -> int:
    """Returns three quarters of the fast memory, which leaves the compiler some for its own prefetching."""
    return 3 * (tpu.vmem_mib << 10) // 4


def splash_keys(spec: ModelSpec, length: int, queries: int, vmem_kib: int) -> dict[str, Any]:
    """Returns the `sa_*` keys that should differ from their defaults. A device has `queries` of each sequence.

    Large blocks reload less, but those on the diagonal are half wasted. So a block is at most a quarter of what a query
    can see. The blocks that are computed at once stay small, since their size multiplies the time to compile.
    """
    attentions = [mixer for mixer in spec.mixers if mixer.head_dim]
    shortest_reach = min((min(attention.window or length, length) for attention in attentions), default=0)
    widest_head = max((attention.head_dim for attention in attentions), default=0)
    has_room = vmem_kib >= _LEAST_VMEM_KIB and widest_head <= 256
    keys: dict[str, Any] = {}
    key_block = _SMALL_BLOCK
    if has_room and shortest_reach >= 4 * _LARGE_BLOCK and queries >= 2 * _LARGE_BLOCK:
        key_block = 2 * _LARGE_BLOCK if shortest_reach >= 8 * _LARGE_BLOCK else _LARGE_BLOCK
        keys |= dict.fromkeys(("sa_block_q", "sa_block_q_dkv", "sa_block_q_dq"), _LARGE_BLOCK)
        keys |= dict.fromkeys(("sa_block_kv", "sa_block_kv_dkv", "sa_block_kv_dq"), key_block)
        # The fused kernel computes the scores once instead of twice, but cannot skip the blocks outside a window.
        if shortest_reach == length and length <= _MOST_PARTIAL_GRADIENTS * key_block:
            keys["sa_use_fused_bwd_kernel"] = True
    return keys
