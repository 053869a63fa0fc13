"""tokamax's Mosaic GPU attention, as a `fused.BackEnd`. It takes each query's range of keys as it is.

Its forward pass skips the tiles before a query's first key. Its backward pass skips only those above the diagonal.
"""

from typing import Any

import jax
import jax.numpy as jnp

from MaxText import private
from MaxText.kernels.attention.fused import Attended, Operands
from MaxText.kernels.attention.options import AttentionOptions, Span
from MaxText.kernels.devices import compute_capability, import_tokamax, stating_flops

_LARGEST_HEAD = 256
_BACKWARD_MATMULS = 3.5  # In each of its two kernels, on average. The forward pass has 2.


def obstacle(query: Any, value: Any, options: AttentionOptions, device: Any) -> str:
    """Returns what the kernel cannot do here, or nothing."""
    import_tokamax("attention")
    if int(compute_capability(device)) not in (8, 9, 10):
        return "needs an Ampere, Hopper or Blackwell GPU"
    if query.dtype == jnp.float32 or options.float32_operands:
        return "has no float32 form"
    if max(query.shape[-1], value.shape[-1]) > _LARGEST_HEAD:
        return f"needs a head size of up to {_LARGEST_HEAD}"
    return ""


def forward(operands: Operands, span: Span, options: AttentionOptions) -> Attended:
    with stating_flops("attention", operands.flops(span.causal, span.window)):
        return Attended(*private.tokamax_attention(*operands, **_settings(operands, span, options)))


def backward(
    operands: Operands, span: Span, options: AttentionOptions, attended: Attended, grad: jax.Array
) -> Operands:
    with stating_flops("attention", _BACKWARD_MATMULS / 2 * operands.flops(span.causal)):
        settings = _settings(operands, span, options)
        return Operands(*private.tokamax_attention_grads(*operands, *attended, grad, **settings))


def skips_outside_window(span: Span) -> bool:
    return False


def _settings(operands: Operands, span: Span, options: AttentionOptions) -> dict[str, Any]:
    """The ranges are [batch, 1, queries], the same for every head."""
    batch, queries = operands.query.shape[:2]
    first, last = span.bounds(batch, queries, operands.key.shape[1])
    return {
        "key_start": first[:, None] if span.first is not None or span.window else None,
        "key_end": None if span.last is None else last[:, None] + 1,
        "causal": span.causal,
        "chosen": None if span.chosen is None else span.chosen[:, None],
        "soft_cap": options.soft_cap or None,
    }
