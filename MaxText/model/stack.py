"""Runs one group of repeated blocks: as a scan, unrolled, or as a pipeline."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.model.block import Block
from MaxText.model.execution import Aux, Context, Execution, LayerCache
from MaxText.model.lora import Adapters
from MaxText.model.pipeline import Pipeline, count_microbatches, place_layers
from MaxText.model.remat import rematerialized
from MaxText.model.spec import GroupSpec, ModelSpec
from MaxText.model.weights import Blueprint, Tree


class Stack:
    """The blocks of one `GroupSpec`. Here a *layer* is one repeat of its pattern, which is most often one block."""

    def __init__(self, spec: GroupSpec, model: ModelSpec, execution: Execution, adapters: Adapters | None) -> None:
        self.spec = spec
        self.adapters = adapters
        self.execution = execution
        self.blocks = {suffix: Blueprint(Block(block, model, execution)) for suffix, block in spec.pattern}
        layer = {name + suffix: part for suffix, block in self.blocks.items() for name, part in block.weights.items()}
        if adapters:
            layer = adapters.beside(layer, f"decoder/{spec.name}")
        self.weights: Tree = jax.tree.map(
            lambda weight: dataclasses.replace(weight, layers=spec.repeats, layer_axis=execution.layer_axis), layer
        )

        # Only the deepest group is pipelined. Another, such as a dense prefix, runs on every stage alike.
        stages = execution.layout.size(["stage"])
        deepest = max(model.groups, key=lambda group: group.repeats)
        self.pipeline = None
        if stages > 1 and spec is deepest:
            places = place_layers(execution.pipeline, stages, spec.repeats)
            microbatches = count_microbatches(execution.pipeline, stages)
            self.pipeline = Pipeline(self._without_cache, self.weights, execution, places, microbatches)

    def __call__(self, params: Tree, x: jax.Array, context: Context) -> tuple[jax.Array, list[Aux]]:
        """Maps [batch, length, embed] to the same shape. Each block of the pattern has an aux of [layers, ...]."""
        if self.pipeline:
            return self.pipeline(self._layers_first(params), x, context)
        scanned = bool(self.execution.memory.scan_layers)

        def repeat(x: jax.Array, inputs: tuple[Tree, Any]) -> tuple[jax.Array, list[Aux]]:
            layer, index = inputs
            return self._without_cache(layer, x, context.folded(index))

        step = rematerialized(repeat, self.execution.memory, in_loop=scanned)
        if scanned:
            return jax.lax.scan(step, x, (self._layers_first(params), jnp.arange(self.spec.repeats)))
        step = jax.jit(step)  # Traced once for all layers.
        aux_by_layer = []
        for index, layer in enumerate(self._unstack(params)):
            x, aux = step(x, (layer, index))
            aux_by_layer.append(aux)
        return x, jax.tree.map(lambda *values: jnp.stack(values), *aux_by_layer)

    def once(
        self, layer: Tree, x: jax.Array, context: Context, caches: Sequence[LayerCache] = ()
    ) -> tuple[jax.Array, list[Any], list[Aux]]:
        """Runs one layer, with a cache for each block or for none. Also returns each block's new cache and its aux."""
        if self.adapters:
            layer = self.adapters.attached(layer, self.weights)
        new_caches = []
        aux_by_block = []
        for index, (suffix, blueprint) in enumerate(self.blocks.items()):
            block = blueprint.bind({name: layer[name + suffix] for name in blueprint.weights})
            x, cache, aux = block(x, context.folded(index), caches[index] if caches else None)
            new_caches.append(cache)
            aux_by_block.append(aux)
        return x, new_caches, aux_by_block

    def _without_cache(self, layer: Tree, x: jax.Array, context: Context) -> tuple[jax.Array, list[Aux]]:
        y, _, aux_by_block = self.once(layer, x, context)
        return y, aux_by_block

    def _layers_first(self, params: Tree) -> Tree:
        return jax.tree.map(lambda weight: jnp.moveaxis(weight, self.execution.layer_axis, 0), params)

    def _unstack(self, params: Tree) -> list[Tree]:
        leaves, structure = jax.tree.flatten(params)
        layers = zip(*(jnp.unstack(leaf, axis=self.execution.layer_axis) for leaf in leaves), strict=True)
        return [jax.tree.unflatten(structure, layer) for layer in layers]
