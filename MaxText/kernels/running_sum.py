"""The cumulative sum along a row's length."""

import functools

import jax
import jax.numpy as jnp
from jax import lax


def running_sum(x: jax.Array) -> jax.Array:
    """Takes whole numbers [batch, length, ...], whose sums do not depend on their order.

    With a pipeline or multi-token prediction, the GPU compiler can turn a `cumsum` into a loop over the tokens, which
    waits for the host on every trip.
    """
    in_a_tree = functools.partial(lax.associative_scan, jnp.add, axis=1)
    return lax.platform_dependent(x, cuda=in_a_tree, default=functools.partial(jnp.cumsum, axis=1))
