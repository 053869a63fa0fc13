"""What changes from step to step, and where on the mesh it is kept."""

import itertools
import math
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from MaxText.model.weights import Tree, path_name
from MaxText.parallel.layout import Layout, partition

UNSAVED_TEACHER = "distillation-teacher"  # The name of the teacher that is loaded anew on each start.
_SMALLEST_SHARDED = 256  # Counts and coefficients are not worth a collective.


class TrainState(NamedTuple):
    """All that a checkpoint holds of the model. It stores these fields under these names."""

    step: Any  # The next step to run.
    params: Tree  # {"params": the model's tree}, as MaxText stores it.
    opt_state: Any  # Of the trainable parameters alone.
    buffers: Tree  # Values that no gradient changes.

    def with_teachers(self, teachers: Tree) -> "TrainState":
        """Returns the state with the teachers' weights, by name, among the objective's buffers."""
        if not teachers:
            return self
        objective = self.buffers["objective"] | {"teachers": teachers}
        return self._replace(buffers=self.buffers | {"objective": objective})

    def to_save(self) -> "TrainState":
        """Returns the state without the weights of a distillation's teacher."""
        objective = self.buffers["objective"]
        if UNSAVED_TEACHER not in objective.get("teachers", {}):
            return self
        others = {name: value for name, value in objective.items() if name != "teachers"}
        return self._replace(buffers=self.buffers | {"objective": others})


def shard_like_params(tree: Any, params: Tree, layout: Layout, memory_kind: str | None = None) -> Any:
    """Gives each abstract leaf a sharding, whatever its shape. A leaf's owner is the parameter that its path names.

    - A leaf of its owner's shape, such as a moment, is sharded as its owner is.
    - One with some of its owner's axes, such as a factored moment, keeps the shardings of those.
    - Any other, such as a stack of preconditioners, is spread over all mesh axes that shard parameters.
    """
    by_name = {path_name(path): param for path, param in jax.tree.leaves_with_path(params)}
    used = {axis for param in by_name.values() for axis in jax.tree.leaves(tuple(param.sharding.spec))}
    mesh_axes = [axis for axis in layout.mesh.axis_names if axis in used]

    def spec_of(path: Any, shape: tuple[int, ...]) -> PartitionSpec:
        owner = _owner(path, by_name)
        if owner is not None and owner.shape == shape:
            return owner.sharding.spec
        if math.prod(shape) < _SMALLEST_SHARDED:
            return PartitionSpec()
        if owner is not None and (kept := _kept_axes(shape, owner.shape)):
            inherited = [owner.sharding.spec[axis] for axis in kept]
            if any(inherited):
                return PartitionSpec(*inherited)
        return _spread(shape, mesh_axes, layout)

    def place(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(layout.mesh, spec_of(path, leaf.shape))
        if memory_kind and leaf.ndim:
            sharding = sharding.with_memory_kind(memory_kind)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, tree)


def shardings(tree: Any) -> Any:
    """Returns the sharding of each leaf."""
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def _owner(path: Any, params: dict[str, Any]) -> Any:
    """Returns the parameter whose name is a part of the path, or None."""
    for start, stop in itertools.combinations(range(len(path) + 1), 2):
        if (name := path_name(path[start:stop])) in params:
            return params[name]
    return None


def _kept_axes(shape: tuple[int, ...], whole: tuple[int, ...]) -> tuple[int, ...]:
    """Returns axes of `whole` that give `shape` when the others are dropped, or () if none do."""
    for axes in itertools.combinations(range(len(whole)), len(shape)):
        if tuple(whole[axis] for axis in axes) == shape:
            return axes
    return ()


def _spread(shape: tuple[int, ...], mesh_axes: list[str], layout: Layout) -> PartitionSpec:
    """Gives each mesh axis to the first dimension that it divides, since that is where blocks are stacked."""
    dimensions = []
    for size in shape:
        dimensions.append(layout.dividing(mesh_axes, size))
        mesh_axes = [axis for axis in mesh_axes if axis not in dimensions[-1]]
    return partition(*dimensions)
