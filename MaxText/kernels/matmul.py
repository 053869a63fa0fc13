"""The product of activations and weights."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from MaxText.kernels import cpu_matmul
from MaxText.kernels.cpu_matmul import OutputsFirst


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
            return cpu_matmul.bfloat16_einsum(equation, a, b, self.precision)
        return jnp.einsum(
            equation,
            a.astype(self.dtype),
            b.astype(self.dtype),
            precision=self.precision,
            preferred_element_type=jnp.float32,
        )

    def by_head_kernel(self, x: jax.Array, kernel: jax.Array | OutputsFirst) -> jax.Array:
        """Maps [..., embed] to float32 [..., vocabulary]. This product is never quantized."""
        shape = (*x.shape[:-1], kernel.shape[1])
        if isinstance(kernel, OutputsFirst):
            return kernel.product(x.astype(self.dtype).reshape(-1, x.shape[-1])).reshape(shape)
        if self._is_bfloat16_on_cpu:
            return cpu_matmul.bfloat16_product(x.reshape(-1, x.shape[-1]), kernel).reshape(shape)
        return self.wide("...d,dv->...v", x, kernel)

    def transposed(self, x: jax.Array) -> jax.Array:
        """Swaps the last two axes, for a left operand."""
        return self.row_major(self.row_major(x.astype(self.dtype)).mT)

    def row_major(self, x: jax.Array) -> jax.Array:
        """Fixes the memory order of bfloat16 on a CPU. Elsewhere the compiler chooses better."""
        return cpu_matmul.row_major(x) if self._is_bfloat16_on_cpu else x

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
            return cpu_matmul.bfloat16_matmul(rows, matrix)
        return jnp.dot(rows, matrix.astype(self.dtype), precision=self.precision)
