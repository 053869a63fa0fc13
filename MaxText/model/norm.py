"""The normalisation of activations."""

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.spec import NormSpec
from MaxText.model.weights import ONES, ZEROS, declare


class Norm(nnx.Module):
    """RMSNorm or LayerNorm over the last axis, computed in float32."""

    def __init__(self, size: int, spec: NormSpec) -> None:
        self.spec = spec
        self.scale = declare((size,), ("norm",), ZEROS if spec.zero_centered else ONES, "vector")
        if spec.layer_norm:
            self.bias = declare((size,), ("norm",), ZEROS, "vector")

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.spec.layer_norm:
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.spec.epsilon)
        scale = self.scale[...].astype(jnp.float32)
        y *= 1 + scale if self.spec.zero_centered else scale
        if self.spec.layer_norm:
            y += self.bias[...]
        return y.astype(x.dtype)
