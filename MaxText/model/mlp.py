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
from MaxText.model.spec import MlpSpec, ModelSpec, MoeSpec
from MaxText.model.weights import Init

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "linear": lambda x: x,
    "linear_plus_one": lambda x: x + 1,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
}


class Mlp(nnx.Module):
    """wo(f(wi_0(x)) * g(wi_1(x)) * ...), with one input projection for each activation. [silu, linear] is SwiGLU."""

    def __init__(self, spec: MlpSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec = spec
        self.execution = execution
        embed = {"embed": model.embed}
        hidden = {"mlp": spec.hidden}
        count = len(spec.activations)
        input_init, output_init = mlp_inits(spec.hidden, model)

        self.input_names = ("wi",) if spec.fused or count == 1 else tuple(f"wi_{index}" for index in range(count))
        outputs = {"num_activations": count, **hidden} if spec.fused else hidden
        for name in self.input_names:
            setattr(self, name, Dense(embed, outputs, input_init, execution.matmul, spec.bias, spec.fused))
        self.wo = Dense(hidden, embed, output_init, execution.matmul, spec.bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [batch, length, embed] to the same shape."""
        projections = [getattr(self, name)(x) for name in self.input_names]
        if self.spec.fused:
            projections = list(jnp.unstack(projections[0], axis=-2))
        hidden = activate(projections, self.spec, self.execution)
        hidden = self.execution.layout.constrain(hidden, ("activation_batch", "activation_length", "activation_mlp"))
        return checkpoint_name(self.wo(hidden), "mlpwo")


def mlp_inits(hidden: int, model: ModelSpec) -> tuple[Init, Init]:
    """Returns the initialisers of the input projections and of the output projection."""
    input_init = model.init(Init("truncated", model.embed**-0.5))
    output_init = model.init(Init("truncated", hidden**-0.5), ends_branch=True)
    return input_init, output_init


def activate(projections: Sequence[jax.Array], spec: MlpSpec | MoeSpec, execution: Execution) -> jax.Array:
    """Returns the product of the activated projections, each of which is [..., hidden]."""
    dtype = jnp.float32 if execution.precision.activations_in_float32 else execution.dtype
    factors = []
    for index, (name, projection) in enumerate(zip(spec.activations, projections, strict=True)):
        projection = checkpoint_name(projection, "mlpwi_0" if index == 0 else "mlpwi_1")
        if spec.limit:
            projection = jnp.clip(projection, None if index == 0 else -spec.limit, spec.limit)
        factors.append(_ACTIVATIONS[name](projection.astype(dtype)))
    return math.prod(factors[1:], start=factors[0]).astype(execution.dtype)
