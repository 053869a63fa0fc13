"""Pytrees as flat dicts of their leaves by path, and back."""

from typing import Any

import jax
from flax import traverse_util

Tree = dict[str, Any]


def flat(tree: Any) -> dict[str, Any]:
    """Returns the leaves of any pytree, by paths such as `params/decoder/scale`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def nested(leaves: dict[str, Any]) -> Tree:
    """Returns nested dicts, from leaves by their paths."""
    return traverse_util.unflatten_dict(leaves, sep="/")


def plain(tree: Any) -> Tree:
    """Returns a pytree as nested dicts alone, so that what is stored depends on no class of ours or of Optax."""
    return nested(flat(tree))


def shaped_like(template: Any, tree: Tree) -> Any:
    """Returns the leaves of `tree` in the structure of `template`. This is the inverse of `plain`."""
    leaves = flat(tree)
    return jax.tree.unflatten(jax.tree.structure(template), [leaves[name] for name in flat(template)])
