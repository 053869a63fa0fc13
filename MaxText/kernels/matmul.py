"""The matmul of activations and weights, with the forms in which XLA computes it fastest on a CPU."""

import dataclasses
import functools
import math
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

_CPU_INFO = Path("/proc/cpuinfo")
_FEW_ROWS = 32  # With no more, as in decoding, a product takes as long as its pass over the weight.
_TERMS_AT_ONCE = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OutputsFirst:
    """A float32 weight that is stored transposed, for decoding.

    XLA repacks the right operand in every product, which for a few rows costs more than the product. This one can be
    the left operand.
    """

    matrix: jax.Array  # [outputs, inputs]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # [*inputs, *outputs]

    @classmethod
    def of(cls, weight: jax.Array, contracted: int = 1) -> "OutputsFirst":
        return cls(weight.reshape(math.prod(weight.shape[:contracted]), -1).T, weight.shape)

    def __getitem__(self, index: Any) -> jax.Array:
        return self.matrix.T.reshape(self.shape)[index]

    def product(self, x: jax.Array) -> jax.Array:
        """Maps [rows, inputs] to [rows, outputs]."""
        if len(x) > _FEW_ROWS:
            return jnp.einsum("mk,nk->mn", x, self.matrix)
        return lax.optimization_barrier(self.matrix @ x.T).T  # Without the barrier, XLA swaps the operands back.


@functools.cache
def emulates_bfloat16() -> bool:
    """Tells whether this is an x86 processor that is known to have no bfloat16 instructions."""
    return platform.machine() == "x86_64" and _CPU_INFO.exists() and "bf16" not in _CPU_INFO.read_text()


def bfloat16_einsum(equation: str, a: jax.Array, b: jax.Array, precision: str = "default") -> jax.Array:
    """Rounds the operands to bfloat16, and returns float32: the form for which XLA uses bfloat16 instructions."""
    if emulates_bfloat16():  # The same values in float32 are then multiplied 1.6 times as fast.
        return jnp.einsum(equation, _rounded(a), _rounded(b), precision=precision)
    return _native_einsum(equation, a, b, precision)


def bfloat16_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Maps [rows, inputs] to float32 [rows, outputs], with both operands rounded to bfloat16."""
    if len(x) > _FEW_ROWS:
        return bfloat16_einsum("mk,kn->mn", x, weight)
    # JAX 0.10 would first widen the whole weight.
    if len(x) == 1 and len(weight) % _TERMS_AT_ONCE == 0 and jax.__version_info__ >= (0, 12):
        return _one_row(x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16))
    return _native_einsum("mk,kn->mn", x, weight)


def bfloat16_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Is `bfloat16_product` with a bfloat16 result, and with a backward pass of such products."""
    return _matmul(x, weight, weight.dtype)


def row_major(x: jax.Array) -> jax.Array:
    """Fixes the memory order. A left operand in another is multiplied at float32 speed."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _rounded(x: jax.Array) -> jax.Array:
    """XLA would drop a cast there and back."""
    bits = jnp.finfo(jnp.bfloat16)
    return lax.reduce_precision(x.astype(jnp.float32), bits.nexp, bits.nmant)


def _native_einsum(equation: str, a: jax.Array, b: jax.Array, precision: str = "default") -> jax.Array:
    a = a.astype(jnp.bfloat16)
    b = b.astype(jnp.bfloat16)
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=jnp.float32)


def _one_row(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Reads the weight once, in one loop that adds several terms at a time. XLA's own product would copy it first."""
    # Each term comes from its own block of rows, so that the loop reads a few long streams.
    x = x.astype(jnp.float32).reshape(_TERMS_AT_ONCE, -1, 1)
    blocks = weight.reshape(_TERMS_AT_ONCE, x.shape[1], -1)
    partial_sums = sum(x[term] * blocks[term].astype(jnp.float32) for term in range(_TERMS_AT_ONCE))
    return lax.optimization_barrier(partial_sums).sum(0, keepdims=True)


