"""What changes from step to step. A checkpoint stores these fields under these names."""

from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from MaxText.model.weights import Tree, path_name


class TrainState(NamedTuple):
    step: Any  # The next step to run.
    params: Tree  # {"params": the model's tree}, as MaxText stores it.
    opt_state: Any
    buffers: Tree  # Values that no gradient changes.


def placed_like(tree: Any, params: Tree, replicated: NamedSharding, memory_kind: str | None = None) -> Any:
    """Gives each abstract leaf that mirrors a parameter, as a moment does, that parameter's sharding."""
    by_name = {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(params)}

    def place(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        mirrored = (by_name.get(path_name(path[start:])) for start in range(len(path)))
        sharding = next((param.sharding for param in mirrored if param and param.shape == leaf.shape), replicated)
        if memory_kind and leaf.ndim:
            sharding = sharding.with_memory_kind(memory_kind)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, tree)


def shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)
