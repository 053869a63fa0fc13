"""The dense feed-forward layer."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.dense import Dense
from MaxText.model.execution import Execution
from MaxText.model.spec import MlpSpec, ModelSpec
from MaxText.model.weights import Init

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "linear": lambda x: x,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
}


class Mlp(nnx.Module):
    def __init__(self, spec: MlpSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec, self.execution = spec, execution
        embed, hidden, count = {"embed": model.embed}, {"mlp": spec.hidden}, len(spec.activations)
        self.inputs = ("wi",) if spec.fused or count == 1 else tuple(f"wi_{index}" for index in range(count))
        outputs = {"num_activations": count} | hidden if spec.fused else hidden
        first, last = mlp_inits(spec.hidden, model)
        for name in self.inputs:
            setattr(self, name, Dense(embed, outputs, first, execution.matmul, spec.bias))
        self.wo = Dense(hidden, embed, last, execution.matmul, spec.bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        projections = [getattr(self, name)(x) for name in self.inputs]
        if self.spec.fused:
            projections = list(jnp.unstack(projections[0], axis=-2))
        hidden = activate(projections, self.spec.activations, self.execution)
        hidden = self.execution.layout.constrain(hidden, ("activation_batch", "activation_length", "activation_mlp"))
        return checkpoint_name(self.wo(hidden), "mlpwo")


def mlp_inits(hidden: int, model: ModelSpec) -> tuple[Init, Init]:
    """For the input projections and for the output projection."""
    return model.init(Init("truncated", model.embed**-0.5)), model.init(Init("truncated", hidden**-0.5), True)


def activate(projections: Sequence[jax.Array], activations: Sequence[str], execution: Execution) -> jax.Array:
    """The product of the activated projections."""
    dtype = jnp.float32 if execution.precision.activations_in_float32 else execution.dtype
    first, *rest = (
        _ACTIVATIONS[name](checkpoint_name(x, f"mlpwi_{min(index, 1)}").astype(dtype))
        for index, (name, x) in enumerate(zip(activations, projections, strict=True))
    )
    return math.prod(rest, start=first).astype(execution.dtype)
