"""JAX's megablox kernel for TPUs. Elsewhere it runs in the Pallas interpreter, which serves tests."""

import dataclasses
import importlib
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.kernels.matmul import Matmul

_TILE_ROWS = 512
_TILE_ROW_BYTES = 2048  # Wider tiles would not fit the TPU's vector memory.


@dataclasses.dataclass(frozen=True)
class Megablox:
    """A `grouped_matmul.Kernel`. It has no 8-bit form, so it widens such operands, which loses nothing."""

    matmul: Matmul

    @property
    def dtype(self) -> jnp.dtype:
        return self.matmul.dtype

    @property
    def alignment(self) -> int:
        return 1

    def padded_rows(self, rows: int, groups: int) -> int:
        tile = _TILE_ROWS if rows > _TILE_ROWS else 128
        return rows + -rows % tile

    def forward(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return self._call("gmm", x, weights, sizes)

    def input_grad(self, grad: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return self._call("gmm", grad, weights, sizes, transpose_rhs=True)

    def weight_grad(self, x: jax.Array, grad: jax.Array, sizes: jax.Array) -> jax.Array:
        return self._call("tgmm", x.T, grad, sizes)

    def _call(self, name: str, a: jax.Array, b: jax.Array, sizes: jax.Array, **options: Any) -> jax.Array:
        # Pallas takes a second to import. Its package hides this module behind a function of the same name.
        kernels = importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")
        dtype = jnp.dtype(jnp.bfloat16 if self.dtype == jnp.bfloat16 else jnp.float32)  # The only two that it takes.
        tiling = _tiling_bfloat16 if dtype == jnp.bfloat16 else _tiling_float32
        interpret = self.matmul.platform != "tpu"
        kernel = getattr(kernels, name)
        return kernel(a.astype(dtype), b.astype(dtype), sizes, dtype, tiling, interpret=interpret, **options)


def _tiling_bfloat16(rows: int, inputs: int, outputs: int) -> tuple[int, int, int]:
    return _tiling(rows, inputs, outputs, _TILE_ROW_BYTES // 2)


def _tiling_float32(rows: int, inputs: int, outputs: int) -> tuple[int, int, int]:
    return _tiling(rows, inputs, outputs, _TILE_ROW_BYTES // 4)


def _tiling(rows: int, inputs: int, outputs: int, widest: int) -> tuple[int, int, int]:
    return min(rows, _TILE_ROWS), min(inputs, widest), min(outputs, widest)
