"""Parameters in Orbax checkpoints, ours or MaxText's: under either's names, stacked on either axis or one per layer."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from MaxText import console, pytrees
from MaxText.errors import Refusal
from MaxText.model.lora import DOWN, UP, Adapters, is_adapter
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree, WeightSpec
from MaxText.store import trees
from MaxText.store.checkpoints import metadata_of


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """One of the ways in which a checkpoint may name and stack the layers' weights."""

    family_names: bool  # A block's parts have the names of MaxText's class for the family, instead of the common ones.
    layer_axis: int | None  # None: every layer has its own entry.

    def places(self, model: Transformer, path: str, weight: WeightSpec) -> dict[str, WeightSpec]:
        """Returns the paths at which a weight of the model is stored, each with the form that it has there."""
        if not weight.layers:
            return {path: weight}
        decoder, group, part, *rest = path.split("/")
        if self.family_names:
            suffixes = [suffix for suffix, _ in model.stacks[group].spec.pattern]
            names = {ours + suffix: theirs + suffix for ours, theirs in model.spec.stored_names for suffix in suffixes}
            part = names.get(part, part)
        if self.layer_axis is not None:
            return {"/".join([decoder, group, part, *rest]): dataclasses.replace(weight, layer_axis=self.layer_axis)}
        unstacked = dataclasses.replace(weight, layers=0)
        return {"/".join([decoder, f"{group}_{index}", part, *rest]): unstacked for index in range(weight.layers)}

    def all_places(self, model: Transformer, weights: dict[str, WeightSpec]) -> dict[str, WeightSpec]:
        """Returns `places` for all these weights together."""
        places: dict[str, WeightSpec] = {}
        for path, weight in weights.items():
            places |= self.places(model, path, weight)
        return places


class StoredWeights:
    """A checkpoint's weights, as a model takes them. With `use_ema`, each that has a moving average is read as that.

    Adapters in the checkpoint are added to their matrices, unless the model has the same ones.
    """

    def __init__(self, path: str, model: Transformer, use_ema: bool = False) -> None:
        self.items = trees.find_items(path)
        shapes = trees.stored_shapes(self.items)
        stored = pytrees.flat(shapes.get("params", {}).get("params", {}))
        self._averaged = pytrees.flat(shapes.get("buffers", {}).get("ema", {})).keys() if use_ema else set()
        if use_ema and not self._averaged:
            raise Refusal(f"use_ema=true, but {self.items} holds no average. Leave it out, or train with ema_decay.")
        self.adapters = _adapters_of(self.items) if any(map(is_adapter, stored)) else None
        self.is_merged = self.adapters not in (None, model.adapters)
        model = model.with_adapters(self.adapters)
        self._model = model
        self._stored: dict[str, WeightSpec] = pytrees.flat(model.weights)
        if not any(name.startswith("mtp/") for name in stored):
            self._stored = _without_mtp(self._stored)
        elif "mtp" not in model.weights:
            console.say("note: the checkpoint's multi-token prediction module is left out, since mtp_num_layers=0.")
            stored = _without_mtp(stored)

        # If even the best arrangement does not fit, `trees.restore` says how.
        layer_axes = (model.execution.layer_axis, 1 - model.execution.layer_axis, None)
        arrangements = [Arrangement(family_names, axis) for axis in layer_axes for family_names in (False, True)]
        self._arrangement = min(arrangements, key=lambda each: _misfit(each.all_places(model, self._stored), stored))
        wanted = self._arrangement.all_places(model, self._stored)
        unused = sorted(stored.keys() - wanted.keys())
        if unused and wanted.keys() <= stored.keys():
            raise Refusal(
                f"{self.items} holds {len(unused)} weight(s) that this model would not use, such as "
                f"{', '.join(unused[:3])}.\nUse the keys that it was saved with."
            )
        # Those that can be read. A multi-token prediction module that the checkpoint lacks is not among them.
        self.weights = {name: form for name, form in self._stored.items() if not (self.is_merged and is_adapter(name))}

    def read(self, names: Iterable[str], dtype: str = "") -> dict[str, jax.Array]:
        """Returns these weights on the devices, by name. Without `dtype`, each has the type that the model gives it."""
        abstract = pytrees.flat(self._model.abstract_params())
        dtypes = {name: dtype or abstract[name].dtype for name in names}
        adapted = [name for name in dtypes if self.is_merged and name + DOWN in self._stored]
        arrays = self._read({name: dtypes[name] for name in dtypes if name not in adapted})
        for name in adapted:  # One at a time, since the sum is taken in float32.
            assert self.adapters is not None
            parts = self._read(dict.fromkeys((name, name + DOWN, name + UP), "float32")).values()
            merge = functools.partial(self.adapters.merged, self._stored[name])
            arrays[name] = jax.jit(merge, out_shardings=abstract[name].sharding)(*parts).astype(dtypes[name])
        return arrays

    def _read(self, dtypes: dict[str, Any]) -> dict[str, jax.Array]:
        if not dtypes:
            return {}
        model = self._model
        arrangement = self._arrangement
        weights = {name: self._stored[name] for name in dtypes}
        wanted = {
            self._entry(place): _abstract(model, form, dtypes[name])
            for name, weight in weights.items()
            for place, form in arrangement.places(model, name, weight).items()
        }
        arrays = pytrees.flat(trees.restore(self.items, pytrees.nested(wanted)))

        def restacked(name: str, weight: WeightSpec) -> jax.Array:
            parts = [arrays.pop(self._entry(place)) for place in arrangement.places(model, name, weight)]
            if not weight.layers or arrangement.layer_axis == weight.layer_axis:
                return parts[0]
            stacked = jnp.stack(parts, weight.layer_axis) if arrangement.layer_axis is None else parts[0].swapaxes(0, 1)
            return jax.device_put(stacked, _abstract(model, weight, dtypes[name]).sharding)

        return {name: restacked(name, weight) for name, weight in weights.items()}

    def _entry(self, place: str) -> str:
        return f"buffers/ema/{place}" if place in self._averaged else f"params/params/{place}"


