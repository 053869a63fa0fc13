"""Weights that do not train. A run stores them once, in a folder beside its checkpoints, which name it."""

import json
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import xxhash

from MaxText import pytrees
from MaxText.store import trees


class Frozen(NamedTuple):
    """A part of the state, and the name of the folder that holds it."""

    name: str
    tree: trees.Tree


def split(tree: trees.Tree, paths: Collection[str]) -> tuple[trees.Tree, Frozen]:
    """Returns the state without the leaves at these paths, and those leaves.

    The folder is named by their values. So if one changes after all, as when a resume has trained it for a while,
    a new folder is written, and no checkpoint names other weights than its own.
    """
    leaves = pytrees.flat(tree)
    frozen = {path: leaves.pop(path) for path in sorted(paths)}
    sums = jax.device_get(_sums_of_bits(frozen))
    described = [(path, leaf.shape, str(leaf.dtype), int(sums[path])) for path, leaf in frozen.items()]
    digest = xxhash.xxh3_64_hexdigest(json.dumps(described).encode())
    return pytrees.nested(leaves), Frozen(f"frozen-{digest}", pytrees.nested(frozen))


@jax.jit
def _sums_of_bits(leaves: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Integers add alike in any order, so the sums are the same on every mesh."""
    return {path: leaf.view(f"uint{8 * leaf.itemsize}").sum(dtype=jnp.uint32) for path, leaf in leaves.items()}
