"""Products in 8-bit floating point, forward and backward, with one scale for each tensor."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_OPERAND = jnp.float8_e4m3fn
_GRADIENT = jnp.float8_e5m2  # Gradients need the wider range.


class Scaled(NamedTuple):
    """A tensor as `values * scale`."""

    values: jax.Array  # 8 bits each.
    scale: jax.Array  # A float32 scalar.


@dataclasses.dataclass(frozen=True)
class Fp8:
    """The recipe. A bound is the magnitude that maps to the type's largest value; None takes the tensor's own."""

    input_bound: float | None = None
    weight_bound: float | None = None
    grad_bound: float | None = None

    def __call__(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        """Multiplies [tokens, inputs] by [inputs, outputs]."""
        return product(self, _DenseProducts(x.dtype), x, weight, None)


@dataclasses.dataclass(frozen=True)
class _DenseProducts:
    dtype: jnp.dtype

    def forward(self, x: jax.Array, weight: jax.Array, _: None) -> jax.Array:
        return _dot(x, weight, 1, 0)

    def input_grad(self, grad: jax.Array, weight: jax.Array, _: None) -> jax.Array:
        return _dot(grad, weight, 1, 1)

    def weight_grad(self, x: jax.Array, grad: jax.Array, _: None) -> jax.Array:
        return _dot(x, grad, 0, 0)


def _dot(a: jax.Array, b: jax.Array, axis_of_a: int, axis_of_b: int) -> jax.Array:
    return lax.dot_general(a, b, (((axis_of_a,), (axis_of_b,)), ((), ())), preferred_element_type=jnp.float32)


def quantize(x: jax.Array, dtype: Any, bound: float | None) -> Scaled:
    """Rounds to the type. What lies beyond the bound is clipped, but what is not finite stays so."""
    wide = x.astype(jnp.float32)
    largest = float(jnp.finfo(dtype).max)
    magnitude = jnp.abs(wide).max() if bound is None else jnp.float32(bound)
    scale = jnp.where(magnitude == 0, 1.0, magnitude / largest)
    clipped = jnp.where(jnp.isfinite(wide), jnp.clip(wide / scale, -largest, largest), jnp.nan)
    return Scaled(clipped.astype(dtype), scale)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def product(recipe: Fp8, products: Any, x: jax.Array, weight: jax.Array, sizes: jax.Array | None) -> jax.Array:
    """Runs a kernel on quantized operands, and gives a result of their original type, `products.dtype`.

    `products` has the three methods of `grouped_matmul.Kernel`. The backward pass goes straight through the rounding,
    and keeps the operands in 8 bits.
    """
    return _forward(recipe, products, x, weight, sizes)[0]


def _forward(recipe: Fp8, products: Any, x: jax.Array, weight: jax.Array, sizes: Any) -> tuple[jax.Array, Any]:
    small_x = quantize(x, _OPERAND, recipe.input_bound)
    small_weight = quantize(weight, _OPERAND, recipe.weight_bound)
    y = _rescaled(products.forward, small_x, small_weight, sizes)
    return y.astype(products.dtype), (small_x, small_weight, sizes)


def _backward(recipe: Fp8, products: Any, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x, weight, sizes = saved
    small_grad = quantize(grad, _GRADIENT, recipe.grad_bound)
    input_grad = _rescaled(products.input_grad, small_grad, weight, sizes)
    weight_grad = _rescaled(products.weight_grad, x, small_grad, sizes)
    return input_grad.astype(products.dtype), weight_grad.astype(products.dtype), None


def _rescaled(multiply: Callable[..., jax.Array], a: Scaled, b: Scaled, sizes: Any) -> jax.Array:
    return multiply(a.values, b.values, sizes) * (a.scale * b.scale)


product.defvjp(_forward, _backward)
