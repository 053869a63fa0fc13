"""Reads the attention scores themselves, which the fused kernels never write, one tile of queries at a time.

The compiler shards this work. Every loop has a fixed number of iterations, so a GPU never waits for the host.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.attention.options import MASKED, AttentionOptions, Span
from MaxText.parallel.layout import Layout

_SCORES_AT_ONCE = {"cpu": 2**22, "gpu": 2**28, "tpu": 2**26}  # On one device.
# A causal row is cut into bands of queries, each with only the keys that it can see.
_MOST_BANDS = 8
_SHORTEST_BAND = 512
BITS = 8  # A choice of keys is packed into bytes, and a band's first key starts one.


class Tile(NamedTuple):
    """Some queries of each row, against a stretch of the keys."""

    arrays: Any  # Their entries of the arrays that were given, each [batch, queries, ...].
    keys: slice
    visible: jax.Array  # [batch, queries, keys]

    def unpacked(self, chosen: jax.Array | None) -> jax.Array:
        """Returns which keys the queries read. `chosen` is their entry of a packed choice, or None for all."""
        if chosen is None:
            return self.visible
        return unpack(chosen[..., self.keys.start // BITS :], self.visible.shape[-1])


def unpack(chosen: jax.Array, keys: int) -> jax.Array:
    """Takes bytes [..., ceil(keys / 8) or more] to booleans [..., keys]."""
    return jnp.unpackbits(chosen[..., : -(-keys // BITS)], axis=-1, count=keys).astype(bool)


def whole_rows(layout: Layout, keys: jax.Array) -> jax.Array:
    """Gathers [batch, length, heads, channels] along its length, once for all tiles."""
    axes = ("activation_batch", None, "activation_kv_heads", None)
    return layout.constrain(keys, axes, without=layout.offered("activation_length"))


def by_tile(
    work: Callable[[Tile], jax.Array], arrays: Any, span: Span, keys: int, heads: int, layout: Layout
) -> jax.Array:
    """Returns [batch, queries, ...] from `work`, which maps a tile to that shape and forms scores for `heads` heads.

    `arrays` is a tree of [batch, queries, ...]. The backward pass computes each tile again.
    """
    batch, queries = jax.tree.leaves(arrays)[0].shape[:2]
    by_query = arrays, span.bounds(batch, queries, keys)
    shards = layout.assign(("activation_batch", "activation_length", "activation_heads"), (batch, queries, heads))
    room = _SCORES_AT_ONCE[layout.platform] * layout.size(itertools.chain(*shards))
    # Where devices split the queries, a band would leave most of them idle.
    bands = min(queries // _SHORTEST_BAND, _MOST_BANDS) if span.causal and not shards[1] else 1
    bands = max(bands, 1)
    results = []
    for start, stop in itertools.pairwise(queries * band // bands for band in range(bands + 1)):
        first_key = max(start - span.window + 1, 0) // BITS * BITS if span.causal and span.window else 0
        own_keys = slice(first_key, stop if span.causal else keys)
        scores = batch * heads * (stop - start) * (own_keys.stop - first_key)
        tiles = min(1 << (-(-scores // room) - 1).bit_length(), stop - start)
        band = jax.tree.map(lambda x, rows=slice(start, stop): x[:, rows], by_query)
        results.append(_of_band(work, band, own_keys, tiles))
    return jnp.concatenate(results, axis=1)


def _of_band(work: Callable[[Tile], jax.Array], by_query: Any, keys: slice, tiles: int) -> jax.Array:
    """Queries are dealt to the tiles in turn, so each stays on its device."""
    queries = jax.tree.leaves(by_query)[0].shape[1]

    @jax.checkpoint
    def one_tile(own: Any) -> jax.Array:
        arrays, (first, last) = own
        index = jnp.arange(keys.start, keys.stop)
        return work(Tile(arrays, keys, (first[..., None] <= index) & (index <= last[..., None])))

    def dealt(x: jax.Array) -> jax.Array:
        if spare := -queries % tiles:
            x = jnp.pad(x, [(0, 0), (0, spare)] + [(0, 0)] * (x.ndim - 2), mode="edge")
        return jnp.moveaxis(x.reshape(len(x), -1, tiles, *x.shape[2:]), 2, 0)

    if tiles == 1:
        return one_tile(by_query)
    results = jnp.moveaxis(lax.map(one_tile, jax.tree.map(dealt, by_query)), 0, 2)
    return results.reshape(len(results), -1, *results.shape[3:])[:, :queries]


def of_heads(query: jax.Array, key: jax.Array, options: AttentionOptions) -> jax.Array:
    """Returns the float32 scores [batch, heads, queries, keys]."""
    batch, queries, heads, channels = query.shape
    grouped = query.reshape(batch, queries, key.shape[2], -1, channels)
    return options.scores("bqkgd,bskd->bkgqs", grouped, key).reshape(batch, heads, queries, -1)


def largest(
    query: jax.Array,
    key: jax.Array,
    span: Span,
    chosen: jax.Array | None,
    options: AttentionOptions,
    layout: Layout,
) -> jax.Array:
    """Returns each query's largest logit [batch, queries, heads], before any soft cap. `chosen` is packed."""
    query, key = lax.stop_gradient((query, whole_rows(layout, key)))
    options = dataclasses.replace(options, soft_cap=0.0)

    def work(tile: Tile) -> jax.Array:
        own_query, own_chosen = tile.arrays
        scores = of_heads(own_query, key[:, tile.keys], options)
        return jnp.where(tile.unpacked(own_chosen)[:, None], scores, MASKED).max(-1).swapaxes(1, 2)

    return by_tile(work, (query, chosen), span, key.shape[1], query.shape[2], layout)
