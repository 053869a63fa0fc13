"""tokamax's Mosaic GPU attention. It takes each query's first key, so it skips the blocks between documents."""

from typing import Any

import jax
import jax.numpy as jnp

from MaxText import private
from MaxText.kernels.attention.options import AttentionOptions, first_visible_key
from MaxText.kernels.devices import compute_capability, import_tokamax

_LARGEST_HEAD = 256


def obstacle(query: jax.Array, value: jax.Array, options: AttentionOptions, device: Any) -> str:
    """Returns what the kernel cannot do here, or nothing."""
    import_tokamax("attention")
    if int(compute_capability(device)) not in (8, 9, 10):
        return "needs an Ampere, Hopper or Blackwell GPU"
    if query.dtype == jnp.float32 or options.float32_operands:
        return "has no float32 form"
    if max(query.shape[-1], value.shape[-1]) > _LARGEST_HEAD:
        return f"needs a head size of up to {_LARGEST_HEAD}"
    return ""


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None, options: AttentionOptions
) -> jax.Array:
    """The length must be a multiple of 128."""
    first_key = None
    if segments is not None or options.window:
        first_key = first_visible_key(segments, key.shape[:2], options.window)[:, None]  # The same for every head.
    return private.tokamax_attention(query, key, value, first_key, options.soft_cap or None)
