"""The two Pallas kernels behind `hopper.py`.

A block of one warpgroup computes one tile of the result. It asks the TMA unit for the operands' tiles a few steps
ahead, and multiplies them with `wgmma`. Two blocks fit on a multiprocessor, so one multiplies while the other stores.
The TMA unit reads zeros beyond an array's edge and writes nothing there, so no width needs to be a multiple of a tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

TILE = 128  # The rows and the columns of a tile of the result.
_STAGES = 3  # With the result's tile, they take half of a multiprocessor's shared memory.


class _Operand(NamedTuple):
    """Where a block finds the tiles of one factor."""

    matrix: Any  # A reference to two dimensions of global memory.
    tile: Any  # The block's place along the dimension that is kept.
    summed_axis: int  # The other dimension.


def rows_product(
    x: jax.Array, weights: jax.Array, summed_axis: int, tile_groups: jax.Array, scale: jax.Array, dtype: Any
) -> jax.Array:
    """Multiplies each tile of rows of `x` by its group's matrix, and by `scale` [1].

    `weights` has its groups in the middle, and `summed_axis` is 0 or 1 for its first or its last axis. `tile_groups`
    has the number of groups for a tile that is not in use, whose result is then left unwritten.
    """
    rows, summed = x.shape
    groups = weights.shape[1]
    width = weights.shape[0 if summed_axis else 2]
    depth = _depth(x.dtype, summed)
    column_tiles = pl.cdiv(width, TILE)

    def grouped_rows(x_ref: Any, weights_ref: Any, groups_ref: Any, scale_ref: Any, result_ref: Any) -> None:
        # Neighbouring blocks share their rows and their matrix, which therefore stay in the L2 cache.
        row_tile, column_tile = _divmod(lax.axis_index("tile"), column_tiles)
        group = groups_ref[row_tile]

        @pl.when(group < groups)
        def _() -> None:
            left = _Operand(x_ref, row_tile, 1)
            right = _Operand(weights_ref.at[:, group], column_tile, summed_axis)
            product = _tile_product(left, right, depth, 0, pl.cdiv(summed, depth))
            _store(product * scale_ref[0], result_ref, row_tile, column_tile)

    result = jax.ShapeDtypeStruct((rows, width), dtype)
    return _kernel(grouped_rows, result, rows // TILE * column_tiles)(x, weights, tile_groups, scale)


def outer_products(
    a: jax.Array, b: jax.Array, rows_axis: int, bounds: jax.Array, scale: jax.Array, dtype: Any
) -> jax.Array:
    """Returns [a's width, groups, b's width]: for each group, the sum over its rows of their outer products.

    Group g has the rows from `bounds[g]` up to `bounds[g + 1]`, which are multiples of a tile.
    """
    groups = len(bounds) - 1
    height, width = a.shape[1 - rows_axis], b.shape[1 - rows_axis]
    depth = _depth(a.dtype, TILE)
    row_tiles, column_tiles = pl.cdiv(height, TILE), pl.cdiv(width, TILE)

    def grouped_outer(a_ref: Any, b_ref: Any, steps_ref: Any, scale_ref: Any, result_ref: Any) -> None:
        group, tile = _divmod(lax.axis_index("tile"), row_tiles * column_tiles)
        row_tile, column_tile = _divmod(tile, column_tiles)
        first_step = steps_ref[group]
        left = _Operand(a_ref, row_tile, rows_axis)
        right = _Operand(b_ref, column_tile, rows_axis)
        product = _tile_product(left, right, depth, first_step, steps_ref[group + 1] - first_step)
        _store(product * scale_ref[0], result_ref.at[:, group], row_tile, column_tile)

    result = jax.ShapeDtypeStruct((height, groups, width), dtype)
    return _kernel(grouped_outer, result, groups * row_tiles * column_tiles)(a, b, bounds // depth, scale)


def _kernel(body: Callable[..., None], result: jax.ShapeDtypeStruct, blocks: int) -> Callable[..., jax.Array]:
    parameters = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup)
    return plgpu.kernel(body, out_type=result, grid=(blocks,), grid_names=("tile",), compiler_params=parameters)


def _divmod(index: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(index, jnp.int32(divisor)), lax.rem(index, jnp.int32(divisor))


def _depth(dtype: Any, summed: int) -> int:
    """Returns how much of the summed axis one step takes: a swizzle's 128 bytes, if the axis can be cut into those."""
    return 128 if dtype.itemsize == 1 and summed % 128 == 0 else 64


def _swizzled(dtype: Any, row_values: int) -> tuple[Any, ...]:
    """Returns the order in shared memory that `wgmma` reads."""
    swizzle = min(row_values * dtype.itemsize, 128)
    return plgpu.TilingTransform((8, swizzle // dtype.itemsize)), plgpu.SwizzleTransform(swizzle)


def _tile_product(left: _Operand, right: _Operand, depth: int, first_step: Any, steps: Any) -> jax.Array:
    """Returns one float32 tile of the product, summed over these steps. Without any, it is zero."""

    def spec(operand: _Operand) -> Any:
        def order(kept: Any, summed: Any) -> tuple[Any, Any]:
            return (kept, summed) if operand.summed_axis else (summed, kept)

        shape = order(TILE, depth)
        transforms = _swizzled(operand.matrix.dtype, shape[1])
        # A `wgmma` still runs while the next is issued, so its operands are released one step late.
        return plgpu.BlockSpec(
            shape, lambda step: order(operand.tile, first_step + step), transforms=transforms, delay_release=1
        )

    def accumulate(total: Any) -> jax.Array:
        def multiply(_: Any, a: Any, b: Any) -> None:
            a = a if left.summed_axis == 1 else a.transpose((1, 0))
            b = b if right.summed_axis == 0 else b.transpose((1, 0))
            plgpu.wgmma(total, a, b)
            plgpu.wgmma_wait(1)

        pipeline = plgpu.emit_pipeline(
            multiply, grid=(steps,), in_specs=[spec(left), spec(right)], max_concurrent_steps=_STAGES
        )
        pipeline(left.matrix, right.matrix)
        return total[...]

    return pl.run_scoped(accumulate, plgpu.ACC((TILE, TILE), jnp.float32))


def _store(tile: jax.Array, matrix: Any, row_tile: Any, column_tile: Any) -> None:
    def through_shared_memory(staged: Any) -> None:
        staged[...] = tile.astype(matrix.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, matrix.at[pl.ds(row_tile * TILE, TILE), pl.ds(column_tile * TILE, TILE)])
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(
        through_shared_memory, plgpu.SMEM((TILE, TILE), matrix.dtype, transforms=_swizzled(matrix.dtype, TILE))
    )
