"""cuDNN's fused attention for NVIDIA GPUs, as a `fused.BackEnd`. It takes packed documents only as a dense mask.

Under a pipeline's `vmap` its calls take turns, since JAX's own rule fails on a mask that all heads share.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from MaxText import private
from MaxText.kernels.attention.fused import Attended, Operands
from MaxText.kernels.attention.options import AttentionOptions, Span
from MaxText.kernels.devices import compute_capability, stating_flops

_LATENT_HEAD = (192, 128)  # DeepSeek's sizes of a key and of a value, which Blackwell has a kernel for.
_MASK_COST = 1.7  # Times the kernel without a mask, as measured on an H100.


def obstacle(query: Any, value: Any, options: AttentionOptions, device: Any) -> str:
    """Returns what cuDNN cannot do here, or nothing."""
    generation = int(compute_capability(device))
    sizes = query.shape[-1], value.shape[-1]
    largest = 256 if generation == 9 else 128
    if generation < 8:
        return "needs an Ampere GPU or a newer one"
    if options.soft_cap:
        return "has no soft cap"
    if query.dtype == jnp.float32 or options.float32_operands:
        return "has no float32 form"
    if generation == 10 and sizes == _LATENT_HEAD:
        return ""
    if any(size % 8 or size > largest for size in sizes):
        return f"needs a head size that is a multiple of 8, up to {largest} on this GPU"
    if sizes[0] != sizes[1] and generation < 9:
        return "needs Hopper for values of another size than the keys"
    return ""


def forward(operands: Operands, span: Span, options: AttentionOptions) -> Attended:
    @sequential_vmap
    def run(operands: Operands, span: Span) -> Attended:
        return Attended(*private.cudnn_attention(*operands, **_masking(operands, span)))

    with stating_flops("attention", _flops(operands, span)):
        return run(operands, span)


def backward(
    operands: Operands, span: Span, options: AttentionOptions, attended: Attended, grad: jax.Array
) -> Operands:
    @sequential_vmap
    def run(operands: Operands, span: Span, attended: Attended, grad: jax.Array) -> Operands:
        return Operands(*private.cudnn_attention_grads(*operands, *attended, grad, **_masking(operands, span)))

    with stating_flops("attention", 2.5 * _flops(operands, span)):
        return run(operands, span, attended, grad)


def skips_outside_window(span: Span) -> bool:
    return not _needs_mask(span)


def _needs_mask(span: Span) -> bool:
    return any(limit is not None for limit in (span.first, span.last, span.chosen))


def _masking(operands: Operands, span: Span) -> dict[str, Any]:
    """Not every version of cuDNN takes a window together with a mask, so a mask holds the window too."""
    if not _needs_mask(span):
        return {"mask": None, "causal": span.causal, "window": span.window or None}
    batch, queries = operands.query.shape[:2]
    return {"mask": span.mask(batch, queries, operands.key.shape[1])[:, None], "causal": span.causal, "window": None}


def _flops(operands: Operands, span: Span) -> float:
    if _needs_mask(span):
        return _MASK_COST * operands.flops(span.causal)
    return operands.flops(span.causal, span.window)
