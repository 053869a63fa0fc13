"""Reads parameters from an Orbax checkpoint, ours or MaxText's."""

from MaxText.checkpoint import trees
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree


def load_params(path: str, model: Transformer) -> Tree:
    return trees.restore(trees.find_items(path), {"params": {"params": model.abstract_params()}})["params"]["params"]
