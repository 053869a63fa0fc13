"""The one place where logical array axes become mesh axes."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Axes = Sequence[str | None]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh, with the ordered rules that map a logical axis, such as `embed`, to mesh axes."""

    mesh: Mesh
    rules: tuple[tuple[str, tuple[str, ...]], ...]

    @property
    def device(self) -> Any:
        """One of the devices, which are all of one kind."""
        return self.mesh.devices.flat[0]

    @property
    def platform(self) -> str:
        return self.device.platform

    def size(self, mesh_axes: Iterable[str]) -> int:
        return math.prod(self.mesh.shape.get(axis, 1) for axis in mesh_axes)

    def assign(self, axes: Axes, shape: Sequence[int], without: Iterable[str] = ()) -> list[tuple[str, ...]]:
        """Returns the mesh axes of each dimension, by first fit. One that does not divide its dimension is left out."""
        assigned: dict[int, tuple[str, ...]] = {}
        taken: set[str] = set()
        # The rules offer the sequence axis to the heads first; a length keeps it, so that attention can balance it.
        reserved = self.offered("activation_length") if "activation_length" in axes else ()
        for name, offered in self.rules:
            wanted = [axis for axis in offered if name == "activation_length" or axis not in reserved]
            if name not in axes:
                continue
            dimension = axes.index(name)
            if dimension not in assigned and taken.isdisjoint(wanted):
                assigned[dimension] = self.dividing((axis for axis in wanted if axis not in without), shape[dimension])
                taken.update(wanted)
        split = [assigned.get(dimension, ()) for dimension in range(len(axes))]
        if "layers" in axes and not split[axes.index("layers")] and (stages := self.offered("layers")):
            # A depth that the stages do not divide must not put all layers on each of them.
            for dimension in sorted(range(len(axes)), key=lambda dimension: -shape[dimension]):
                if shape[dimension] % self.size(split[dimension] + stages) == 0:
                    split[dimension] += stages
                    break
        return split

    def dividing(self, mesh_axes: Iterable[str], length: int) -> tuple[str, ...]:
        """Returns as many of the mesh axes as divide the length together, without those of size 1."""
        kept: tuple[str, ...] = ()
        for axis in mesh_axes:
            if self.size([axis]) > 1 and length % self.size([*kept, axis]) == 0:
                kept += (axis,)
        return kept

    def offered(self, name: str) -> tuple[str, ...]:
        """Returns the mesh axes, larger than 1, of the first rule for a logical axis."""
        return next((self.dividing(axes, 0) for rule, axes in self.rules if rule == name), ())

    def sharding(self, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
        return NamedSharding(self.mesh, partition(*self.assign(axes, shape)))

    def constrain(self, x: jax.Array, axes: Axes, without: Iterable[str] = ()) -> jax.Array:
        return self.pin(x, partition(*self.assign(axes, x.shape, without)))

    def pin(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        return x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

    def per_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """Runs the function on each device's own shards, which the two trees of `PartitionSpec` describe."""
        if self.mesh.size == 1:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def partition(*dimensions: Sequence[str]) -> PartitionSpec:
    return PartitionSpec(*(tuple(axes) or None for axes in dimensions))
