"""A loop over just as many tiles as the runs need. It suits a CPU; a GPU would wait for the host on every trip."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from MaxText.kernels.matmul import Matmul

_MERGED = 4  # Small tiles in a large one.
_LEAST_TO_MERGE = 16  # Under this size, a second loop is not worth compiling.

# Takes the result so far, a group, the first row of a tile, and which of the tile's rows [tile, 1] are the group's.
Visit = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Loop:
    """A `grouped_matmul.Kernel`. Under `vmap` it takes turns, or a loop would copy its whole buffer on every trip."""

    matmul: Matmul

    @property
    def dtype(self) -> jnp.dtype:
        return self.matmul.dtype

    @property
    def alignment(self) -> int:
        return 1

    def padded_rows(self, rows: int, groups: int) -> int:
        return rows + _small_tile(2 * rows, groups)  # A tile can overhang the last run.

    def forward(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return sequential_vmap(functools.partial(self._products, "mk,kn->mn", weights.shape[2]))(x, weights, sizes)

    def input_grad(self, grad: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return sequential_vmap(functools.partial(self._products, "mn,kn->mk", weights.shape[1]))(grad, weights, sizes)

    def weight_grad(self, x: jax.Array, grad: jax.Array, sizes: jax.Array) -> jax.Array:
        return sequential_vmap(self._outer_products)(x, grad, sizes)

    def _products(self, equation: str, width: int, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        def visit(y: jax.Array, group: jax.Array, first: jax.Array, inside: jax.Array) -> jax.Array:
            rows = lax.dynamic_slice_in_dim(x, first, len(inside))
            old = lax.dynamic_slice_in_dim(y, first, len(inside))
            product = self.matmul.wide(equation, rows, weights[group])
            return lax.dynamic_update_slice_in_dim(y, jnp.where(inside, product.astype(y.dtype), old), first, 0)

        # A CPU would convert the whole of a narrower buffer for every tile that it writes. Products of 8-bit operands
        # have yet to be scaled, and would overflow float16.
        wide = self.matmul.platform == "cpu" or x.dtype.itemsize == 1
        return _over_tiles(len(x), sizes, visit, jnp.zeros((len(x), width), jnp.float32 if wide else x.dtype))

    def _outer_products(self, x: jax.Array, grad: jax.Array, sizes: jax.Array) -> jax.Array:
        def visit(total: jax.Array, group: jax.Array, first: jax.Array, inside: jax.Array) -> jax.Array:
            rows = jnp.where(inside, lax.dynamic_slice_in_dim(x, first, len(inside)), 0)
            grads = jnp.where(inside, lax.dynamic_slice_in_dim(grad, first, len(inside)), 0)
            product = self.matmul.wide("km,mn->kn", self.matmul.transposed(rows), grads)
            return lax.dynamic_update_index_in_dim(total, total[group] + product, group, 0)

        return _over_tiles(len(x), sizes, visit, jnp.zeros((len(sizes), x.shape[1], grad.shape[1]), jnp.float32))


def _small_tile(rows: int, groups: int) -> int:
    """Returns a power of two near a quarter of an even run. Each run wastes half a tile."""
    quarter = rows // (4 * groups)
    return max(8, 2 ** quarter.bit_length() // 2)


def _over_tiles(rows: int, sizes: jax.Array, visit: Visit, total: jax.Array) -> jax.Array:
    """Folds `visit` over tiles that cover the runs.

    Every tile reads a whole matrix, so long runs are covered by large tiles first, and only their ends by small ones.
    """
    small = _small_tile(rows, len(sizes))
    ends = jnp.cumsum(sizes)

    def cover(total: jax.Array, tile: int, starts: jax.Array, counts: jax.Array) -> jax.Array:
        """Visits `counts[g]` tiles of group g, from row `starts[g]` on."""
        tile_ends = jnp.cumsum(counts)
        index = jnp.arange(rows // tile + len(sizes))
        groups = jnp.minimum(jnp.sum(index[:, None] >= tile_ends, axis=1), len(sizes) - 1)
        firsts = starts[groups] + (index - (tile_ends - counts)[groups]) * tile
        tiles = jnp.stack([groups, firsts, ends[groups] - firsts], axis=1)

        def step(index: jax.Array, total: jax.Array) -> jax.Array:
            group, first, left = tiles[index]
            return visit(total, group, first, jnp.arange(tile)[:, None] < left)

        return lax.fori_loop(0, tile_ends[-1], step, total)

    starts = ends - sizes
    counts = -(-sizes // small)
    if small >= _LEAST_TO_MERGE:
        large_counts = counts // _MERGED
        total = cover(total, _MERGED * small, starts, large_counts)
        starts += large_counts * _MERGED * small
        counts %= _MERGED
    return cover(total, small, starts, counts)
