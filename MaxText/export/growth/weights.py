"""Computes each weight of the larger model from those of the smaller one.

A wider residual stream holds the old one times `stretch`, and then zeros. Its root mean square is the same, so every
norm keeps its gain. What writes to the stream is multiplied by `stretch`, and what reads from it is divided by that.
Under LayerNorm, the new channels hold the mean of the old ones instead, which the norm turns into zeros.

Each new path through the model is random at one end and zero at the other. It changes nothing, but has a gradient.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from MaxText import pytrees
from MaxText.export.growth.matching import Ancestor, Inexact, ancestors, heir_of_mlp
from MaxText.model.spec import BlockSpec
from MaxText.model.transformer import Place, Transformer
from MaxText.model.weights import WeightSpec

_NEW = -1  # In place of an index: the entry has no old one.
_FEED_FORWARD = ("mlp", "MoeBlock_0", "shared_experts")


class _Recipe(NamedTuple):
    """How one layer's weight is made."""

    source: str = ""  # The smaller model's weight. Empty: it keeps its random values.
    factor: float = 1.0
    places: tuple[tuple[int, ...], ...] = ()  # For each axis, the old index of each entry.
    is_silenced: bool = False  # It ends a new branch, which is to add nothing.


class Growth:
    """The way from one model's weights to another's. Raises `Inexact` if there is none."""

    def __init__(self, small: Transformer, large: Transformer) -> None:
        self._small = small
        self._large = large
        self._old: dict[str, WeightSpec] = pytrees.flat(small.weights)
        self._new: dict[str, WeightSpec] = pytrees.flat(large.weights)
        self._stream_axes = _axes_of_residual_stream(large)
        self._stretch = (large.spec.embed / small.spec.embed) ** 0.5
        # For each weight and recipe, the layers that it makes, each with the source's layer.
        self._recipes: dict[str, dict[_Recipe, list[tuple[int, int]]]] = {
            name: collections.defaultdict(list) for name in self._new
        }
        old_layers = list(_layers(small))
        for ancestor, (place, layer) in zip(ancestors(small.spec, large.spec), _layers(large), strict=True):
            old_place, old_layer = (None, 0) if ancestor.block is None else old_layers[ancestor.block]
            for name, recipe in self._of_block(place, old_place, ancestor).items():
                self._recipes[name][recipe].append((layer, old_layer))
        for name, weight in self._new.items():
            if not weight.layers and not name.startswith("mtp/"):
                self._recipes[name][self._copy(name, name, self._make_up_for_scales(name))].append((0, 0))

    def weights(self, read: Callable[[str], jax.Array], seed: int) -> dict[str, jax.Array]:
        """Returns the larger model's weights. Besides those, the devices hold one of the smaller model's at a time."""
        abstract = pytrees.flat(self._large.abstract_params())
        grown = {}
        for name, recipes in self._recipes.items():
            values = pytrees.flat(self._large.init(seed, only=[name]))[name]
            for recipe, layers in recipes.items():
                make = functools.partial(self._with_layers, name, recipe, np.array(layers).T)
                compiled = jax.jit(make, donate_argnums=0, out_shardings=abstract[name].sharding)
                values = compiled(values, read(recipe.source) if recipe.source else None)
            grown[name] = jax.block_until_ready(values)
        return grown

    def _of_block(self, place: Place, old_place: Place | None, ancestor: Ancestor) -> dict[str, _Recipe]:
        block = place.block
        recipes = {}
        is_mixer_silent = not (block.has_mixer and ancestor.is_added)
        for part, weights in self._large.stacks[place.prefix.split("/")[1]].blocks[place.suffix].weights.items():
            for rest, weight in pytrees.flat(weights).items():
                name = place.path(part, rest)
                recipe = self._inherited(name, block, part, rest, old_place) if old_place else _Recipe()
                if ancestor.is_added and weight.frozen:
                    recipe = _Recipe()
                is_new_part = not recipe.source and part in _FEED_FORWARD and self._writes(name)
                if self._ends_branch(name, block, part) if ancestor.is_added else is_new_part:
                    recipe = _Recipe(is_silenced=True)
                    is_mixer_silent |= part in (block.mixer.stored_name, "post_self_attention_norm")
                recipes[name] = recipe
        if not is_mixer_silent:
            raise Inexact(f"it is unknown which weights of {block.mixer.name} make a new layer add nothing")
        return recipes

    def _ends_branch(self, name: str, block: BlockSpec, part: str) -> bool:
        """A norm after the branch would blow up a small output, so there it is the norm's gain that starts at 0."""
        if part in ("post_self_attention_norm", "post_ffw_norm"):
            return True
        has_norm = block.post_mlp_norm if part in _FEED_FORWARD else block.post_attention_norm
        return not has_norm and self._writes(name)

    def _inherited(self, name: str, block: BlockSpec, part: str, rest: str, old: Place) -> _Recipe:
        if part == block.mixer.stored_name:
            return self._copy(name, old.path(part, rest), 1.0, old.block.mixer.places_in(block.mixer))
        source = old.path(part, rest)
        factor = 1.0
        if block.moe and not old.block.moe and part in _FEED_FORWARD:
            assert old.block.mlp
            if part != heir_of_mlp(old.block.mlp, block):
                return _Recipe()
            source = old.path("mlp", rest if part == "shared_experts" else _name_in_mlp(rest, block))
            if part == "MoeBlock_0" and rest.startswith("wo"):
                factor = 1 / block.moe.scale
        elif block.separate_moe_norms and (part, rest) == ("MoeBlock_0", "gate/kernel"):
            factor = self._stretch  # This router's input is divided by the root of the width.
        return self._copy(name, source, factor) if source in self._old else _Recipe()

    def _make_up_for_scales(self, name: str) -> float:
        """Returns the factor that undoes another scale of the embedding or the logits, and a tied head's stretch."""
        small, large = self._small.spec, self._large.spec
        of_embedding = small.embedding_scale / large.embedding_scale
        if name == "token_embedder/embedding":
            return of_embedding
        if not name.startswith("decoder/decoder_norm/"):
            return 1.0
        of_logits = small.logits_scale / large.logits_scale
        return of_logits / (of_embedding * self._stretch**2) if large.tied_head else of_logits

    def _copy(
        self, name: str, source: str, factor: float, heads: Mapping[str | None, Sequence[int]] | None = None
    ) -> _Recipe:
        """`heads` is for a token mixer, and places the entries of each axis that it lets grow."""
        weight = self._new[name]
        old_shape = self._old[source].shape
        places = [(0,) * weight.shape[0]] if len(old_shape) < len(weight.shape) else []  # Each expert gets a copy.
        for axis, before in enumerate(old_shape, len(places)):
            size = weight.shape[axis]
            if heads is None or size == before or axis == self._stream_axes[name]:
                places.append((*range(before), *[_NEW] * (size - before)))
            elif weight.axes[axis] in heads:
                places.append(tuple(heads[weight.axes[axis]]))
            else:
                raise Inexact(f"{name} changes its shape from {old_shape} to {weight.shape}")
        if self._stream_axes[name] in weight.input_axes:
            factor /= self._stretch
        elif self._stream_axes[name] is not None and not _is_gain(name, weight):
            factor *= self._stretch
        return _Recipe(source, factor, tuple(places))

    def _writes(self, name: str) -> bool:
        """Whether the weight's output is as wide as the residual stream, and it is not a norm's."""
        weight = self._new[name]
        return self._stream_axes[name] not in (None, *weight.input_axes) and weight.axes != ("norm",)

    def _with_layers(
        self, name: str, recipe: _Recipe, layers: np.ndarray, values: jax.Array, source: jax.Array | None
    ) -> jax.Array:
        """Makes these layers of `values`. `layers` has their indices, and then those of the source's layers."""
        weight = self._new[name]
        is_of_stream = _is_gain(name, weight) and self._stream_axes[name] is not None
        neutral = 1.0 if is_of_stream and self._large.spec.norm.zero_centered else 0.0  # It is stored less this.
        by_layer = _layers_first(values, weight)
        made = by_layer[layers[0]].astype(jnp.float32)
        if recipe.is_silenced:
            made = jnp.full_like(made, -neutral)
        elif source is not None:
            old = _layers_first(source, self._old[recipe.source])[layers[1]]
            if recipe.factor != 1:
                old = (old + neutral) * recipe.factor - neutral
            made = jax.vmap(functools.partial(self._extended, name, recipe))(old, made)
        by_layer = by_layer.at[layers[0]].set(made.astype(values.dtype))
        return jnp.moveaxis(by_layer, 0, weight.layer_axis) if weight.layers else by_layer[0]

    def _extended(self, name: str, recipe: _Recipe, old: jax.Array, random: jax.Array) -> jax.Array:
        """Returns one layer's weight, with the old entries in their places."""
        weight = self._new[name]
        stream_axis = self._stream_axes[name]
        values = old if old.ndim == random.ndim else old[None]
        is_random = np.zeros((), bool)
        for axis, places in enumerate(recipe.places):
            is_new = np.expand_dims(np.array(places) == _NEW, [each for each in range(random.ndim) if each != axis])
            filler: jax.Array | float = 0.0
            if axis == stream_axis and self._writes(name):
                filler = values.mean(axis, keepdims=True) if self._large.spec.norm.layer_norm else 0.0
            elif axis == stream_axis or axis not in weight.input_axes:
                is_random = is_random | is_new
            if places != tuple(range(values.shape[axis])):
                values = jnp.where(is_new, filler, jnp.take(values, np.maximum(places, 0), axis))
        return jnp.where(is_random, random, values)


