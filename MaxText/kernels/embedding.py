"""Looks up embeddings in a table that is split over the mesh."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.collectives import all_gather_weight
from MaxText.parallel.layout import Layout, partition

_GATHERS_THE_TABLE = {"tpu"}


def look_up(layout: Layout, table: jax.Array, ids: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Returns the rows [batch, length, embed] for `ids` [batch, length], which must be in range.

    Left to the compiler, each device reads its few columns for the tokens of all devices, and sorts those tokens for
    the gradient. A TPU does that row by row, so where the tokens outnumber the table's rows it gathers the table.
    """
    batch, length = layout.assign(("activation_batch", "activation_length"), ids.shape)
    vocab, embed = layout.assign(("vocab", "embed"), table.shape)
    shared = set(embed) & set(batch + length)
    rows_read = ids.size // layout.size(batch + length) * layout.size(shared)
    if not (shared and layout.platform in _GATHERS_THE_TABLE and rows_read > len(table)):
        return table.at[ids].get(mode="promise_in_bounds").astype(dtype)

    def shard(part: jax.Array, ids: jax.Array) -> jax.Array:
        whole = all_gather_weight(part, embed, 1)
        if not vocab:
            return _rows(len(whole), whole, ids)
        own = ids - lax.axis_index(vocab) * len(whole)
        rows = _rows(len(whole), whole, jnp.clip(own, 0, len(whole) - 1))
        return lax.psum(jnp.where(((own >= 0) & (own < len(whole)))[..., None], rows, 0), vocab)

    # Devices that split the vocabulary must look up the same tokens.
    by_token = partition(*([axis for axis in axes if axis not in vocab] for axes in (batch, length)))
    return layout.per_device(shard, (partition(vocab, embed), by_token), by_token)(table.astype(dtype), ids)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rows(count: int, table: jax.Array, ids: jax.Array) -> jax.Array:
    return table.at[ids].get(mode="promise_in_bounds")


def _rows_backward(count: int, ids: jax.Array, grad: jax.Array) -> tuple[jax.Array, None]:
    """Sums in float32: in bfloat16, a frequent token's sum would stop growing."""
    sums = jnp.zeros((count, grad.shape[-1]), jnp.float32).at[ids].add(grad, mode="promise_in_bounds")
    return sums.astype(grad.dtype), None


_rows.defvjp(lambda count, table, ids: (_rows(count, table, ids), ids), _rows_backward)
