"""cuDNN's fused attention for NVIDIA GPUs. It gets packed documents as a mask of length x length."""

from typing import Any

import jax
import jax.numpy as jnp

from MaxText import private
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.devices import compute_capability

_LATENT_HEAD = (192, 128)  # DeepSeek's sizes of a key and of a value, which Blackwell has a kernel for.


def obstacle(query: jax.Array, value: jax.Array, options: AttentionOptions, device: Any) -> str:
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


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None, options: AttentionOptions
) -> jax.Array:
    mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
    return private.cudnn_attention(query, key, value, mask, options.window or None)
