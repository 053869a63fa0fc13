"""cuDNN's fused attention for NVIDIA GPUs."""

from typing import Any

import jax
import jax.numpy as jnp

# The public wrapper has no packed documents.
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

from MaxText.kernels.attention.options import AttentionOptions


def obstacle(query: jax.Array, value: jax.Array, options: AttentionOptions, device: Any) -> str:
    """What cuDNN cannot do here, or nothing."""
    generation, sizes = float(getattr(device, "compute_capability", 9)), {query.shape[-1], value.shape[-1]}
    largest = 256 if generation >= 9 else 128
    if generation < 8:
        return "needs an Ampere GPU or a newer one"
    if options.soft_cap:
        return "has no soft cap"
    if query.dtype == jnp.float32 or options.float32_operands:
        return "has no float32 form"
    if any(size % 8 or size > largest for size in sizes):
        return f"needs a head size that is a multiple of 8, up to {largest}"
    return "needs Hopper for values of another size than the keys" if len(sizes) > 1 and generation < 9 else ""


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None, options: AttentionOptions
) -> jax.Array:
    mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
    return dot_product_attention(
        query, key, value, mask=mask, mask_type=MaskType.CAUSAL, sliding_window_length=options.window or None
    )
