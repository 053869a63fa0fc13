"""A grouped matmul for Hopper GPUs, in 16 or 8 bits, which reads each matrix where it lies.

Runs start on a tile of 128 rows, so that a tile has one matrix. That costs a run what a tile across two runs would.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.kernels.devices import compute_capability, stating_flops
from MaxText.kernels.grouped_matmul.runs import groups_of_tiles, rows_in_tiles
from MaxText.kernels.matmul import Matmul

_TILE = 128
_WIDTH_MULTIPLE = 64
_INPUTS = 1
_OUTPUTS = 2


@dataclasses.dataclass(frozen=True)
class Hopper:
    """A `grouped_matmul.Kernel`. Each product also takes a scale for its result, which fp8 needs."""

    matmul: Matmul
    rows_in_use: int  # If the router spreads the tokens evenly.
    # The axis of the weights that comes first in memory. An all-gather leaves its own there, so that spares a copy.
    outer_axis: int = _INPUTS

    @staticmethod
    def obstacle(matmul: Matmul, device: Any, widths: tuple[int, ...]) -> str:
        """Returns what the kernel cannot do here, or nothing."""
        if int(compute_capability(device)) != 9:
            return "needs a Hopper GPU"
        if matmul.dtype.itemsize != 2:
            return "needs dtype=bfloat16 or float16"
        if any(width % _WIDTH_MULTIPLE or width < _TILE for width in widths):
            return f"needs widths on each device that are multiples of {_WIDTH_MULTIPLE}, from {_TILE} on"
        return ""

    @property
    def dtype(self) -> jnp.dtype:
        return self.matmul.dtype

    @property
    def alignment(self) -> int:
        return _TILE

    def padded_rows(self, rows: int, groups: int) -> int:
        return rows_in_tiles(rows, groups, _TILE)

    def forward(self, x: jax.Array, weights: jax.Array, sizes: jax.Array, scale: Any = 1.0) -> jax.Array:
        return self._rows_product(x, weights, _INPUTS, sizes, scale)

    def input_grad(self, grad: jax.Array, weights: jax.Array, sizes: jax.Array, scale: Any = 1.0) -> jax.Array:
        return self._rows_product(grad, weights, _OUTPUTS, sizes, scale)

    def weight_grad(self, x: jax.Array, grad: jax.Array, sizes: jax.Array, scale: Any = 1.0) -> jax.Array:
        from MaxText.kernels.grouped_matmul import hopper_kernels  # Pallas takes a second to import.

        a, b = (x, grad) if self.outer_axis == _INPUTS else (grad, x)
        rows_axis = 0
        if x.dtype.itemsize == 1:  # In 8 bits, `wgmma` sums only over the last axis of both operands.
            a, b, rows_axis = a.T, b.T, 1
        bounds = jnp.cumulative_sum(sizes, include_initial=True)
        with self._stating_flops(x, x.shape[1] * grad.shape[1]):
            result = hopper_kernels.outer_products(a, b, rows_axis, bounds, _as_operand(scale), self.dtype)
        return result.transpose((1, 0, 2) if self.outer_axis == _INPUTS else (1, 2, 0))

    def _rows_product(self, x: jax.Array, weights: jax.Array, summed: int, sizes: jax.Array, scale: Any) -> jax.Array:
        from MaxText.kernels.grouped_matmul import hopper_kernels

        kept = _INPUTS + _OUTPUTS - summed
        summed_is_last = self.outer_axis == kept or x.dtype.itemsize == 1
        stored = weights.astype(weights.dtype if x.dtype.itemsize == 1 else x.dtype)
        stored = stored.transpose((kept, 0, summed) if summed_is_last else (summed, 0, kept))
        groups = groups_of_tiles(len(x), sizes, _TILE)
        with self._stating_flops(x, weights[0].size):
            return hopper_kernels.rows_product(x, stored, int(summed_is_last), groups, _as_operand(scale), self.dtype)

    def _stating_flops(self, x: jax.Array, matrix_size: int) -> Any:
        kind = "fp8_grouped_matmul" if x.dtype.itemsize == 1 else "grouped_matmul"
        return stating_flops(kind, 2 * self.rows_in_use * matrix_size)


def _as_operand(scale: Any) -> jax.Array:
    return jnp.full(1, scale, jnp.float32)
