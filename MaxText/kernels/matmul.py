"""The product of activations and weights."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint


@dataclasses.dataclass(frozen=True)
class Matmul:
    """Contracts the last axes of `x` with the first axes of a weight, on operands of `dtype`."""

    dtype: jnp.dtype
    precision: str
    platform: str
    quantized: Callable[[jax.Array, jax.Array], jax.Array] | None = None  # Replaces the product of two matrices.

    def __call__(self, x: jax.Array, weight: jax.Array, contracted: int = 1) -> jax.Array:
        x = x.astype(self.dtype)
        inner = math.prod(weight.shape[:contracted])
        shape = (*x.shape[:-contracted], *weight.shape[contracted:])
        if self.quantized:
            return self.quantized(x.reshape(-1, inner), weight.astype(self.dtype).reshape(inner, -1)).reshape(shape)
        if self.platform == "cpu" and self.dtype == jnp.bfloat16:
            return _cpu_matmul(x.reshape(-1, inner), weight.reshape(inner, -1), weight.dtype).reshape(shape)
        return jnp.tensordot(x, weight.astype(self.dtype), contracted, precision=self.precision)

    def wide(self, equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
        """Returns an einsum with a float32 result, the form in which CPUs use their bfloat16 instructions."""
        return jnp.einsum(
            equation,
            a.astype(self.dtype),
            b.astype(self.dtype),
            precision=self.precision,
            preferred_element_type=jnp.float32,
        )

    def transposed(self, x: jax.Array) -> jax.Array:
        """Swaps the last two axes, for a left operand. A CPU multiplies one that is not row-major in float32."""
        return self.row_major(self.row_major(x.astype(self.dtype)).mT)

    def row_major(self, x: jax.Array) -> jax.Array:
        """Fixes the memory order of bfloat16 on a CPU. Elsewhere the compiler chooses better."""
        if self.platform != "cpu" or self.dtype != jnp.bfloat16:
            return x
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


_CPU = Matmul(jnp.dtype(jnp.bfloat16), "default", "cpu")


def _cpu_narrow(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns a product in bfloat16. JAX 0.12 rounds inside the product; 0.10 would then run at float32 speed."""
    if jax.__version_info__ >= (0, 12):
        return jnp.einsum(equation, a, b, precision="default")
    return _CPU.wide(equation, a, b).astype(a.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _cpu_matmul(x: jax.Array, weight: jax.Array, weight_dtype: jnp.dtype) -> jax.Array:
    """Autodiff would give the backward products a float32 operand, and with it float32 speed."""
    return _CPU.wide("mk,kn->mn", x, weight).astype(x.dtype)  # For the single row of decoding, the faster form.


def _cpu_forward(x: jax.Array, weight: jax.Array, _: jnp.dtype) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    weight = weight.astype(x.dtype)
    return _cpu_narrow("mk,kn->mn", x, weight), (x, weight)


def _cpu_backward(
    weight_dtype: jnp.dtype, saved: tuple[jax.Array, jax.Array], grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    weight_grad = _CPU.wide("km,mn->kn", _CPU.transposed(x), grad)
    return _cpu_narrow("mn,kn->mk", grad, weight), weight_grad.astype(weight_dtype)


_cpu_matmul.defvjp(_cpu_forward, _cpu_backward)
