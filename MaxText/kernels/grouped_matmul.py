"""Multiplies runs of rows, each by its own matrix, at a cost that follows the rows and not the matrices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from MaxText.kernels.matmul import Matmul

_MEGABLOX_TILE = (512, 1024, 1024)
_MERGED = 4  # Small tiles in a large one.
_LEAST_TO_MERGE = 16  # Under this size, a second loop is not worth compiling.


@dataclasses.dataclass(frozen=True)
class GroupedMatmul:
    """Takes `x` [rows, inputs], `weights` [groups, inputs, outputs] and the runs' `sizes` [groups].

    `x` has `padded_rows` rows. Those past the last run may hold anything, and so may their results and gradients.
    """

    matmul: Matmul
    megablox: bool  # JAX's TPU kernel. Elsewhere it runs in the Pallas interpreter, which serves tests.

    def padded_rows(self, rows: int, groups: int) -> int:
        if self.megablox:
            return rows + -rows % (_MEGABLOX_TILE[0] if rows > _MEGABLOX_TILE[0] else 128)
        return rows + _small_tile(2 * rows, groups)  # A tile can overhang the last run.

    def __call__(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        dtype = self.matmul.dtype
        if not self.megablox:
            return _tiled(self.matmul, weights.dtype, x.astype(dtype), weights, sizes)
        from jax.experimental.pallas.ops.tpu import megablox  # Pallas takes a second to import.

        tiling = _megablox_tiling if dtype.itemsize == 2 else _megablox_tiling_float32
        interpret = self.matmul.platform != "tpu"
        return megablox.gmm(x.astype(dtype), weights.astype(dtype), sizes, dtype, tiling, None, None, False, interpret)


def _megablox_tiling(rows: int, inputs: int, outputs: int, widest: int = _MEGABLOX_TILE[1]) -> tuple[int, int, int]:
    return min(rows, _MEGABLOX_TILE[0]), min(inputs, widest), min(outputs, widest)


_megablox_tiling_float32 = functools.partial(_megablox_tiling, widest=512)  # To fit the TPU's vector memory.


def _small_tile(rows: int, groups: int) -> int:
    """About a quarter of an even run, of which each run wastes half."""
    return max(8, 1 << (rows // (4 * groups)).bit_length() >> 1)


def _over_tiles(rows: int, sizes: jax.Array, visit: Callable[..., jax.Array], total: jax.Array) -> jax.Array:
    """Folds `visit(total, group, first row, which rows are the group's)` over tiles that cover the runs.

    Every tile reads a whole matrix, so long runs are covered by large tiles first, and only their ends by small ones.
    """
    small, ends = _small_tile(rows, len(sizes)), jnp.cumsum(sizes)

    def cover(total: jax.Array, tile: int, starts: jax.Array, counts: jax.Array) -> jax.Array:
        tile_ends, index = jnp.cumsum(counts), jnp.arange(rows // tile + len(sizes))
        groups = jnp.minimum(jnp.sum(index[:, None] >= tile_ends, axis=1), len(sizes) - 1)
        firsts = starts[groups] + (index - (tile_ends - counts)[groups]) * tile
        tiles = jnp.stack([groups, firsts, ends[groups] - firsts], axis=1)

        def step(index: jax.Array, total: jax.Array) -> jax.Array:
            group, first, left = tiles[index]
            return visit(total, group, first, jnp.arange(tile)[:, None] < left)

        return lax.fori_loop(0, tile_ends[-1], step, total)

    starts, counts = ends - sizes, -(-sizes // small)
    if small >= _LEAST_TO_MERGE:
        total = cover(total, _MERGED * small, starts, counts // _MERGED)
        starts, counts = starts + counts // _MERGED * _MERGED * small, counts % _MERGED
    return cover(total, small, starts, counts)


def _products(matmul: Matmul, transposed: bool, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    def visit(y: jax.Array, group: jax.Array, first: jax.Array, inside: jax.Array) -> jax.Array:
        rows, old = (lax.dynamic_slice_in_dim(part, first, len(inside)) for part in (x, y))
        product = matmul.wide("mn,kn->mk" if transposed else "mk,kn->mn", rows, weights[group])
        return lax.dynamic_update_slice_in_dim(y, jnp.where(inside, product.astype(y.dtype), old), first, 0)

    # A CPU would convert the whole of a narrower buffer for every tile that it writes.
    dtype = jnp.float32 if matmul.platform == "cpu" else x.dtype
    zeros = jnp.zeros((len(x), weights.shape[1 if transposed else 2]), dtype)
    return _over_tiles(len(x), sizes, visit, zeros).astype(x.dtype)


def _weight_grads(matmul: Matmul, x: jax.Array, grad: jax.Array, sizes: jax.Array) -> jax.Array:
    def visit(total: jax.Array, group: jax.Array, first: jax.Array, inside: jax.Array) -> jax.Array:
        rows, grads = (jnp.where(inside, lax.dynamic_slice_in_dim(part, first, len(inside)), 0) for part in (x, grad))
        product = matmul.wide("km,mn->kn", matmul.transposed(rows), grads)
        return lax.dynamic_update_index_in_dim(total, total[group] + product, group, 0)

    return _over_tiles(len(x), sizes, visit, jnp.zeros((len(sizes), x.shape[1], grad.shape[1]), jnp.float32))


def _unbatched(function: Callable[..., jax.Array], *settings: Any) -> Callable[..., jax.Array]:
    """Under `vmap`, a loop of unknown length would copy its whole buffer on every turn."""
    return sequential_vmap(functools.partial(function, *settings))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tiled(matmul: Matmul, weight_dtype: jnp.dtype, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """Without a backward pass to share it with, only the matrices in use are converted to the operands' type."""
    return _unbatched(_products, matmul, False)(x, weights, sizes)


def _forward(matmul: Matmul, weight_dtype: jnp.dtype, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> Any:
    weights = weights.astype(x.dtype)
    return _tiled(matmul, weight_dtype, x, weights, sizes), (x, weights, sizes)


def _backward(matmul: Matmul, weight_dtype: jnp.dtype, saved: Any, grad: jax.Array) -> tuple[Any, ...]:
    x, weights, sizes = saved
    weight_grads = _unbatched(_weight_grads, matmul)(x, grad, sizes)
    return _unbatched(_products, matmul, True)(grad, weights, sizes), weight_grads.astype(weight_dtype), None


_tiled.defvjp(_forward, _backward)