def _layers(model: Transformer) -> Iterator[tuple[Place, int]]:
    """Yields each block's place in the tree, and its index in those stacked weights."""
    for group in model.spec.groups:
        for repeat in range(group.repeats):
            for suffix, block in group.pattern:
                yield Place(block, f"decoder/{group.name}", suffix), repeat


def _axes_of_residual_stream(model: Transformer) -> dict[str, int | None]:
    """Returns the axis of each weight that follows the model's width. Other axes may have the same name and size."""
    wider = Transformer(dataclasses.replace(model.spec, embed=model.spec.embed + 1), model.execution)
    shapes = {name: weight.shape for name, weight in pytrees.flat(wider.weights).items()}
    return {
        name: next((axis for axis, size in enumerate(weight.shape) if size != shapes[name][axis]), None)
        for name, weight in pytrees.flat(model.weights).items()
    }


def _name_in_mlp(name: str, block: BlockSpec) -> str:
    """Returns what a dense MLP calls this weight of the routed experts."""
    assert block.moe
    module = name.removesuffix("_bias")
    if module == "wi_0" and len(block.moe.activations) == 1:
        module = "wi"
    return f"{module}/bias" if name.endswith("_bias") else f"{module}/kernel"


def _is_gain(name: str, weight: WeightSpec) -> bool:
    return weight.axes == ("norm",) and name.endswith("/scale")


def _layers_first(values: jax.Array, weight: WeightSpec) -> jax.Array:
    return jnp.moveaxis(values, weight.layer_axis, 0) if weight.layers else values[None]
