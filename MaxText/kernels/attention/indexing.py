"""The arithmetic of sparse attention's indexer: which keys each query reads, and the loss that trains that choice.

index score(t, s) = sum over heads h of weight(t, h) * relu(query(t, h) . key(s))
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.attention import scores
from MaxText.kernels.attention.options import MASKED, AttentionOptions, Span, soft_cap
from MaxText.kernels.attention.scores import BITS, Tile
from MaxText.parallel.layout import Layout

# Every remat policy keeps the choice of keys and the gradients of the indexer's weights: both are small and costly.
KEPT = "indexer_results"
_SIGN = 1 << 31
_BITS_AT_ONCE = 2


class Index(NamedTuple):
    """What an indexer has made of the tokens."""

    query: jax.Array  # [batch, queries, heads, channels]
    weights: jax.Array  # [batch, queries, heads], in float32.
    key: jax.Array  # [batch, keys, 1, channels]


def choose(index: Index, span: Span, count: int, options: AttentionOptions, layout: Layout) -> jax.Array:
    """Returns each query's `count` best keys as bits, [batch, queries, ceil(keys / 8)]. Of equals, the earlier wins."""
    width = -(-index.key.shape[1] // BITS)

    def work(tile: Tile) -> tuple[jax.Array, None]:
        query, weights = tile.by_query
        chosen = tile.visible
        if chosen.shape[-1] > count:
            chosen = _best(_index_scores(Index(query, weights, tile.by_key), options), tile.visible, count)
        packed = jnp.packbits(chosen, axis=-1)
        before = tile.first_key // BITS
        return jnp.pad(packed, [(0, 0), (0, 0), (before, width - before - packed.shape[-1])]), None

    packed, _ = scores.by_tile(work, (index.query, index.weights), index.key, span, index.query.shape[2], layout)
    return checkpoint_name(layout.constrain(packed, ("activation_batch", "activation_length", None)), KEPT)


class Target(NamedTuple):
    """The attention that an indexer learns from."""

    query: jax.Array
    key: jax.Array
    sinks: jax.Array | None
    chosen: jax.Array | None  # As `choose` gives it. None: a query reads all that it sees.
    is_token: jax.Array  # [batch, queries]


def divergence(
    index: Index, target: Target, span: Span, options: AttentionOptions, layout: Layout
) -> tuple[jax.Array, Index]:
    """Returns the sum over the tokens of KL(attention's weights, summed over its heads || softmax of the index scores).

    Both are distributions over the keys that the query reads. The gradient for `index` is returned too, since it
    costs little while a tile's attention weights are at hand.
    """
    sinks = lax.stop_gradient(target.sinks)

    def work(tile: Tile) -> tuple[Any, jax.Array]:
        query, index_query, weights, chosen, is_token = tile.by_query
        key, index_key = tile.by_key
        reads = tile.unpacked(chosen)
        logits = soft_cap(scores.of_heads(query, key, options), options.soft_cap)
        wanted = _summed_weights(logits, reads, sinks)

        def loss(own: Index) -> tuple[jax.Array, jax.Array]:
            log_probs = jax.nn.log_softmax(jnp.where(reads, _index_scores(own, options), MASKED))
            terms = jax.scipy.special.xlogy(wanted, wanted) - wanted * log_probs
            losses = jnp.where(reads & is_token[..., None], terms, 0).sum(-1)
            return losses.sum(), losses

        grad, losses = jax.grad(loss, has_aux=True)(Index(index_query, weights, index_key))
        return (losses, grad.query, grad.weights), grad.key.astype(jnp.float32)

    by_query = target.query, index.query, index.weights, target.chosen, target.is_token
    heads = max(target.query.shape[2], index.query.shape[2])
    (losses, query_grad, weight_grad), key_grad = scores.by_tile(
        work, by_query, (target.key, index.key), span, heads, layout
    )
    return losses.sum(), Index(query_grad, weight_grad, key_grad.astype(index.key.dtype))


def _index_scores(index: Index, options: AttentionOptions) -> jax.Array:
    products = scores.products("bqhd,bsd->bqhs", index.query, index.key[:, :, 0], options)
    rectified = products * (products > 0)  # The gradient of `relu` is a `where`; see `scores.masked`.
    return (index.weights[..., None] * rectified).sum(2)


def _summed_weights(logits: jax.Array, reads: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """Takes [batch, heads, queries, keys] to a distribution [batch, queries, keys]."""
    logits = scores.masked(logits, reads)
    weights = jax.nn.softmax(logits)
    if sinks is not None:  # Each head counts by the share that its sink leaves.
        shares = jax.nn.log_sigmoid(jax.nn.logsumexp(logits, axis=-1) - sinks[:, None])
        return (weights * jax.nn.softmax(shares, axis=1)[..., None]).sum(1)
    return weights.mean(1)


def _best(values: jax.Array, visible: jax.Array, count: int) -> jax.Array:
    """Marks the `count` largest visible values of each row. Counting finds them in a few passes; a sort takes many."""
    bits = lax.bitcast_convert_type(jnp.where(values == 0, 0.0, values), jnp.uint32)  # -0 equals 0.
    sign = jnp.uint32(_SIGN)
    ranks = jnp.where(visible, jnp.where(bits >= sign, ~bits, bits | sign), 0)  # In the order of the values.
    least = _largest_reached_by(ranks, count, 32)
    is_above = ranks > least
    keys = values.shape[-1]
    earliness = jnp.where(ranks == least, keys - jnp.arange(keys, dtype=jnp.uint32), 0)
    latest = _largest_reached_by(earliness, count - is_above.sum(-1, keepdims=True), keys.bit_length())
    return visible & (is_above | (earliness >= latest))


def _largest_reached_by(numbers: jax.Array, count: jax.Array | int, bits: int) -> jax.Array:
    """Returns [..., 1]: the largest number that `count` entries of each row reach, found from its highest bits."""
    passes = -(-bits // _BITS_AT_ONCE)

    def one_pass(found: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        candidates = (found | (jnp.uint32(digit) << shift) for digit in range(1, 1 << _BITS_AT_ONCE))
        reached = [(numbers >= candidate).sum(-1, keepdims=True) >= count for candidate in candidates]
        return found | (sum(each.astype(jnp.uint32) for each in reached) << shift), None

    shifts = _BITS_AT_ONCE * jnp.arange(passes, dtype=jnp.uint32)[::-1]
    return lax.scan(one_pass, jnp.zeros_like(numbers[..., :1]), shifts)[0]
