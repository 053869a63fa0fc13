"""Products in 8-bit floating point, forward and backward, with one scale for each tensor."""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

_OPERAND = jnp.float8_e4m3fn
_GRADIENT = jnp.float8_e5m2  # Gradients need the wider range.
_SCALE = jnp.finfo(jnp.bfloat16)
_SUMMED_AXES = {"forward": ((1,), (0,)), "input_grad": ((1,), (1,)), "weight_grad": ((0,), (0,))}


class Scaled(NamedTuple):
    """A tensor as `values * scale`."""

    values: jax.Array  # 8 bits each.
    scale: jax.Array  # A float32 scalar.


class Products(Protocol):
    """The three products of one kind of matmul. `sizes` are the runs of a grouped one."""

    def in_use(self, x: jax.Array, sizes: Any) -> jax.Array:
        """Sets to zero the rows that must not decide a scale."""

    def multiply(self, which: str, a: Scaled, b: Scaled, sizes: Any) -> jax.Array:
        """Returns the product that `grouped_matmul.Kernel` has a method of this name for, in the compute type."""


@dataclasses.dataclass(frozen=True)
class Fp8:
    """The recipe. A bound is the magnitude that maps to the type's largest value; None takes the tensor's own."""

    input_bound: float | None = None
    weight_bound: float | None = None
    grad_bound: float | None = None
    # cuBLAS applies the scales itself, and so writes its result once, in the compute type. It takes them in that type.
    narrow_scales: bool = False

    def __call__(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        """Multiplies [tokens, inputs] by [inputs, outputs]."""
        return product(self, _DenseProducts(x.dtype, self.narrow_scales), x, weight, None)

    def quantize(self, x: jax.Array, dtype: Any, bound: float | None) -> Scaled:
        """Rounds to the type. What lies beyond the bound is clipped, but what is not finite stays so."""
        wide = x.astype(jnp.float32)
        largest = float(jnp.finfo(dtype).max)
        magnitude = jnp.abs(x).max().astype(jnp.float32) if bound is None else jnp.float32(bound)
        scale = jnp.where(magnitude == 0, 1.0, magnitude / largest)
        if self.narrow_scales:
            scale = lax.reduce_precision(scale, _SCALE.nexp, _SCALE.nmant)
        clipped = jnp.clip(wide / scale, -largest, largest)
        if bound is not None:  # Otherwise the scale itself is not finite.
            clipped = jnp.where(jnp.isfinite(wide), clipped, jnp.nan)
        return Scaled(clipped.astype(dtype), scale)


@dataclasses.dataclass(frozen=True)
class _DenseProducts:
    dtype: jnp.dtype
    narrow_scales: bool

    def in_use(self, x: jax.Array, sizes: None) -> jax.Array:
        return x

    def multiply(self, which: str, a: Scaled, b: Scaled, sizes: None) -> jax.Array:
        dimensions = _SUMMED_AXES[which], ((), ())
        if self.narrow_scales:  # This is the form that the GPU compiler turns into one call in 8 bits.
            left, right = (x.values.astype(self.dtype) * x.scale.astype(self.dtype) for x in (a, b))
            return lax.dot_general(left, right, dimensions)
        unscaled = lax.dot_general(a.values, b.values, dimensions, preferred_element_type=jnp.float32)
        return (unscaled * (a.scale * b.scale)).astype(self.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def product(recipe: Fp8, products: Products, x: jax.Array, weight: jax.Array, sizes: jax.Array | None) -> jax.Array:
    """Runs a matmul on quantized operands. The backward pass goes straight through the rounding, and keeps 8 bits."""
    return _forward(recipe, products, x, weight, sizes)[0]


def _forward(recipe: Fp8, products: Products, x: jax.Array, weight: jax.Array, sizes: Any) -> tuple[jax.Array, Any]:
    small_x = recipe.quantize(products.in_use(x, sizes), _OPERAND, recipe.input_bound)
    small_weight = recipe.quantize(weight, _OPERAND, recipe.weight_bound)
    return products.multiply("forward", small_x, small_weight, sizes), (small_x, small_weight, sizes)


def _backward(recipe: Fp8, products: Products, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x, weight, sizes = saved
    small_grad = recipe.quantize(products.in_use(grad, sizes), _GRADIENT, recipe.grad_bound)
    input_grad = products.multiply("input_grad", small_grad, weight, sizes)
    return input_grad, products.multiply("weight_grad", x, small_grad, sizes), None


product.defvjp(_forward, _backward)
