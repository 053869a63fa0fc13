"""The plain layers: a linear map between named axes, the norms, and the dense feed-forward layer."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.matmul import Matmul
from MaxText.model.execution import Execution
from MaxText.model.lora import Adapted
from MaxText.model.spec import MlpSpec, ModelSpec, MoeSpec, NormSpec
from MaxText.model.weights import ONES, ZEROS, Init, declare, freeze


class Dense(nnx.Module):
    """Maps [..., *inputs] to [..., *outputs]. `inputs` and `outputs` give the size of each logical axis, in order.

    With `fused`, the first output axis holds separate projections, such as the query, the key and the value.
    """

    def __init__(
        self,
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        init: Init,
        matmul: Matmul,
        bias: bool = False,
        fused: bool = False,
    ) -> None:
        self.matmul = matmul
        self.contracted = len(inputs)
        self.has_bias = bias
        self.kernel = declare(
            shape=(*inputs.values(), *outputs.values()),
            axes=(*inputs, *outputs),
            init=init,
            role="matrix",
            input_axes=tuple(range(len(inputs))),
            batch_axes=(len(inputs),) if fused else (),
        )
        if bias:
            self.bias = declare(tuple(outputs.values()), tuple(outputs), ZEROS, "vector")

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.kernel.get_value()
        y = kernel.product(self.matmul, x) if isinstance(kernel, Adapted) else self.matmul(x, kernel, self.contracted)
        if self.has_bias:
            y += self.bias[...].astype(y.dtype)
        return y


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


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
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


class Xielu(nnx.Module):
    """xIELU, an activation with two learned slopes: quadratic above 0, and an integral of ELU below."""

    def __init__(self) -> None:
        def scalar(value: float) -> Any:
            return declare((1,), (None,), Init("constant", value), "vector")

        # Both slopes start at 0.8. They are stored before their softplus.
        self.alpha_p = scalar(math.log(math.expm1(0.8)))
        self.alpha_n = scalar(math.log(math.expm1(0.3)))
        self.beta = freeze(scalar(0.5))
        self.eps = freeze(scalar(-1e-6))

    def __call__(self, x: jax.Array) -> jax.Array:
        alpha_p, alpha_n, beta, eps, wide = (
            each[...].astype(jnp.float32) for each in (self.alpha_p, self.alpha_n, self.beta, self.eps, x)
        )
        above = jax.nn.softplus(alpha_p) * jnp.square(wide)
        below = (beta + jax.nn.softplus(alpha_n)) * (jnp.expm1(jnp.minimum(wide, eps)) - wide)
        return (jnp.where(wide > 0, above, below) + beta * wide).astype(x.dtype)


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
        if "xielu" in spec.activations:
            self.xielu = Xielu()

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [batch, length, embed] to the same shape."""
        projections = [getattr(self, name)(x) for name in self.input_names]
        if self.spec.fused:
            projections = list(jnp.unstack(projections[0], axis=-2))
        functions = dict(ACTIVATIONS)
        if "xielu" in self.spec.activations:
            functions["xielu"] = self.xielu
        hidden = activate(projections, self.spec, self.execution, functions)
        hidden = self.execution.layout.constrain(hidden, ("activation_batch", "activation_length", "activation_mlp"))
        return checkpoint_name(self.wo(hidden), "mlpwo")


def mlp_inits(hidden: int, model: ModelSpec) -> tuple[Init, Init]:
    """Returns the initialisers of the input projections and of the output projection."""
    input_init = model.init(Init("truncated", model.embed**-0.5))
    output_init = model.init(Init("truncated", hidden**-0.5), ends_branch=True)
    return input_init, output_init


def activate(
    projections: Sequence[jax.Array],
    spec: MlpSpec | MoeSpec,
    execution: Execution,
    functions: Mapping[str, Callable[[jax.Array], jax.Array]] = ACTIVATIONS,
) -> jax.Array:
    """Returns the product of the activated projections, each of which is [..., hidden]."""
    dtype = jnp.float32 if execution.precision.activations_in_float32 else execution.dtype
    factors = []
    for index, (name, projection) in enumerate(zip(spec.activations, projections, strict=True)):
        projection = checkpoint_name(projection, "mlpwi_0" if index == 0 else "mlpwi_1")
        if spec.limit:
            projection = jnp.clip(projection, None if index == 0 else -spec.limit, spec.limit)
        factors.append(functions[name](projection.astype(dtype)))
    return math.prod(factors[1:], start=factors[0]).astype(execution.dtype)
