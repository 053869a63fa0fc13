"""The gated delta rule: linear attention whose state decays, and is corrected towards each new value.

With a decay a = exp(`log_decay`) and a writing `strength` b, each token does this to its head's state S:

    S = a S,   S = S + k u' with the correction u = b (v - S' k),   output = S' q.

`query` and `key` are [batch, length, key_heads, key_dim], and `value` is [batch, length, heads, value_dim], where
each key head serves as many consecutive heads. `log_decay` and `strength` are float32 [batch, length, heads]. A state
is float32 [batch, heads, key_dim, value_dim].
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.matmul import Matmul

_INVERSE = "delta_rule_inverse"
_exact_product = functools.partial(jnp.matmul, precision="highest")


class Tokens(NamedTuple):
    """The rule's operands."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    log_decay: jax.Array
    strength: jax.Array


def one_token(tokens: Tokens, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the output [batch, 1, heads, value_dim] of a sequence of length 1, and the new state."""
    query, key, value, log_decay, strength = (x[:, 0].astype(jnp.float32) for x in tokens)
    query, key = (jnp.repeat(x, value.shape[1] // x.shape[1], axis=1)[..., None] for x in (query, key))
    state *= jnp.exp(log_decay)[..., None, None]
    correction = strength[..., None] * (value - (state * key).sum(-2))
    state += key * correction[..., None, :]
    return (state * query).sum(-2)[:, None].astype(tokens.value.dtype), state


def in_chunks(tokens: Tokens, starts: jax.Array, chunk: int, matmul: Matmul) -> tuple[jax.Array, jax.Array]:
    """Returns the outputs [batch, length, heads, value_dim] and the last state.

    The state is 0 at first, and again at each token that `starts` [batch, length] marks. The backward pass keeps the
    state before each chunk and the inverse of its system, and computes the rest again.
    """
    batch, length, heads, value_dim = tokens.value.shape
    key_heads, key_dim = tokens.key.shape[2:]
    chunk = min(chunk, length)

    def cut(x: jax.Array) -> jax.Array:
        """Takes [batch, length, ...] to [chunks, batch, chunk, ...]. The padding neither decays nor writes."""
        x = jnp.pad(x, [(0, 0), (0, -length % chunk)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, -1, chunk, *x.shape[2:]).swapaxes(0, 1)

    policy = jax.checkpoint_policies.save_only_these_names(_INVERSE)
    step = jax.checkpoint(functools.partial(_one_chunk, matmul), policy=policy, prevent_cse=False)
    empty = jnp.zeros((batch, key_heads, heads // key_heads, key_dim, value_dim), jnp.float32)
    state, outputs = lax.scan(step, empty, jax.tree.map(cut, (tokens, starts)))
    outputs = outputs.swapaxes(0, 1).reshape(batch, -1, heads, value_dim)
    return outputs[:, :length], state.reshape(batch, heads, key_dim, value_dim)


def _one_chunk(matmul: Matmul, state: jax.Array, inputs: tuple[Tokens, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Returns the state after a chunk, and its outputs. The heads are [key_heads, group] here.

    Let D[i, j] be what is left at token i of what token j wrote, and d[i] what is left of the incoming state S.
    Each correction depends on the earlier ones, so together they solve a triangular system:

        (I + b * strictly_lower(D * K K')) U = b * (V - d * K S)
        O = d * Q S + (D * Q K') U,   and the new state is d[last] S + K' (D[last] * U).
    """
    tokens, starts = inputs
    batch, key_heads, group = state.shape[:3]
    chunk = starts.shape[1]

    def by_head(x: jax.Array) -> jax.Array:
        """Takes [batch, chunk, heads, ...] to [batch, key_heads, group, chunk, ...]."""
        return jnp.moveaxis(x.reshape(batch, chunk, key_heads, group, *x.shape[3:]), 1, 3)

    query = tokens.query.swapaxes(1, 2)  # [batch, key_heads, chunk, key_dim]
    key = tokens.key.swapaxes(1, 2)
    strength = by_head(tokens.strength)[..., None]
    left_of_token, left_of_state = _decays(by_head(tokens.log_decay), starts)

    overlaps = matmul.wide("bhik,bhjk->bhij", key, key)[:, :, None]
    inverse = _inverse_of_unit_lower(strength * left_of_token * overlaps)
    recalled = left_of_state * matmul.wide("bhik,bhgkv->bhgiv", key, state)
    corrections = matmul.wide("bhgij,bhgjv->bhgiv", inverse, strength * (by_head(tokens.value) - recalled))

    scores = left_of_token * matmul.wide("bhik,bhjk->bhij", query, key)[:, :, None]
    outputs = left_of_state * matmul.wide("bhik,bhgkv->bhgiv", query, state)
    outputs += matmul.wide("bhgij,bhgjv->bhgiv", scores, corrections)
    written = matmul.wide("bhjk,bhgjv->bhgkv", key, left_of_token[..., -1, :, None] * corrections)
    state = left_of_state[..., -1:, :] * state + written
    return state, jnp.moveaxis(outputs, 3, 1).reshape(tokens.value.shape).astype(tokens.value.dtype)


def _decays(log_decay: jax.Array, starts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns D [..., chunk, chunk] and d [..., chunk, 1]. Nothing is left across the start of a document."""
    documents = jnp.cumsum(starts, axis=1)[:, None, None, :, None]
    total = jnp.cumsum(log_decay, axis=-1)[..., None]
    so_far = jnp.tri(starts.shape[1], dtype=bool)
    reaches = (documents == documents.mT) & so_far
    # Each span is summed by itself. A difference of two totals would lose a weak decay that follows strong ones.
    spans = _exact_product(so_far.astype(log_decay.dtype), jnp.where(so_far.T, 0, log_decay[..., None]))
    left_of_token = jnp.where(reaches, jnp.exp(spans), 0)
    return left_of_token, jnp.where(documents == 0, jnp.exp(total), 0)


@jax.custom_vjp
def _inverse_of_unit_lower(matrix: jax.Array) -> jax.Array:
    """Returns the inverse of I + strictly_lower(matrix), by products alone. A power series would cancel badly.

    If T inverts the diagonal blocks of some size, and B holds what lies below the first of each two, then T - T B T
    inverts the blocks of twice that size.
    """
    index = np.arange(matrix.shape[-1])

    def between_blocks(size: int) -> jax.Array:
        block = index // size
        return jnp.where((block[:, None] == block + 1) & (block % 2 == 0), matrix, 0)

    inverse = jnp.eye(len(index)) - between_blocks(1)
    for level in range(1, (len(index) - 1).bit_length()):
        inverse -= _exact_product(_exact_product(inverse, between_blocks(2**level)), inverse)
    return inverse


def _inverse_forward(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    inverse = checkpoint_name(_inverse_of_unit_lower(matrix), _INVERSE)
    return inverse, inverse


def _inverse_backward(inverse: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    """For T = (I + A)^-1, dA = -T' dT T'."""
    return (-jnp.tril(_exact_product(_exact_product(inverse.mT, grad), inverse.mT), -1),)


_inverse_of_unit_lower.defvjp(_inverse_forward, _inverse_backward)
