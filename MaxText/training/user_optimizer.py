"""Fits a user's Optax transformation to the train state."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from MaxText.model.weights import Tree


def adapt(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Returns the optimizer for `{"params": tree}`, with a state that a checkpoint can hold.

    The user's sees the tree itself, as callbacks and objectives do.
    """

    def init(params: Tree) -> Any:
        return jax.tree.map(_to_stored, optimizer.init(params["params"]))

    def update(grads: Tree, stored: Any, params: Any = None) -> tuple[Tree, Any]:
        template = jax.eval_shape(optimizer.init, params["params"])
        state = jax.tree.map(_from_stored, template, stored)
        updates, state = optimizer.update(grads["params"], state, params["params"])
        return {"params": updates}, jax.tree.map(_to_stored, state)

    return optax.GradientTransformation(init, update)


def _to_stored(leaf: Any) -> jax.Array:
    """Orbax stores neither a random key as such, nor an empty array."""
    leaf = jnp.asarray(leaf)
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    return leaf if leaf.size else jnp.zeros((), leaf.dtype)


def _from_stored(like: Any, stored: jax.Array) -> jax.Array:
    if _is_key(like):
        return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    return stored if like.size else jnp.zeros(like.shape, like.dtype)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
