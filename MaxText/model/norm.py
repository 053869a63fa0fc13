"""RMSNorm and LayerNorm over the last axis, computed in float32."""

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.spec import NormSpec
from MaxText.model.weights import ZEROS, Init, declare


class Norm(nnx.Module):
    def __init__(self, size: int, spec: NormSpec) -> None:
        self.spec = spec
        self.scale = declare((size,), ("norm",), ZEROS if spec.zero_centered else Init("constant", 1.0))
        if spec.layer_norm:
            self.bias = declare((size,), ("norm",), ZEROS)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.spec.layer_norm:
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.spec.epsilon)
        scale = self.scale[...].astype(jnp.float32)
        y *= 1 + scale if self.spec.zero_centered else scale
        return (y + self.bias[...] if self.spec.layer_norm else y).astype(x.dtype)
