"""Splits the parameters into those that train and those that are frozen."""

import dataclasses
import re
from collections.abc import Sequence

from flax import traverse_util

from MaxText.errors import Refusal
from MaxText.model.lora import is_adapter
from MaxText.model.weights import Tree


@dataclasses.dataclass(frozen=True)
class Freeze:
    """The names of the frozen weights. They are split off before the gradient, so they have no optimizer state."""

    names: frozenset[str] = frozenset()

    @classmethod
    def all_but(cls, patterns: Sequence[str], weights: Tree) -> "Freeze":
        """Reads `trainable_parameters_mask`. Adapters always train; with neither, every weight that can does."""
        always = frozenset(name for name, weight in _by_name(weights).items() if weight.frozen)
        names = [name for name in _by_name(weights) if name not in always]
        trainable = set(filter(is_adapter, names))
        if not patterns and not any(map(is_adapter, _by_name(weights))):
            return cls(always)
        for pattern in patterns:
            found = matching(pattern, names, key="trainable_parameters_mask")
            if not found:
                raise Refusal(
                    f"trainable_parameters_mask: {pattern!r} matches no weight that can train. They have names "
                    f"such as {names[0]} and {names[-1]}."
                )
            trainable |= found
        return cls(always | frozenset(names) - trainable)

    def trainable(self, params: Tree) -> Tree:
        """Returns the tree without its frozen leaves."""
        return _nested({name: leaf for name, leaf in _by_name(params).items() if name not in self.names})

    def merge(self, trainable: Tree, params: Tree) -> Tree:
        """Returns `params` with its trainable leaves replaced."""
        return _nested(_by_name(params) | _by_name(trainable))


def matching(pattern: str, names: Sequence[str], key: str) -> set[str]:
    """Returns the names in which the regular expression is found, with or without a checkpoint's `params/` in front."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise Refusal(f"{key}: {pattern!r} is not a regular expression: {error}.") from None
    return {name for name in names if expression.search(name) or expression.search(f"params/{name}")}


def _by_name(tree: Tree) -> Tree:
    return traverse_util.flatten_dict(tree, sep="/")


def _nested(leaves: Tree) -> Tree:
    return traverse_util.unflatten_dict(leaves, sep="/")
