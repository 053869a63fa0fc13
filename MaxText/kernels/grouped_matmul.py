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
        return rows + _tile(
            rows + 2 * _tile(rows, groups), groups
        )  # A tile of the padded size can overhang the last run.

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


def _tile(rows: int, groups: int) -> int:
    """About a quarter of an even run: each run wastes half a tile, and each tile reads a whole matrix."""
    return max(8, 1 << (rows // (4 * groups)).bit_length() >> 1)


def _over_tiles(rows: int, sizes: jax.Array, visit: Callable[..., jax.Array], start: jax.Array) -> jax.Array:
    """Folds `visit(total, group, first row, rows of the group from there, tile)` over the runs' tiles, in order."""
    tile = _tile(rows, len(sizes))
    ends, counts = jnp.cumsum(sizes), -(-sizes // tile)
    tile_ends, index = jnp.cumsum(counts), jnp.arange(rows // tile + len(sizes))
    groups = jnp.minimum(jnp.sum(index[:, None] >= tile_ends, axis=1), len(sizes) - 1)
    firsts = (ends - sizes)[groups] + (index - (tile_ends - counts)[groups]) * tile
    tiles = jnp.stack([groups, firsts, ends[groups] - firsts], axis=1)
    return lax.fori_loop(0, tile_ends[-1], lambda index, total: visit(total, *tiles[index], tile), start)


def _products(matmul: Matmul, transposed: bool, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    def visit(y: jax.Array, group: jax.Array, first: jax.Array, _: jax.Array, tile: int) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(x, first, tile)
        product = matmul.wide("mn,kn->mk" if transposed else "mk,kn->mn", rows, weights[group])
        # What overhangs the run is overwritten by the next one.
        return lax.dynamic_update_slice_in_dim(y, product.astype(y.dtype), first, 0)

    # A CPU would convert the whole of a narrower buffer for every tile that it writes.
    dtype = jnp.float32 if matmul.platform == "cpu" else x.dtype
    zeros = jnp.zeros((len(x), weights.shape[1 if transposed else 2]), dtype)
    return _over_tiles(len(x), sizes, visit, zeros).astype(x.dtype)


def _weight_grads(matmul: Matmul, x: jax.Array, grad: jax.Array, sizes: jax.Array) -> jax.Array:
    def visit(total: jax.Array, group: jax.Array, first: jax.Array, left: jax.Array, tile: int) -> jax.Array:
        inside = jnp.arange(tile)[:, None] < left
        rows, grads = (jnp.where(inside, lax.dynamic_slice_in_dim(part, first, tile), 0) for part in (x, grad))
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
