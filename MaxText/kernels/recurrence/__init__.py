"""Linear attention with a state that decays: the one chunked scan of Mamba-2, Gated DeltaNet and Kimi Delta Attention.

With a decay a = exp(`log_decay`) and a writing `strength` b, each token does this to its head's state S:

    S = a S,   S = S + k u',   output = S' q.

Mamba-2 writes u = b v. The delta rule `corrects` what the state already holds for the key: u = b (v - S' k).

`query` and `key` are [batch, length, key_heads, key_dim], and `value` is [batch, length, heads, value_dim], where
each key head serves as many consecutive heads. `log_decay` and `strength` are float32 [batch, length, heads]. Under the
delta rule with a key for every head, `log_decay` may have a last axis for the key's channels. A state is float32
[batch, heads, key_dim, value_dim].
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.matmul import Matmul
from MaxText.kernels.recurrence import decays, triangular
from MaxText.kernels.recurrence.passing import KEPT, keep, pass_state

# The chunks of a span are computed together, but for passing the state on. That spares an accelerator most of its
# kernel launches. A CPU takes one chunk at a time, which stays in its cache.
_SPAN_TOKENS = 8192


class Tokens(NamedTuple):
    """The rule's operands."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    log_decay: jax.Array
    strength: jax.Array


def one_token(tokens: Tokens, state: jax.Array, corrects: bool) -> tuple[jax.Array, jax.Array]:
    """Returns the output [batch, 1, heads, value_dim] of a sequence of length 1, and the new state."""
    query, key, value, log_decay, strength = (x[:, 0].astype(jnp.float32) for x in tokens)
    query, key = (jnp.repeat(x, value.shape[1] // x.shape[1], axis=1)[..., None] for x in (query, key))
    state *= jnp.exp(log_decay).reshape(*state.shape[:2], -1, 1)
    if corrects:
        value -= (state * key).sum(-2)
    state += key * (strength[..., None] * value)[..., None, :]
    return (state * query).sum(-2)[:, None].astype(tokens.value.dtype), state


def in_chunks(
    tokens: Tokens, starts: jax.Array, chunk: int, matmul: Matmul, corrects: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the outputs [batch, length, heads, value_dim] and the last state.

    The state is 0 at first, and again at each token that `starts` [batch, length] marks. The backward pass keeps the
    state before each span and what is named `KEPT`, and computes the rest again. With a decay for each channel,
    `chunk` must be a power of two.
    """
    batch, length, heads, value_dim = tokens.value.shape
    key_dim = tokens.key.shape[-1]
    chunk = min(chunk, 1 << (length - 1).bit_length())
    longest_span = chunk if matmul.platform == "cpu" else _SPAN_TOKENS
    spans = math.ceil(length / longest_span)
    chunks = math.ceil(length / (spans * chunk))
    correcting = _correcting_one_chunk if chunks == 1 else _correcting
    rule = correcting if corrects else _adding

    def cut(x: jax.Array) -> jax.Array:
        """Takes [batch, length, ...] to [spans, chunks * batch, chunk, ...]. Padding neither decays nor writes."""
        x = jnp.pad(x, [(0, 0), (0, spans * chunks * chunk - length)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, spans * chunks, -1).swapaxes(0, 1).reshape(spans, -1, chunk, *x.shape[2:])

    def span(state: jax.Array, inputs: tuple[Tokens, jax.Array]) -> tuple[jax.Array, jax.Array]:
        state, outputs = rule(matmul, state, *inputs)
        return state, outputs.reshape(-1, heads, chunk, value_dim).swapaxes(1, 2).astype(tokens.value.dtype)

    policy = jax.checkpoint_policies.save_only_these_names(KEPT)
    step = jax.checkpoint(span, policy=policy, prevent_cse=False)
    # Within the scan a state has the key's channels last, where both rules multiply it without a transposition.
    empty = jnp.zeros((batch * heads, value_dim, key_dim), jnp.float32)
    state, outputs = lax.scan(step, empty, jax.tree.map(cut, (tokens, starts)))
    outputs = outputs.reshape(spans * chunks, batch, -1).swapaxes(0, 1).reshape(batch, -1, heads, value_dim)
    return keep(outputs[:, :length]), state.reshape(batch, heads, value_dim, key_dim).mT


# In the equations below, n counts the heads of all chunks and sequences, i and j are tokens of a chunk, and k and v are
# channels. D[i, j] is what is left at token i of what token j wrote, d[i] is what is left of the state S that the chunk
# began with, and e[j] = D[last, j]. Arrays have few axes, since a CPU reduces slowly where one has size 1.


def _adding(matmul: Matmul, state: jax.Array, tokens: Tokens, starts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the state after a span, and its outputs [n, i, v]. With U = b * V, a chunk gives:

    O = d * Q S + (D * Q K') U,   and the new state is d[last] S + K' (e * U).
    """
    query, key, value, log_decay, strength = map(_by_head, tokens)
    chunk, value_dim = value.shape[1:]
    left = decays.of_heads(log_decay, starts)
    values = strength[..., None] * value

    def by_group(x: jax.Array) -> jax.Array:
        """Gives the heads that share their keys an axis, so that they share one matmul with those."""
        return x.reshape(len(key), -1, *x.shape[1:])

    def step(state: jax.Array, kept: jax.Array, written: jax.Array) -> tuple[jax.Array, tuple[()]]:
        return kept * state + written, ()

    written = matmul.narrow("njgv,njk->ngvk", by_group(left.at_end * values).swapaxes(1, 2), key)
    inputs = left.of_state[:, -1:], written.reshape(len(value), value_dim, -1)
    state, states, _ = pass_state(step, matmul.dtype, state, inputs)

    scores = by_group(left.of_token) * matmul.narrow("nik,njk->nij", query, key)[:, None]
    outputs = matmul.narrow("nij,njv->niv", scores.reshape(-1, chunk, chunk), values)
    recalled = matmul.narrow("nik,ngvk->nigv", query, by_group(states)).swapaxes(1, 2)
    return state, outputs + left.of_state * recalled.reshape(value.shape)


def _correcting(matmul: Matmul, state: jax.Array, tokens: Tokens, starts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the state after a span, and its outputs [n, i, v].

    Each correction depends on the earlier ones, so those of a chunk solve a triangular system:

        (I + b * strictly_lower(D * K K')) U = b * (V - d * K S)
        O = d * Q S + (D * Q K') U,   and the new state is d[last] S + (e * K)' U.
    """
    query, key, value, log_decay, strength = map(_by_head, tokens)
    for_each_head = functools.partial(_repeated, heads=len(value))
    if log_decay.ndim == key.ndim:
        left, scores, overlaps = decays.of_channels(matmul, query, key, log_decay, starts)
        scores, overlaps = keep((scores.astype(matmul.dtype), overlaps))
    else:
        left = decays.of_heads(log_decay, starts)
        scores = left.of_token * for_each_head(matmul.narrow("nik,njk->nij", query, key))
        overlaps = left.of_token * for_each_head(matmul.wide("nik,njk->nij", key, key))
        query = for_each_head(query)
        key = for_each_head(key)

    # U = corrections + recall S, of which only S has to wait for the chunk before.
    inverse = triangular.inverse_of_unit_lower(strength[..., None] * overlaps)
    solve = functools.partial(matmul.narrow, "nij,njc->nic", inverse * strength[:, None])
    recall = keep(solve(-left.of_state * key))
    inputs = left.of_state[:, -1:], solve(value), recall, (left.at_end * key).astype(matmul.dtype)

    def step(
        state: jax.Array, kept: jax.Array, corrections: jax.Array, recall: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        corrections += matmul.narrow("nik,nvk->niv", recall, state)
        return kept * state + matmul.narrow("niv,nik->nvk", corrections, keys), corrections

    state, states, corrections = pass_state(step, matmul.dtype, state, inputs)
    outputs = matmul.narrow("nik,nvk->niv", left.of_state * query, states)
    return state, outputs + matmul.narrow("nij,njv->niv", scores, corrections)


def _correcting_one_chunk(
    matmul: Matmul, state: jax.Array, tokens: Tokens, starts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Is `_correcting` with fewer and larger matmuls. S is known, so Q and K read it together before U is solved."""
    query, key, value, log_decay, strength = map(_by_head, tokens)
    heads, chunk, _ = value.shape
    both = jnp.concatenate([query, key], axis=1)
    if log_decay.ndim == key.ndim:
        left, scores, overlaps = decays.of_channels(matmul, query, key, log_decay, starts)
        scores, overlaps = keep((scores.astype(matmul.dtype), overlaps))
    else:
        left = decays.of_heads(log_decay, starts)
        products = _repeated(keep(matmul.wide("nik,njk->nij", both, key)), heads)
        scores = left.of_token * products[:, :chunk]
        overlaps = left.of_token * products[:, chunk:]

    readers = jnp.concatenate([left.of_state] * 2, axis=1) * _repeated(both, heads)
    recalled = matmul.narrow("nik,nvk->niv", readers, state)
    errors = keep(value - recalled[:, chunk:])
    corrections = triangular.solve(matmul, strength[..., None] * overlaps, strength[..., None] * errors)
    outputs = recalled[:, :chunk] + matmul.narrow("nij,njv->niv", scores, corrections)
    written = matmul.narrow("niv,nik->nvk", corrections, left.at_end * _repeated(key, heads))
    return left.of_state[:, -1:] * state + written, outputs


def _repeated(x: jax.Array, heads: int) -> jax.Array:
    """Repeats what a key head has. Unlike a broadcast's, the gradient is a plain sum that fuses with others."""
    return jnp.stack([x] * (heads // len(x)), axis=1).reshape(-1, *x.shape[1:])


def _by_head(x: jax.Array) -> jax.Array:
    """Takes [chunks * batch, chunk, heads, ...] to [chunks * batch * heads, chunk, ...]."""
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], *x.shape[3:])
