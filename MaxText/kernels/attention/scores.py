"""Reads the attention scores themselves, which the fused kernels never write, one tile of queries at a time.

The compiler shards this work. Every loop has a fixed number of iterations, so a GPU never waits for the host.
"""

import dataclasses
import functools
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

    by_query: Any  # Their entries of the arrays that were given, each [batch, queries, ...].
    by_key: Any  # The same for the keys.
    first_key: int
    visible: jax.Array  # [batch, queries, keys]

    def unpacked(self, chosen: jax.Array | None) -> jax.Array:
        """Returns which keys the queries read. `chosen` is their entry of a packed choice, or None for all."""
        if chosen is None:
            return self.visible
        return unpack(chosen[..., self.first_key // BITS :], self.visible.shape[-1])


# Returns a tree of [batch, queries, ...], and one of [batch, keys, ...] that is added up over the tiles, or None.
Work = Callable[[Tile], tuple[Any, Any]]


def unpack(chosen: jax.Array, keys: int) -> jax.Array:
    """Takes bytes [..., ceil(keys / 8) or more] to booleans [..., keys]."""
    return jnp.unpackbits(chosen[..., : -(-keys // BITS)], axis=-1, count=keys).astype(bool)


def by_tile(work: Work, by_query: Any, by_key: Any, span: Span, heads: int, layout: Layout) -> tuple[Any, Any]:
    """Returns the results of `work` for all queries and all keys. It forms the scores of `heads` heads.

    `by_query` is a tree of [batch, queries, ...], and `by_key` one of [batch, keys, heads, channels]. Neither gets a
    gradient. A tile may be padded with queries whose entries are 0.
    """
    by_query, by_key = lax.stop_gradient((by_query, jax.tree.map(functools.partial(_whole_rows, layout), by_key)))
    batch, queries = jax.tree.leaves(by_query)[0].shape[:2]
    keys = jax.tree.leaves(by_key)[0].shape[1]
    bounds = span.bounds(batch, queries, keys)
    shards = layout.assign(("activation_batch", "activation_length", "activation_heads"), (batch, queries, heads))
    room = _SCORES_AT_ONCE[layout.platform] * layout.size(itertools.chain(*shards))
    bands = 1
    if span.causal and not shards[1]:  # Where devices split the queries, a band would leave most of them idle.
        bands = max(min(queries // _SHORTEST_BAND, _MOST_BANDS), 1)
    results = []
    sums = []
    for start, stop in itertools.pairwise(queries * band // bands for band in range(bands + 1)):
        first_key = max(start - span.window + 1, 0) // BITS * BITS if span.causal and span.window else 0
        end_key = stop if span.causal else keys
        scores = batch * heads * (stop - start) * (end_key - first_key)
        tiles = min(1 << (-(-scores // room) - 1).bit_length(), stop - start)
        band = _stretch((by_query, bounds), start, stop), _stretch(by_key, first_key, end_key)
        of_queries, of_keys = _of_band(work, *band, first_key, tiles)
        results.append(of_queries)
        sums.append(_padded(of_keys, first_key, keys - end_key))
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *results)
    return joined, jax.tree.map(lambda *parts: sum(parts), *sums)


def _of_band(work: Work, by_query: Any, by_key: Any, first_key: int, tiles: int) -> tuple[Any, Any]:
    """Queries are dealt to the tiles in turn, so each stays on its device."""
    queries = jax.tree.leaves(by_query)[0].shape[1]
    index = first_key + jnp.arange(jax.tree.leaves(by_key)[0].shape[1])

    def one_tile(own: Any) -> tuple[Any, Any]:
        arrays, (first, last) = own
        return work(Tile(arrays, by_key, first_key, (first[..., None] <= index) & (index <= last[..., None])))

    def add_tile(sums: Any, own: Any) -> tuple[Any, Any]:
        of_queries, of_keys = one_tile(own)
        return jax.tree.map(jnp.add, sums, of_keys), of_queries

    if tiles == 1:
        return one_tile(by_query)
    padded = _padded(by_query, 0, -queries % tiles)
    dealt = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(len(x), -1, tiles, *x.shape[2:]), 2, 0), padded)
    _, shapes = jax.eval_shape(one_tile, jax.tree.map(lambda x: x[0], dealt))
    sums, results = lax.scan(add_tile, jax.tree.map(jnp.zeros_like, shapes), dealt)
    in_order = jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2).reshape(x.shape[1], -1, *x.shape[3:]), results)
    return _stretch(in_order, 0, queries), sums


def _stretch(tree: Any, start: int, stop: int) -> Any:
    return jax.tree.map(lambda x: x[:, start:stop], tree)


def _padded(tree: Any, before: int, after: int) -> Any:
    return jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (before, after)] + [(0, 0)] * (x.ndim - 2)), tree)


def _whole_rows(layout: Layout, keys: jax.Array) -> jax.Array:
    """Gathers [batch, length, heads, channels] along its length, once for all tiles."""
    axes = ("activation_batch", None, "activation_kv_heads", None)
    return layout.constrain(keys, axes, without=layout.offered("activation_length"))


def products(equation: str, query: jax.Array, key: jax.Array, options: AttentionOptions) -> jax.Array:
    """Returns float32 values. An accelerator writes them in the compute type, since their bytes decide the time."""
    matmul = options.matmul
    if matmul.platform == "cpu" or options.float32_scores or options.float32_operands:
        return dataclasses.replace(options, soft_cap=0.0).scores(equation, query, key)
    narrow = jnp.einsum(equation, query.astype(matmul.dtype), key.astype(matmul.dtype), precision=matmul.precision)
    return narrow.astype(jnp.float32)


def of_heads(query: jax.Array, key: jax.Array, options: AttentionOptions) -> jax.Array:
    """Returns the logits [batch, heads, queries, keys], before any soft cap."""
    batch, queries, heads, channels = query.shape
    grouped = query.reshape(batch, queries, key.shape[2], -1, channels)
    return products("bqkgd,bskd->bkgqs", grouped, key, options).reshape(batch, heads, queries, -1)


def masked(logits: jax.Array, reads: jax.Array) -> jax.Array:
    """Hides the logits outside `reads` [batch, queries, keys].

    A `where` would be given a constant of the logits' size, which JAX moves out of the loop and so stores.
    """
    return logits + jnp.where(reads, 0, MASKED)[:, None]


def largest(
    query: jax.Array, key: jax.Array, span: Span, chosen: jax.Array | None, options: AttentionOptions, layout: Layout
) -> jax.Array:
    """Returns each query's largest logit [batch, queries, heads], before any soft cap. `chosen` is packed."""

    def work(tile: Tile) -> tuple[jax.Array, None]:
        own_query, own_chosen = tile.by_query
        logits = of_heads(own_query, tile.by_key, options)
        return masked(logits, tile.unpacked(own_chosen)).max(-1).swapaxes(1, 2), None

    return by_tile(work, (query, chosen), key, span, query.shape[2], layout)[0]
