"""tokamax's Mosaic GPU kernel, which reads each matrix where it lies and pads no run."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.devices import compute_capability, import_tokamax
from MaxText.kernels.matmul import Matmul

_TILE = 128
_TRANSPOSED_WEIGHTS = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), (0,), (0,))
_OVER_THE_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


@dataclasses.dataclass(frozen=True)
class Mosaic:
    """A `grouped_matmul.Kernel`. It widens 8-bit operands to bfloat16, which loses nothing."""

    matmul: Matmul

    @staticmethod
    def obstacle(matmul: Matmul, device: Any, weights: jax.Array) -> str:
        """Returns what the kernel cannot do here, or nothing."""
        if int(compute_capability(device)) != 9:
            return "has a backward pass only for Hopper GPUs"
        if matmul.dtype != jnp.bfloat16:
            return "needs dtype=bfloat16"
        if any(size % _TILE for size in weights.shape[1:]):
            return f"needs widths that are multiples of {_TILE} on each device"
        return ""

    @property
    def dtype(self) -> jnp.dtype:
        return self.matmul.dtype

    @property
    def alignment(self) -> int:
        return 1

    def padded_rows(self, rows: int, groups: int) -> int:
        return rows + -rows % _TILE

    def forward(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return self._call(x, weights.mT, sizes, _TRANSPOSED_WEIGHTS)

    def input_grad(self, grad: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return self._call(grad, weights, sizes, _TRANSPOSED_WEIGHTS)

    def weight_grad(self, x: jax.Array, grad: jax.Array, sizes: jax.Array) -> jax.Array:
        # The last run's tile overhangs into rows that may hold anything.
        in_use = jnp.arange(len(x))[:, None] < sizes.sum()
        return self._call(jnp.where(in_use, x, 0), jnp.where(in_use, grad, 0), sizes, _OVER_THE_ROWS)

    def _call(self, a: jax.Array, b: jax.Array, sizes: jax.Array, dimensions: Any) -> jax.Array:
        tokamax = import_tokamax("grouped_matmul")
        a = a.astype(self.dtype)
        b = b.astype(self.dtype)
        return tokamax.ragged_dot_general(a, b, sizes, dimensions, implementation="mosaic")