def load_params(path: str, model: Transformer, use_ema: bool = False) -> Tree:
    """Returns the model's weights, but no adapters or multi-token prediction module that the checkpoint lacks."""
    stored = StoredWeights(path, model, use_ema)
    if stored.is_merged:
        console.say("note: the checkpoint's adapters are merged into its weights.")
    return pytrees.nested(stored.read(stored.weights))


def as_maxtext_stores(params: Tree, model: Transformer, unrolled: bool) -> Tree:
    """Returns the weights under MaxText's names. With `unrolled`, each layer has its own entry."""
    arrangement = Arrangement(family_names=True, layer_axis=None if unrolled else model.execution.layer_axis)
    leaves = pytrees.flat(params)
    stored: dict[str, Any] = {}
    for name, weight in pytrees.flat(model.weights).items():
        parts = jnp.unstack(leaves[name], axis=weight.layer_axis) if unrolled and weight.layers else [leaves[name]]
        stored |= zip(arrangement.places(model, name, weight), parts, strict=True)
    return pytrees.nested(stored)


def _adapters_of(items: epath.Path) -> Adapters | None:
    keys = metadata_of(items.parent).get("keys")
    if not keys:
        raise Refusal(f"{items} holds adapters, whose scale is kept beside it. Copy its whole step folder.")
    return Adapters.from_keys(keys)


def _without_mtp(leaves: dict[str, Any]) -> dict[str, Any]:
    return {name: leaf for name, leaf in leaves.items() if not name.startswith("mtp/")}


def _misfit(places: dict[str, WeightSpec], stored: dict[str, Any]) -> float:
    """Returns how badly an arrangement fits a checkpoint, on average. A missing weight is worse than a wrong shape."""
    missing = [place for place in places if place not in stored]
    misshapen = [
        place for place, form in places.items() if place in stored and stored[place].shape != form.stored_shape
    ]
    return (2 * len(missing) + len(misshapen)) / len(places)


def _abstract(model: Transformer, weight: WeightSpec, dtype: str) -> jax.ShapeDtypeStruct:
    sharding = model.execution.layout.sharding(weight.stored_axes, weight.stored_shape)
    return jax.ShapeDtypeStruct(weight.stored_shape, dtype, sharding=sharding)