def _narrow(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns a product in bfloat16. JAX 0.12 rounds inside the product; 0.10 would then run at float32 speed."""
    if jax.__version_info__ >= (0, 12) and not emulates_bfloat16():
        return jnp.einsum(equation, a, b, precision="default")
    return bfloat16_einsum(equation, a, b).astype(jnp.bfloat16)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: jax.Array, weight: jax.Array, weight_dtype: jnp.dtype) -> jax.Array:
    """Autodiff would give the backward products a float32 operand, and with it float32 speed."""
    return bfloat16_product(x, weight).astype(x.dtype)


def _forward(x: jax.Array, weight: jax.Array, _: jnp.dtype) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    weight = weight.astype(x.dtype)
    return _narrow("mk,kn->mn", x, weight), (x, weight)


def _backward(
    weight_dtype: jnp.dtype, saved: tuple[jax.Array, jax.Array], grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    weight_grad = bfloat16_einsum("km,mn->kn", row_major(row_major(x).T), grad)
    return _narrow("mn,kn->mk", grad, weight), weight_grad.astype(weight_dtype)


_matmul.defvjp(_forward, _backward)


@dataclasses.dataclass(frozen=True)
class Matmul:
    """Contracts the last axes of `x` with the first axes of a weight, on operands of `dtype`."""

    dtype: jnp.dtype
    precision: str
    platform: str
    quantized: Callable[[jax.Array, jax.Array], jax.Array] | None = None  # Replaces the product of two matrices.

    def __call__(self, x: jax.Array, weight: jax.Array | OutputsFirst, contracted: int = 1) -> jax.Array:
        x = x.astype(self.dtype)
        if self.platform != "cpu" and not self.quantized:
            return jnp.tensordot(x, weight[...].astype(self.dtype), contracted, precision=self.precision)
        # With more than two axes, a CPU transposes each gradient one element at a time before it multiplies by it.
        rows = x.reshape(-1, math.prod(weight.shape[:contracted]))
        return self._of_rows(rows, weight).reshape(*x.shape[:-contracted], *weight.shape[contracted:])

    def wide(self, equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
        """Returns an einsum with a float32 result."""
        if self._is_bfloat16_on_cpu:
            return bfloat16_einsum(equation, a, b, self.precision)
        return jnp.einsum(
            equation,
            a.astype(self.dtype),
            b.astype(self.dtype),
            precision=self.precision,
            preferred_element_type=jnp.float32,
        )

    def narrow(self, equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
        """Returns an einsum that an accelerator rounds to `dtype`, which halves its traffic and its gradient's."""
        if self.platform == "cpu":
            return self.wide(equation, a, b)
        return jnp.einsum(equation, a.astype(self.dtype), b.astype(self.dtype), precision=self.precision)

    def by_head_kernel(self, x: jax.Array, kernel: jax.Array | OutputsFirst) -> jax.Array:
        """Maps [..., embed] to float32 [..., vocabulary]. This product is never quantized."""
        shape = (*x.shape[:-1], kernel.shape[1])
        if isinstance(kernel, OutputsFirst):
            return kernel.product(x.astype(self.dtype).reshape(-1, x.shape[-1])).reshape(shape)
        if self._is_bfloat16_on_cpu:
            return bfloat16_product(x.reshape(-1, x.shape[-1]), kernel).reshape(shape)
        return self.wide("...d,dv->...v", x, kernel)

    def transposed(self, x: jax.Array) -> jax.Array:
        """Swaps the last two axes, for a left operand."""
        return self.row_major(self.row_major(x.astype(self.dtype)).mT)

    def row_major(self, x: jax.Array) -> jax.Array:
        """Fixes the memory order of bfloat16 on a CPU. Elsewhere the compiler chooses better."""
        return row_major(x) if self._is_bfloat16_on_cpu else x

    @property
    def _is_bfloat16_on_cpu(self) -> bool:
        return self.platform == "cpu" and self.dtype == jnp.bfloat16

    def _of_rows(self, rows: jax.Array, weight: jax.Array | OutputsFirst) -> jax.Array:
        if isinstance(weight, OutputsFirst):
            return weight.product(rows)
        matrix = weight.reshape(rows.shape[1], -1)
        if self.quantized:
            return self.quantized(rows, matrix.astype(self.dtype))
        if self._is_bfloat16_on_cpu:
            return bfloat16_matmul(rows, matrix)
        return jnp.dot(rows, matrix.astype(self.dtype), precision=self.precision)
