"""The normalisation of activations."""

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.spec import NormSpec
from MaxText.model.weights import ONES, ZEROS, declare


class Norm(nnx.Module):
    """RMSNorm or LayerNorm over the last axis, computed in float32. With `heads`, over the last two together."""

    def __init__(self, size: int, spec: NormSpec, heads: int = 0) -> None:
        self.spec = spec
        self.reduced = (-2, -1) if heads else (-1,)
        shape = (heads, size) if heads else (size,)
        axes = ("heads", "kv") if heads else ("norm",)
        self.scale = declare(shape, axes, ZEROS if spec.zero_centered else ONES, "vector")
        if spec.layer_norm:
            self.bias = declare(shape, axes, ZEROS, "vector")

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.spec.layer_norm:
            y -= y.mean(self.reduced, keepdims=True)
        y = unit_rms(y, self.spec.epsilon, self.reduced)
        scale = self.scale[...].astype(jnp.float32)
        y *= 1 + scale if self.spec.zero_centered else scale
        if self.spec.layer_norm:
            y += self.bias[...]
        return y.astype(x.dtype)


def unit_rms(x: jax.Array, epsilon: float, axes: tuple[int, ...] = (-1,)) -> jax.Array:
    """Returns `x` in float32, with a root mean square of 1 along these axes."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + epsilon)
