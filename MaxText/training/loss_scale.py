"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

import jax
import jax.numpy as jnp

from MaxText.model.weights import Tree

_INITIAL_SCALE = 2.0**15
_GROWTH_INTERVAL = 2000  # The scale doubles after this many steps without an overflow.


def initial() -> Tree:
    """Returns the buffers of a new run."""
    return {"scale": jnp.float32(_INITIAL_SCALE), "calm_steps": jnp.int32(0)}


def adapt(buffers: Tree, loss: jax.Array, grad_norm: jax.Array) -> tuple[jax.Array, Tree]:
    """Returns whether the scale alone made this step overflow, and the next buffers.

    At scale 1, a gradient that is not finite is the model's fault.
    """
    overflow = jnp.isfinite(loss) & ~jnp.isfinite(grad_norm) & (buffers["scale"] > 1)
    grow = buffers["calm_steps"] + 1 >= _GROWTH_INTERVAL
    scale = buffers["scale"] * jnp.where(overflow, 0.5, jnp.where(grow, 2.0, 1.0))
    calm_steps = jnp.where(overflow | grow, 0, buffers["calm_steps"] + 1)
    return overflow, {"scale": scale, "calm_steps": calm_steps}
