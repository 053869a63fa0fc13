"""tokamax's Mosaic GPU kernel, which reads each matrix where it lies.

It masks the rows of a tile that belong to no run by a product, which keeps a NaN. So runs start on whole tiles.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.devices import compute_capability, import_tokamax, stating_flops
from MaxText.kernels.grouped_matmul.runs import rows_in_tiles
from MaxText.kernels.matmul import Matmul

_TILE = 128
_WIDTH_MULTIPLE = 64
_TRANSPOSED_WEIGHTS = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), (0,), (0,))
_OVER_THE_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


@dataclasses.dataclass(frozen=True)
class Mosaic:
    """A `grouped_matmul.Kernel`. It widens 8-bit operands to bfloat16, which loses nothing."""

    matmul: Matmul
    rows_in_use: int  # If the router spreads the tokens evenly.

    @staticmethod
    def obstacle(matmul: Matmul, device: Any, widths: tuple[int, ...]) -> str:
        """Returns what the kernel cannot do here, or nothing."""
        import_tokamax("grouped_matmul")
        if int(compute_capability(device)) != 9:
            return "has a backward pass only for Hopper GPUs"
        if matmul.dtype != jnp.bfloat16:
            return "needs dtype=bfloat16"
        if any(width % _WIDTH_MULTIPLE for width in widths):
            return f"needs widths that are multiples of {_WIDTH_MULTIPLE} on each device"
        return ""

    @property
    def dtype(self) -> jnp.dtype:
        return self.matmul.dtype

    @property
    def alignment(self) -> int:
        return _TILE

    def padded_rows(self, rows: int, groups: int) -> int:
        return rows_in_tiles(rows, groups, _TILE)

    def forward(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return self._call(x, weights.mT, sizes, _TRANSPOSED_WEIGHTS)

    def input_grad(self, grad: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return self._call(grad, weights, sizes, _TRANSPOSED_WEIGHTS)

    def weight_grad(self, x: jax.Array, grad: jax.Array, sizes: jax.Array) -> jax.Array:
        return self._call(x, grad, sizes, _OVER_THE_ROWS)

    def _call(self, a: jax.Array, b: jax.Array, sizes: jax.Array, dimensions: Any) -> jax.Array:
        tokamax = import_tokamax("grouped_matmul")
        a = a.astype(self.dtype)
        b = b.astype(self.dtype)
        with stating_flops("grouped_matmul", 2 * self.rows_in_use * a.shape[1] * b.shape[1]):
            return tokamax.ragged_dot_general(a, b, sizes, dimensions, implementation="mosaic_gpu")
