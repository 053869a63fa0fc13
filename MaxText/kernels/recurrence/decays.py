"""What is left, within a chunk, of the incoming state and of what each token writes.

Arrays begin with an axis for the heads of all chunks and sequences, and `starts` with one for the chunks and sequences.
Nothing is left across the start of a document. No exponent is positive, so no decay is too strong.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from MaxText.kernels.matmul import Matmul
from MaxText.kernels.recurrence.triangular import between_blocks, exact_matmul

_STRONGEST = -30.0  # A stronger decay leaves nothing that float32 could add to a token's own term either.
_GRID = 16  # Sums of multiples of 1 / _GRID are exact.


class Left(NamedTuple):
    """Shares between 0 and 1. The first two have a last axis for the key's channels, or of size 1."""

    of_state: jax.Array  # [heads, i, channels]: of the incoming state, at token i.
    at_end: jax.Array  # [heads, j, channels]: of what token j wrote, at the chunk's last token.
    of_token: (
        jax.Array
    )  # [heads, i, j]: of what token j wrote, at token i. With a decay for each channel, only the mask.


class _Totals(NamedTuple):
    """Running sums of the log decay. A difference of two rounded sums would lose a weak decay after strong ones."""

    coarse: jax.Array  # Exact.
    fine: jax.Array  # The small rest, which carries the gradient.

    @classmethod
    def of(cls, log_decay: jax.Array, summed: Callable[[jax.Array], jax.Array]) -> "_Totals":
        log_decay = jnp.maximum(log_decay, _STRONGEST)
        coarse = jnp.round(log_decay * _GRID) / _GRID
        return cls(summed(coarse), summed(log_decay - coarse))

    def map(self, function: Callable[[jax.Array], jax.Array]) -> "_Totals":
        return _Totals(function(self.coarse), function(self.fine))

    def since(self, earlier: "_Totals") -> jax.Array:
        return (self.coarse - earlier.coarse) + (self.fine - earlier.fine)


def of_heads(log_decay: jax.Array, starts: jax.Array) -> Left:
    """Takes `log_decay` [heads, chunk]."""
    heads, chunk = log_decay.shape
    totals = _Totals.of(log_decay, lambda x: exact_matmul(x, np.tri(chunk, dtype=np.float32).T)[..., None])
    reaches = _reaches(starts, heads)
    is_diagonal = np.eye(chunk, dtype=bool)  # Its large gradients would only cancel.
    of_token = _exp_where(reaches.of_token & ~is_diagonal, totals.since(totals.map(jnp.matrix_transpose)))
    return _left(totals, reaches, of_token + is_diagonal)


def of_channels(
    matmul: Matmul, query: jax.Array, key: jax.Array, log_decay: jax.Array, starts: jax.Array
) -> tuple[Left, jax.Array, jax.Array]:
    """Takes three arrays [heads, chunk, key_dim]. Also returns the decayed Q K', and K K' below its diagonal.

    A decay from token j to token i is the product of two, which meet at any token between them. So the second of two
    neighbouring blocks meets the first in one matmul, if both are decayed to the boundary between them.
    """
    heads, chunk, _ = key.shape
    so_far = jnp.broadcast_to(np.tri(chunk, dtype=np.float32), (heads, chunk, chunk))
    totals = _Totals.of(log_decay, functools.partial(exact_matmul, so_far))
    levels = [_across_boundaries(matmul, 2**level, query, key, totals) for level in range(chunk.bit_length() - 1)]

    reaches = _reaches(starts, heads)
    scores, overlaps = (jnp.where(reaches.of_token, sum(level[which] for level in levels), 0.0) for which in range(2))
    scores += np.eye(chunk, dtype=np.float32) * (query.astype(jnp.float32) * key).sum(-1, keepdims=True)
    return _left(totals, reaches, reaches.of_token), scores, overlaps


def _across_boundaries(
    matmul: Matmul, size: int, query: jax.Array, key: jax.Array, totals: _Totals
) -> tuple[jax.Array, jax.Array]:
    """Takes [count, chunk, key_dim]. Returns the decayed Q K' and K K', with zeros but `between_blocks`."""
    count, chunk, channels = key.shape
    pairs = chunk // (2 * size)

    def first(x: jax.Array) -> jax.Array:
        return x.reshape(count, pairs, 2, size, channels)[:, :, 0]

    def second(x: jax.Array) -> jax.Array:
        return x.reshape(count, pairs, 2, size, channels)[:, :, 1]

    boundary = totals.map(lambda x: lax.stop_gradient(first(x)[:, :, -1:]))  # It cancels in each product.
    to_boundary = jnp.exp(boundary.since(totals.map(first)))
    from_boundary = jnp.exp(totals.map(second).since(boundary))
    earlier = (first(key) * to_boundary).reshape(count, -1, channels)

    def with_earlier(x: jax.Array) -> jax.Array:
        # All pairs share one matmul, since small ones are slow. What it gives across pairs is masked.
        products = matmul.narrow("nik,njk->nij", (second(x) * from_boundary).reshape(earlier.shape), earlier)
        in_place = jnp.pad(products.reshape(-1, 1, chunk // 2, 1, size), [(0, 0), (1, 0), (0, 0), (0, 1), (0, 0)])
        return jnp.where(between_blocks(chunk, size), in_place.reshape(count, chunk, chunk), 0).astype(jnp.float32)

    return with_earlier(query), with_earlier(key)


def _left(totals: _Totals, reaches: Left, of_token: jax.Array) -> Left:
    of_state = _exp_where(reaches.of_state, totals.coarse + totals.fine)
    at_end = _exp_where(reaches.at_end, totals.map(lambda x: x[..., -1:, :]).since(totals))
    return Left(of_state, at_end, of_token)


def _reaches(starts: jax.Array, heads: int) -> Left:
    """Returns where anything is left, as masks."""
    so_far = np.tri(starts.shape[-1], dtype=bool)
    documents = jnp.repeat((starts[:, None] & so_far).sum(-1), heads // len(starts), axis=0)[..., None]
    return Left(documents == 0, documents == documents[..., -1:, :], (documents == documents.mT) & so_far)


def _exp_where(mask: jax.Array, exponent: jax.Array) -> jax.Array:
    return jnp.exp(jnp.where(mask, exponent, -jnp.inf))
