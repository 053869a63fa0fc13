"""Attention one tile of scores at a time, in plain JAX, with a softmax that is rescaled as it goes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.attention.fused import Attended, Operands
from MaxText.kernels.attention.options import MASKED, AttentionOptions, Span, first_visible_key, name_context
from MaxText.kernels.attention.sequence import SequenceSplit
from MaxText.kernels.dropout import dropout, subkey

_BLOCK = 128
_GPU_BLOCK = 512  # Each tile costs a GPU several launches.
_VECTOR = 16


class _Blocks(NamedTuple):
    """Operands cut along the length. The query heads of one kv head are stacked into a tile's rows."""

    query: jax.Array  # [blocks, batch, kv_heads, rows, channels]
    key: jax.Array  # [blocks, batch, kv_heads, block, channels]
    value: jax.Array
    sinks: jax.Array | None  # [kv_heads, rows, 1]


class _Mask(NamedTuple):
    """A query sees the keys from its `first_key` to its `last_key`."""

    last_key: jax.Array  # [blocks, rows]
    first_key: jax.Array  # [blocks, batch, rows]
    dropout_key: jax.Array | None
    chosen: jax.Array | None = None  # [blocks, key blocks, batch, block, block]. Of those, it sees only these.


class _Saved(NamedTuple):
    """What the backward pass needs."""

    blocks: _Blocks
    mask: _Mask
    output: jax.Array  # Shaped like the query blocks.
    logsumexp: jax.Array  # [blocks, batch, kv_heads, rows, 1]


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    options: AttentionOptions,
    dropout_key: jax.Array | None = None,
    split: SequenceSplit | None = None,
    block: int | None = None,
    sinks: jax.Array | None = None,
    chosen: jax.Array | None = None,
) -> jax.Array:
    batch, length = query.shape[:2]
    keys, kv_heads = key.shape[1:3]
    size = _block_size(length, options, block)
    if dropout_key is not None:  # Dropout's masks are drawn tile by tile, so there the block is part of the result.
        size = min(block or _BLOCK, length)
    tiling = _Tiling(options, size, kv_heads, query.shape[2] // kv_heads)

    def own(x: jax.Array) -> jax.Array:
        return x[:, jnp.asarray(split.query_order(keys))[split.rank]] if split else x

    first_key = first_visible_key(segments, (batch, keys), options.window)
    mask = tiling.mask(own(first_key), own(jnp.arange(keys)[None]), dropout_key, chosen)
    sink_rows = None if sinks is None else jnp.repeat(sinks, size).reshape(kv_heads, -1, 1)
    blocks = _Blocks(tiling.cut(query), tiling.cut(key), tiling.cut(value), sink_rows)
    return tiling.joined(_attend(options, blocks, mask), length)


def forward(operands: Operands, span: Span, options: AttentionOptions) -> Attended:
    """With the next two functions, this makes the module a `fused.BackEnd`."""
    tiling, blocks, mask = _of_span(operands, span, options)
    results = lax.map(functools.partial(_forward_block, tiling.options, blocks, mask), jnp.arange(len(blocks.query)))
    output, logsumexp = (tiling.joined(x, operands.query.shape[1]) for x in results)
    return Attended(output, logsumexp[..., 0].swapaxes(1, 2))


def backward(
    operands: Operands, span: Span, options: AttentionOptions, attended: Attended, grad: jax.Array
) -> Operands:
    tiling, blocks, mask = _of_span(operands, span, options)
    logsumexp = attended.logsumexp.swapaxes(1, 2)[..., None]
    saved = _Saved(blocks, mask, tiling.cut(attended.output), tiling.cut(logsumexp))
    grads, _ = _backward(tiling.options, saved, tiling.cut(grad))
    return Operands(*(tiling.joined(tiles, x.shape[1]) for tiles, x in zip(grads[:3], operands, strict=True)))


def skips_outside_window(span: Span) -> bool:
    return True


class _Tiling(NamedTuple):
    """How arrays are cut into `_Blocks`."""

    options: AttentionOptions
    size: int
    kv_heads: int
    queries_per_key: int  # In heads.

    def cut(self, x: jax.Array) -> jax.Array:
        # Fused with the padding and the transpose, what made `x` would run one element at a time.
        blocks = _cut(self.options.matmul.row_major(x), self.size, "constant").swapaxes(2, 3)
        return blocks.reshape(len(blocks), len(x), self.kv_heads, -1, x.shape[-1])

    def joined(self, blocks: jax.Array, length: int) -> jax.Array:
        count, batch, _, _, channels = blocks.shape
        x = blocks.reshape(count, batch, -1, self.size, channels).transpose(1, 0, 3, 2, 4)
        return x.reshape(batch, count * self.size, -1, channels)[:, :length]

    def mask(
        self, first_key: jax.Array, last_key: jax.Array, dropout_key: jax.Array | None, chosen: jax.Array | None
    ) -> _Mask:
        """Takes a value for each query, [batch, queries]. All rows have the same last keys."""
        first, last = (jnp.tile(_cut(x, self.size, "edge"), self.queries_per_key) for x in (first_key, last_key))
        if chosen is not None:
            by_key = _cut(chosen.swapaxes(1, 2), self.size, "constant").swapaxes(2, 3)
            chosen = jax.vmap(lambda tiles: _cut(tiles, self.size, "edge"), out_axes=1)(by_key)
        return _Mask(last[:, 0], first, dropout_key, chosen)


def _of_span(operands: Operands, span: Span, options: AttentionOptions) -> tuple[_Tiling, _Blocks, _Mask]:
    batch, length, heads, _ = operands.query.shape
    keys, kv_heads = operands.key.shape[1:3]
    options = dataclasses.replace(options, window=span.window)
    tiling = _Tiling(options, _block_size(length, options), kv_heads, heads // kv_heads)
    blocks = _Blocks(tiling.cut(operands.query), tiling.cut(operands.key), tiling.cut(operands.value), None)
    return tiling, blocks, tiling.mask(*span.bounds(batch, length, keys), None, span.chosen)


def _block_size(length: int, options: AttentionOptions, block: int | None = None) -> int:
    largest = block or (_GPU_BLOCK if options.matmul.platform == "gpu" else _BLOCK)
    return min(_even_block(length, largest), length)


def _even_block(length: int, largest: int) -> int:
    """Cuts the length into as many blocks as `largest` would, with the least padding in whole vectors."""
    count = -(-length // largest)
    return min(-(-length // (count * _VECTOR)) * _VECTOR, largest)


def _cut(x: jax.Array, block: int, padding: str) -> jax.Array:
    """Takes [batch, length, ...] to [blocks, batch, block, ...]."""
    if spare := -x.shape[1] % block:
        x = jnp.pad(x, [(0, 0), (0, spare)] + [(0, 0)] * (x.ndim - 2), mode=padding)
    return x.reshape(x.shape[0], -1, block, *x.shape[2:]).swapaxes(0, 1)


def _over_key_blocks(
    options: AttentionOptions, blocks: _Blocks, mask: _Mask, i: jax.Array, visit: Callable[..., Any], carry: Any
) -> Any:
    """Folds `visit(j, carry)` over the key blocks j that query block i sees."""
    count, _, _, block, _ = blocks.key.shape
    first = mask.first_key[i].min() // block
    if options.matmul.platform != "gpu":
        return lax.fori_loop(first, mask.last_key[i].max() // block + 1, visit, carry)
    # A GPU would wait for the host to read such bounds, so it also visits tiles that the mask hides whole.
    is_whole_sequence = len(blocks.query) == count  # Only then are a block's queries consecutive.
    trips = min(-(-options.window // block) + 1, count) if options.window and is_whole_sequence else count
    first = jnp.minimum(first, count - trips)
    return lax.fori_loop(0, trips, lambda trip, carry: visit(first + trip, carry), carry)


def _masked(scores: jax.Array, mask: _Mask, i: jax.Array, j: jax.Array) -> jax.Array:
    index = j * scores.shape[-1] + jnp.arange(scores.shape[-1])
    visible = (index <= mask.last_key[i][:, None]) & (index >= mask.first_key[i][:, None, :, None])
    if mask.chosen is not None:
        heads = scores.shape[-2] // scores.shape[-1]
        visible &= jnp.tile(mask.chosen[i, j], (1, heads, 1))[:, None]
    return jnp.where(visible, scores, MASKED)


def _dropped(x: jax.Array, options: AttentionOptions, mask: _Mask, i: jax.Array, j: jax.Array) -> jax.Array:
    return dropout(x, options.dropout_rate, subkey(subkey(mask.dropout_key, i), j))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: AttentionOptions, blocks: _Blocks, mask: _Mask) -> jax.Array:
    return _forward(options, blocks, mask)[0]


def _forward(options: AttentionOptions, blocks: _Blocks, mask: _Mask) -> tuple[jax.Array, _Saved]:
    one_block = functools.partial(_forward_block, options, blocks, mask)
    output, logsumexp = name_context(lax.map(one_block, jnp.arange(len(blocks.query))))
    return output, _Saved(blocks, mask, output, logsumexp)


def _forward_block(
    options: AttentionOptions, blocks: _Blocks, mask: _Mask, i: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns query block i's output, and the logsumexp of its scores."""
    query = blocks.query[i]

    def visit(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        running_max, total, output = carry
        scores = _masked(options.scores("bkqd,bksd->bkqs", query, blocks.key[j]), mask, i, j)
        new_max = jnp.maximum(running_max, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(running_max - new_max)
        added = options.matmul.wide("bkqs,bksd->bkqd", _dropped(weights, options, mask, i, j), blocks.value[j])
        return new_max, total * rescale + weights.sum(-1, keepdims=True), output * rescale + added

    zero = jnp.zeros((*query.shape[:-1], 1), jnp.float32)
    no_output = jnp.zeros((*query.shape[:-1], blocks.value.shape[-1]), jnp.float32)
    start = (zero + MASKED, zero, no_output) if blocks.sinks is None else (zero + blocks.sinks, zero + 1, no_output)
    running_max, total, output = _over_key_blocks(options, blocks, mask, i, visit, start)
    return (output / total).astype(query.dtype), running_max + jnp.log(total)


def _backward(options: AttentionOptions, saved: _Saved, grad: jax.Array) -> tuple[_Blocks, None]:
    blocks = saved.blocks
    # Key and value gradients are summed as [channels, block], so that no tile of scores is transposed.
    zeros = jnp.zeros_like(blocks.key.mT, jnp.float32), jnp.zeros_like(blocks.value.mT, jnp.float32)
    one_block = functools.partial(_backward_block, options, saved, grad)
    (key_grad, value_grad), query_grad = lax.scan(one_block, zeros, jnp.arange(len(blocks.query)))
    key_grad = key_grad.mT.astype(blocks.key.dtype)
    value_grad = value_grad.mT.astype(blocks.value.dtype)
    return _Blocks(query_grad, key_grad, value_grad, _sink_grad(saved, grad)), None


def _sink_grad(saved: _Saved, grad: jax.Array) -> jax.Array | None:
    """A sink is a key whose value is 0, so its dS is -P * sum(dO * O)."""
    if saved.blocks.sinks is None:
        return None
    probs = jnp.exp(saved.blocks.sinks - saved.logsumexp)
    return -(probs * (grad.astype(jnp.float32) * saved.output).sum(-1, keepdims=True)).sum((0, 1))


def _backward_block(
    options: AttentionOptions, saved: _Saved, grad: jax.Array, sums: tuple[jax.Array, jax.Array], i: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """Adds query block i's share to the key and value gradients in `sums`, and returns its own gradient.

    With scores S = Q K', probabilities P = softmax(S), output O = P V and its gradient dO:

        dV = P' dO,   dP = dO V',   dS = P * (dP - sum(dO * O)),   dQ = dS K,   dK = dS' Q.
    """
    blocks, mask, output, logsumexp = saved
    matmul = options.matmul
    query = blocks.query[i]
    output_grad = grad[i]
    own_logsumexp = logsumexp[i]
    query_t = matmul.transposed(query)
    output_grad_t = matmul.transposed(output_grad)
    mean_prob_grad = (output_grad.astype(jnp.float32) * output[i]).sum(-1, keepdims=True)

    def visit(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        query_grad, key_grad, value_grad = carry
        key = blocks.key[j]
        scores = options.scores("bkqd,bksd->bkqs", query, key)
        probs = jnp.exp(_masked(scores, mask, i, j) - own_logsumexp)
        prob_grad = _dropped(matmul.wide("bkqd,bksd->bkqs", output_grad, blocks.value[j]), options, mask, i, j)
        score_grad = probs * (prob_grad - mean_prob_grad)
        if options.soft_cap:
            score_grad *= 1 - jnp.square(scores / options.soft_cap)
        kept_probs = _dropped(probs, options, mask, i, j)
        return (
            query_grad + matmul.wide("bkqs,bksd->bkqd", score_grad, key),
            _add_at(key_grad, j, matmul.wide("bkdq,bkqs->bkds", query_t, score_grad)),
            _add_at(value_grad, j, matmul.wide("bkdq,bkqs->bkds", output_grad_t, kept_probs)),
        )

    start = jnp.zeros(query.shape, jnp.float32), *sums
    query_grad, key_grad, value_grad = _over_key_blocks(options, blocks, mask, i, visit, start)
    return (key_grad, value_grad), query_grad.astype(query.dtype)


def _add_at(total: jax.Array, index: jax.Array, addend: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(total, total[index] + addend, index, 0)


_attend.defvjp(_forward, _backward)
