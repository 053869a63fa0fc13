"""Grows the vocabulary of loaded weights, for tokens that were added to their tokenizer."""

import functools

import jax
import jax.numpy as jnp

from MaxText import pytrees
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree


def grown(params: Tree, size_before: int, model: Transformer) -> Tree:
    """Returns the weights with the model's larger vocabulary.

    A new token starts at the mean of the others, in the embedding and in the head. Its logit is then the mean of
    theirs, before any soft cap, so the model's predictions hardly change.
    """
    weights = pytrees.flat(model.weights)
    wanted = pytrees.flat(model.abstract_params())
    leaves = pytrees.flat(params)
    for path in ("token_embedder/embedding", "decoder/logits_dense/kernel"):
        if path in leaves:
            axis = weights[path].axes.index("vocab")
            extend = functools.partial(_extended, size_before=size_before, size=wanted[path].shape[axis], axis=axis)
            leaves[path] = jax.jit(extend, out_shardings=wanted[path].sharding)(leaves[path])
    return pytrees.nested(leaves)


def _extended(table: jax.Array, size_before: int, size: int, axis: int) -> jax.Array:
    known = jax.lax.slice_in_dim(table, 0, size_before, axis=axis)  # Without the padding.
    mean = known.mean(axis, dtype=jnp.float32, keepdims=True).astype(table.dtype)
    return jnp.concatenate([known, mean.repeat(size - size_before, axis)], axis)
