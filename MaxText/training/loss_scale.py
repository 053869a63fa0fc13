"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

from typing import Any

import jax
import jax.numpy as jnp

_START, _GROWTH_INTERVAL = 2.0**15, 2000


def initial() -> dict[str, Any]:
    return {"scale": jnp.float32(_START), "calm_steps": jnp.int32(0)}


def adapt(state: dict[str, Any], loss: jax.Array, grad_norm: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
    """Whether the scale alone made this step overflow, and the next state. At scale 1, a fault is the model's."""
    overflow = jnp.isfinite(loss) & ~jnp.isfinite(grad_norm) & (state["scale"] > 1)
    grow = state["calm_steps"] + 1 >= _GROWTH_INTERVAL
    scale = state["scale"] * jnp.where(overflow, 0.5, jnp.where(grow, 2.0, 1.0))
    return overflow, {"scale": scale, "calm_steps": jnp.where(overflow | grow, 0, state["calm_steps"] + 1)}
