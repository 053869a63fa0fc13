"""Runs one group of repeated blocks: as a scan, unrolled, or as a pipeline."""

import dataclasses
import functools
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

    def __init__(
        self, spec: GroupSpec, model: ModelSpec, execution: Execution, adapters: Adapters | None = None
    ) -> None:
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
            """Each block is computed again alone, so that the backward pass never holds a whole pattern's tensors."""
            layer, index = inputs
            aux_by_block = []
            for place, suffix in enumerate(self.blocks):
                run = functools.partial(self._run_block, suffix)
                block = rematerialized(run, self.execution.memory, in_loop=scanned and len(self.blocks) == 1)
                x, _, aux = block(self._weights_of(suffix, layer), x, context.folded(index).folded(place))
                aux_by_block.append(aux)
            return x, aux_by_block

        if scanned:
            return jax.lax.scan(repeat, x, (self._layers_first(params), jnp.arange(self.spec.repeats)))
        step = jax.jit(repeat)  # Traced once for all layers.
        aux_by_layer = []
        for index, layer in enumerate(self._unstack(params)):
            x, aux = step(x, (layer, index))
            aux_by_layer.append(aux)
        return x, jax.tree.map(lambda *values: jnp.stack(values), *aux_by_layer)

    def once(
        self, layer: Tree, x: jax.Array, context: Context, caches: Sequence[LayerCache] = ()
    ) -> tuple[jax.Array, list[Any], list[Aux]]:
        """Runs one layer, with a cache for each block or for none. Also returns each block's new cache and its aux."""
        new_caches = []
        aux_by_block = []
        for index, suffix in enumerate(self.blocks):
            weights = self._weights_of(suffix, layer)
            x, cache, aux = self._run_block(
                suffix, weights, x, context.folded(index), caches[index] if caches else None
            )
            new_caches.append(cache)
            aux_by_block.append(aux)
        return x, new_caches, aux_by_block

    def _weights_of(self, suffix: str, layer: Tree) -> Tree:
        return {name: layer[name + suffix] for name in self.blocks[suffix].weights}

    def _run_block(
        self, suffix: str, weights: Tree, x: jax.Array, context: Context, cache: LayerCache | None = None
    ) -> tuple[jax.Array, LayerCache | None, Aux]:
        if self.adapters:
            weights = self.adapters.attached(weights, self.blocks[suffix].weights)
        return self.blocks[suffix].bind(weights)(x, context, cache)

    def _without_cache(self, layer: Tree, x: jax.Array, context: Context) -> tuple[jax.Array, list[Aux]]:
        y, _, aux_by_block = self.once(layer, x, context)
        return y, aux_by_block

    def _layers_first(self, params: Tree) -> Tree:
        return jax.tree.map(lambda weight: jnp.moveaxis(weight, self.execution.layer_axis, 0), params)

    def _unstack(self, params: Tree) -> list[Tree]:
        leaves, structure = jax.tree.flatten(params)
        layers = zip(*(jnp.unstack(leaf, axis=self.execution.layer_axis) for leaf in leaves), strict=True)
        return [jax.tree.unflatten(structure, layer) for layer in layers]
