"""Batched products of a fixed number of tiles, so that a GPU never asks the host how often to loop.

Every run is padded to whole tiles, and so each tile has one matrix. A trip gathers the matrices of several tiles and
multiplies them in one call. The number of tiles is that of the worst case.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.grouped_matmul.runs import groups_of_tiles, rows_in_tiles
from MaxText.kernels.matmul import Matmul

# Gathering a matrix takes an H100 as long as multiplying it by about this many rows: 4 bytes moved at 3 TB/s for each
# weight, against 2 FLOPs a row at 700 TFLOP/s.
_GATHER_IN_ROWS = 470
_LARGEST_WASTE = 0.5  # Padding, as a share of the rows. It costs memory as well as time.
_GATHERED_WEIGHTS = 2**27  # In one trip.


@dataclasses.dataclass(frozen=True)
class Batched:
    """A `grouped_matmul.Kernel`."""

    matmul: Matmul
    tile: int  # In rows.

    @classmethod
    def for_rows(cls, matmul: Matmul, rows: int, groups: int) -> "Batched":
        """Chooses the tile for which padding and gathering together cost least."""
        even_run = rows / groups
        best = min(math.sqrt(_GATHER_IN_ROWS * even_run), _LARGEST_WASTE * even_run)
        unit = 128 if best >= 128 else 8
        return cls(matmul, max(int(best) // unit * unit, 1))

    @property
    def dtype(self) -> jnp.dtype:
        return self.matmul.dtype

    @property
    def alignment(self) -> int:
        return self.tile

    def padded_rows(self, rows: int, groups: int) -> int:
        return rows_in_tiles(rows, groups, self.tile)

    def forward(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return self._products("mk,kn->mn", x, weights, sizes)

    def input_grad(self, grad: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return self._products("mn,kn->mk", grad, weights, sizes)

    def weight_grad(self, x: jax.Array, grad: jax.Array, sizes: jax.Array) -> jax.Array:
        """Adds each tile's outer product to its group's sum, one tile after another, which is deterministic."""
        groups, in_use = self._groups_of_tiles(len(x), sizes)

        def add(total: jax.Array, tile: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            rows, grads, group, used = tile
            product = jnp.where(used, self._einsum("mk,mn->kn", rows, grads), 0)
            return lax.dynamic_update_index_in_dim(total, total[group] + product, group, 0), None

        zeros = jnp.zeros((len(sizes), x.shape[1], grad.shape[1]), jnp.float32)
        return lax.scan(add, zeros, (self._tiles(x), self._tiles(grad), groups, in_use))[0]

    def _products(self, equation: str, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        groups, _ = self._groups_of_tiles(len(x), sizes)
        # Products of 8-bit operands have yet to be scaled, and would overflow float16.
        result_dtype = jnp.float32 if x.dtype.itemsize == 1 else x.dtype

        def multiply(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
            rows, group = tile
            return self._einsum(equation, rows, weights[group]).astype(result_dtype)

        at_once = min(max(_GATHERED_WEIGHTS // math.prod(weights.shape[1:]), 1), len(groups))
        y = lax.map(multiply, (self._tiles(x), groups), batch_size=at_once if at_once > 1 else None)
        return y.reshape(len(x), -1)

    def _einsum(self, equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
        if a.dtype.itemsize == 1:
            return jnp.einsum(equation, a, b, preferred_element_type=jnp.float32)
        return self.matmul.wide(equation, a, b)

    def _tiles(self, x: jax.Array) -> jax.Array:
        return x.reshape(-1, self.tile, x.shape[1])

    def _groups_of_tiles(self, rows: int, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each tile's group, and whether it lies in a run at all."""
        groups = groups_of_tiles(rows, sizes, self.tile)
        return jnp.minimum(groups, len(sizes) - 1), groups < len(sizes)
