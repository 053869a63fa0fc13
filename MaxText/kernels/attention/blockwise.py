"""Attention one tile of scores at a time, in plain JAX. Tiles that the mask hides whole are never visited."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.attention.options import MASKED, AttentionOptions, name_context
from MaxText.kernels.attention.sequence import SequenceSplit
from MaxText.kernels.dropout import dropout, subkey

BLOCK = 128
_VECTOR = 16


class _Blocks(NamedTuple):
    """Operands cut along the length. The query heads of one kv head are stacked into a tile's rows."""

    query: jax.Array  # [blocks, batch, kv_heads, rows, channels]
    key: jax.Array  # [blocks, batch, kv_heads, block, channels]
    value: jax.Array


class _Mask(NamedTuple):
    query_index: jax.Array  # [blocks, rows]
    earliest: jax.Array  # [blocks, batch, rows]: the first key that a query sees.
    dropout_key: jax.Array | None


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    options: AttentionOptions,
    dropout_key: jax.Array | None = None,
    split: SequenceSplit | None = None,
    block: int = BLOCK,
) -> jax.Array:
    batch, length, heads, _ = query.shape
    keys, kv_heads = key.shape[1:3]
    # Dropout's masks are drawn tile by tile, so there the block is part of the result.
    block = min(_even_block(length, block) if dropout_key is None else block, length)
    index = jnp.arange(keys)
    earliest = jnp.zeros((batch, keys), jnp.int32)
    if segments is not None:
        earliest = lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0), axis=1)
    if options.window:
        earliest = jnp.maximum(earliest, index - options.window + 1)

    def rows(x: jax.Array) -> jax.Array:
        own = x[:, jnp.asarray(split.query_order(keys))[split.rank]] if split else x
        return jnp.tile(_cut(own, block, "edge"), heads // kv_heads)

    def tiles(x: jax.Array) -> jax.Array:
        # Fused with the padding and the transpose, what made `x` would run one element at a time.
        cut = _cut(options.matmul.row_major(x), block, "constant").swapaxes(2, 3)
        return cut.reshape(len(cut), batch, kv_heads, -1, x.shape[-1])

    mask = _Mask(rows(index[None])[:, 0], rows(earliest), dropout_key)
    mixed = _attend(options, _Blocks(tiles(query), tiles(key), tiles(value)), mask)
    mixed = mixed.reshape(len(mixed), batch, heads, block, -1).transpose(1, 0, 3, 2, 4)
    return mixed.reshape(batch, -1, heads, value.shape[-1])[:, :length]


def _even_block(length: int, largest: int) -> int:
    """Cuts the length into as many blocks as `largest` would, with the least padding in whole vectors."""
    count = -(-length // largest)
    return min(-(-length // (count * _VECTOR)) * _VECTOR, largest)


def _cut(x: jax.Array, block: int, padding: str) -> jax.Array:
    """[batch, length, ...] to [blocks, batch, block, ...]."""
    if spare := -x.shape[1] % block:
        x = jnp.pad(x, [(0, 0), (0, spare)] + [(0, 0)] * (x.ndim - 2), mode=padding)
    return x.reshape(x.shape[0], -1, block, *x.shape[2:]).swapaxes(0, 1)


def _key_blocks(blocks: _Blocks, mask: _Mask, i: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The range of key blocks that query block `i` sees."""
    block = blocks.key.shape[3]
    return mask.earliest[i].min() // block, mask.query_index[i].max() // block + 1


def _masked(scores: jax.Array, mask: _Mask, i: jax.Array, j: jax.Array) -> jax.Array:
    index = j * scores.shape[-1] + jnp.arange(scores.shape[-1])
    visible = (index <= mask.query_index[i][:, None]) & (index >= mask.earliest[i][:, None, :, None])
    return jnp.where(visible, scores, MASKED)


def _dropped(x: jax.Array, options: AttentionOptions, mask: _Mask, i: jax.Array, j: jax.Array) -> jax.Array:
    return dropout(x, options.dropout_rate, subkey(subkey(mask.dropout_key, i), j))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: AttentionOptions, blocks: _Blocks, mask: _Mask) -> jax.Array:
    return _forward(options, blocks, mask)[0]


_Saved = tuple[_Blocks, _Mask, jax.Array, jax.Array]
_Three = tuple[jax.Array, jax.Array, jax.Array]


def _forward(options: AttentionOptions, blocks: _Blocks, mask: _Mask) -> tuple[jax.Array, _Saved]:
    def query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        query = blocks.query[i]

        def visit(j: jax.Array, carry: _Three) -> _Three:
            running_max, total, mixed = carry
            scores = _masked(options.scores("bkqd,bksd->bkqs", query, blocks.key[j]), mask, i, j)
            new_max = jnp.maximum(running_max, scores.max(-1, keepdims=True))
            weights, rescale = jnp.exp(scores - new_max), jnp.exp(running_max - new_max)
            added = options.matmul.wide("bkqs,bksd->bkqd", _dropped(weights, options, mask, i, j), blocks.value[j])
            return new_max, total * rescale + weights.sum(-1, keepdims=True), mixed * rescale + added

        zero = jnp.zeros((*query.shape[:-1], 1), jnp.float32)
        start = zero + MASKED, zero, jnp.zeros((*query.shape[:-1], blocks.value.shape[-1]), jnp.float32)
        running_max, total, mixed = lax.fori_loop(*_key_blocks(blocks, mask, i), visit, start)
        return (mixed / total).astype(query.dtype), running_max + jnp.log(total)

    mixed, logsumexp = name_context(lax.map(query_block, jnp.arange(len(blocks.query))))
    return mixed, (blocks, mask, mixed, logsumexp)


def _backward(options: AttentionOptions, saved: _Saved, grad: jax.Array) -> tuple[_Blocks, None]:
    blocks, mask, mixed, logsumexp = saved
    matmul = options.matmul

    # Key and value gradients are summed as [channels, block], so that no tile of scores is transposed.
    def query_block(sums: tuple[jax.Array, jax.Array], i: jax.Array) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        query, upstream, log_sum = blocks.query[i], grad[i], logsumexp[i]
        query_t, upstream_t = matmul.transposed(query), matmul.transposed(upstream)
        mean = (upstream.astype(jnp.float32) * mixed[i]).sum(-1, keepdims=True)

        def visit(j: jax.Array, carry: _Three) -> _Three:
            query_grad, key_grad, value_grad = carry
            key = blocks.key[j]
            scores = options.scores("bkqd,bksd->bkqs", query, key)
            weights = jnp.exp(_masked(scores, mask, i, j) - log_sum)
            weight_grad = _dropped(matmul.wide("bkqd,bksd->bkqs", upstream, blocks.value[j]), options, mask, i, j)
            score_grad = weights * (weight_grad - mean)
            if options.soft_cap:
                score_grad *= 1 - jnp.square(scores / options.soft_cap)
            kept = _dropped(weights, options, mask, i, j)
            return (
                query_grad + matmul.wide("bkqs,bksd->bkqd", score_grad, key),
                _add_at(key_grad, j, matmul.wide("bkdq,bkqs->bkds", query_t, score_grad)),
                _add_at(value_grad, j, matmul.wide("bkdq,bkqs->bkds", upstream_t, kept)),
            )

        start = jnp.zeros(query.shape, jnp.float32), *sums
        query_grad, key_grad, value_grad = lax.fori_loop(*_key_blocks(blocks, mask, i), visit, start)
        return (key_grad, value_grad), query_grad.astype(query.dtype)

    key_zero, value_zero = (jnp.zeros_like(x.mT, jnp.float32) for x in (blocks.key, blocks.value))
    (key_grad, value_grad), query_grad = lax.scan(query_block, (key_zero, value_zero), jnp.arange(len(blocks.query)))
    return _Blocks(query_grad, key_grad.mT.astype(blocks.key.dtype), value_grad.mT.astype(blocks.value.dtype)), None


def _add_at(total: jax.Array, index: jax.Array, addend: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(total, total[index] + addend, index, 0)


_attend.defvjp(_forward, _backward)
