"""Parameters in Orbax checkpoints, ours or MaxText's: under either's names, stacked on either axis or one per layer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from MaxText import console
from MaxText.checkpoint import trees
from MaxText.errors import Refusal
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree, WeightSpec


@dataclasses.dataclass(frozen=True)
class Arrangement:
    family_names: bool
    layer_axis: int | None  # None: every layer has its own entry.

    def places(self, model: Transformer, path: str, weight: WeightSpec) -> dict[str, WeightSpec]:
        """Where a weight of the model is stored, and in what form."""
        if not weight.layers:
            return {path: weight}
        decoder, group, part, *rest = path.split("/")
        for suffix, _ in model.stacks[group].spec.pattern if self.family_names else ():
            part = {ours + suffix: theirs + suffix for ours, theirs in model.spec.stored_names}.get(part, part)
        if self.layer_axis is not None:
            return {"/".join([decoder, group, part, *rest]): dataclasses.replace(weight, layer_axis=self.layer_axis)}
        alone = dataclasses.replace(weight, layers=0)
        return {"/".join([decoder, f"{group}_{index}", part, *rest]): alone for index in range(weight.layers)}


def load_params(path: str, model: Transformer) -> Tree:
    """Leaves out a multi-token prediction module that the checkpoint lacks."""
    items, execution = trees.find_items(path), model.execution
    stored = trees.flat(trees.stored_shapes(items).get("params", {}).get("params", {}))
    weights = trees.flat(model.weights)
    if not any(name.startswith("mtp/") for name in stored):
        weights = {name: weight for name, weight in weights.items() if not name.startswith("mtp/")}
    elif "mtp" not in model.weights:
        console.say("note: the checkpoint's multi-token prediction module is left out, since mtp_num_layers=0.")
        stored = {name: leaf for name, leaf in stored.items() if not name.startswith("mtp/")}

    def forms(arrangement: Arrangement) -> dict[str, WeightSpec]:
        return {place: form for entry in weights.items() for place, form in arrangement.places(model, *entry).items()}

    def misfit(arrangement: Arrangement) -> float:
        found = [(stored.get(place), form.stored_shape) for place, form in forms(arrangement).items()]
        return sum(2 if leaf is None else leaf.shape != shape for leaf, shape in found) / len(found)

    axes = (execution.layer_axis, 1 - execution.layer_axis, None)
    arrangement = min((Arrangement(names, axis) for axis in axes for names in (False, True)), key=misfit)
    wanted = {place: _abstract(model, form) for place, form in forms(arrangement).items()}
    if wanted.keys() <= stored.keys() and (unused := sorted(stored.keys() - wanted.keys())):
        raise Refusal(
            f"{items} holds {len(unused)} weight(s) that this model would not use, such as {', '.join(unused[:3])}.\n"
            "Use the keys that it was saved with."
        )
    read = trees.flat(trees.restore(items, {"params": {"params": trees.nested(wanted)}})["params"]["params"])

    def gathered(name: str, weight: WeightSpec) -> jax.Array:
        parts = [read.pop(place) for place in arrangement.places(model, name, weight)]
        if not weight.layers or arrangement.layer_axis == weight.layer_axis:
            return parts[0]
        stacked = jnp.stack(parts, weight.layer_axis) if arrangement.layer_axis is None else parts[0].swapaxes(0, 1)
        return jax.device_put(stacked, _abstract(model, weight).sharding)

    return trees.nested({name: gathered(name, weight) for name, weight in weights.items()})


def as_maxtext_stores(params: Tree, model: Transformer, unrolled: bool) -> Tree:
    arrangement, leaves = Arrangement(True, None if unrolled else model.execution.layer_axis), trees.flat(params)
    stored: dict[str, Any] = {}
    for name, weight in trees.flat(model.weights).items():
        parts = jnp.unstack(leaves[name], axis=weight.layer_axis) if unrolled and weight.layers else [leaves[name]]
        stored |= zip(arrangement.places(model, name, weight), parts, strict=True)
    return trees.nested(stored)


def _abstract(model: Transformer, weight: WeightSpec) -> jax.ShapeDtypeStruct:
    sharding = model.execution.layout.sharding(weight.stored_axes, weight.stored_shape)
    return jax.ShapeDtypeStruct(weight.stored_shape, model.execution.precision.weight_dtype, sharding=sharding)
