"""The arithmetic of sparse attention's indexer: which keys each query reads, and the loss that trains that choice.

index score(t, s) = sum over heads h of weight(t, h) * relu(query(t, h) . key(s))
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.attention import scores
from MaxText.kernels.attention.options import MASKED, AttentionOptions, Span
from MaxText.kernels.attention.scores import BITS, Tile
from MaxText.kernels.matmul import Matmul
from MaxText.parallel.layout import Layout

CHOSEN_KEYS = "chosen_keys"  # Every remat policy keeps this tensor: it is small, and both passes must agree on it.
_SIGN = 1 << 31
_BITS_AT_ONCE = 2


class Index(NamedTuple):
    """What an indexer has made of the tokens."""

    query: jax.Array  # [batch, queries, heads, channels]
    weights: jax.Array  # [batch, queries, heads], in float32.
    key: jax.Array  # [batch, keys, 1, channels]


def choose(index: Index, span: Span, count: int, matmul: Matmul, layout: Layout) -> jax.Array:
    """Returns each query's `count` best keys as bits, [batch, queries, ceil(keys / 8)]. Of equals, the earlier wins."""
    index = lax.stop_gradient(index)
    key = scores.whole_rows(layout, index.key)
    keys = key.shape[1]

    def work(tile: Tile) -> jax.Array:
        query, weights = tile.arrays
        chosen = tile.visible
        if chosen.shape[-1] > count:
            chosen = _best(_index_scores(query, weights, key[:, tile.keys], matmul), tile.visible, count)
        packed = jnp.packbits(chosen, axis=-1)
        before = tile.keys.start // BITS
        return jnp.pad(packed, [(0, 0), (0, 0), (before, -(-keys // BITS) - before - packed.shape[-1])])

    packed = scores.by_tile(work, (index.query, index.weights), span, keys, index.query.shape[2], layout)
    return checkpoint_name(layout.constrain(packed, ("activation_batch", "activation_length", None)), CHOSEN_KEYS)


def divergence(
    index: Index,
    query: jax.Array,
    key: jax.Array,
    sinks: jax.Array | None,
    span: Span,
    chosen: jax.Array | None,
    options: AttentionOptions,
    layout: Layout,
) -> jax.Array:
    """Returns [batch, queries]: KL(attention's weights, summed over its heads || softmax of the index scores).

    Both are distributions over the keys that the query reads. Only `index` gets a gradient.
    """
    query, key, sinks = lax.stop_gradient((query, scores.whole_rows(layout, key), sinks))
    index_key = scores.whole_rows(layout, index.key).astype(jnp.float32)  # The tiles' gradients add up in this type.

    def work(tile: Tile) -> jax.Array:
        own_query, index_query, weights, own_chosen = tile.arrays
        reads = tile.unpacked(own_chosen)
        target = _summed_weights(scores.of_heads(own_query, key[:, tile.keys], options), reads, sinks)
        index_scores = _index_scores(index_query, weights, index_key[:, tile.keys], options.matmul)
        log_probs = jax.nn.log_softmax(jnp.where(reads, index_scores, MASKED))
        return jnp.where(reads, jax.scipy.special.xlogy(target, target) - target * log_probs, 0).sum(-1)

    heads = max(query.shape[2], index.query.shape[2])
    return scores.by_tile(work, (query, index.query, index.weights, chosen), span, key.shape[1], heads, layout)


def _index_scores(query: jax.Array, weights: jax.Array, key: jax.Array, matmul: Matmul) -> jax.Array:
    products = matmul.wide("bqhd,bsd->bqhs", query, key[:, :, 0])
    return (weights[..., None] * jax.nn.relu(products)).sum(2)


def _summed_weights(logits: jax.Array, reads: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """Takes [batch, heads, queries, keys] to a distribution [batch, queries, keys]."""
    logits = jnp.where(reads[:, None], logits, MASKED)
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
