"""Lets the optimizer see weights in other units than those in which they are stored.

Adam's steps do not scale with a weight. A query matrix that is stored divided by the root of its head's size would
therefore move that many times as fast as it does in the framework that it came from.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from MaxText.model.weights import Tree, path_name


@dataclasses.dataclass(frozen=True)
class Units:
    """A stored weight is `gain` times the optimizer's, plus `offset`. Both are by name, and most weights have none."""

    gains: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    offsets: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def weights(self, stored: Tree) -> Tree:
        """Returns the weights as the optimizer sees them."""

        def convert(path: Any, leaf: jax.Array) -> jax.Array:
            name = path_name(path)
            return ((leaf - self.offsets[name]) / self.gains[name]).astype(leaf.dtype) if name in self.gains else leaf

        return jax.tree.map_with_path(convert, stored)

    def scaled(self, tree: Tree) -> Tree:
        """Takes gradients to the optimizer's units, or its updates to the stored ones: the factor is the same."""

        def convert(path: Any, leaf: jax.Array) -> jax.Array:
            name = path_name(path)
            return (leaf * self.gains[name]).astype(leaf.dtype) if name in self.gains else leaf

        return jax.tree.map_with_path(convert, tree)
