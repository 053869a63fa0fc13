"""Runs one group of repeated blocks, as a loop, unrolled or pipelined."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.kernels.dropout import subkey
from MaxText.model.block import Block
from MaxText.model.execution import Aux, Context, Execution, LayerCache
from MaxText.model.pipeline import Pipeline, count_microbatches, place_layers
from MaxText.model.remat import rematerialized
from MaxText.model.spec import GroupSpec, ModelSpec
from MaxText.model.weights import Blueprint, Tree


class Stack:
    def __init__(self, spec: GroupSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec, self.execution = spec, execution
        self.blocks = {suffix: Blueprint(Block(block, model, execution)) for suffix, block in spec.pattern}
        self.weights: Tree = jax.tree.map(
            lambda weight: dataclasses.replace(weight, layers=spec.repeats, layer_axis=execution.layer_axis),
            {name + suffix: part for suffix, block in self.blocks.items() for name, part in block.weights.items()},
        )
        self.pipeline = None
        # A smaller group, such as a dense prefix, runs on every stage alike.
        if (stages := execution.layout.size(["stage"])) > 1 and spec is max(
            model.groups, key=lambda group: group.repeats
        ):
            places = place_layers(execution.pipeline, stages, spec.repeats)
            microbatches = count_microbatches(execution.pipeline, stages)
            self.pipeline = Pipeline(self._uncached, self.weights, execution, places, microbatches)

    def __call__(self, params: Tree, x: jax.Array, context: Context) -> tuple[jax.Array, list[Aux]]:
        """Also returns the extras of each block of the pattern, stacked over the repeats."""
        if self.pipeline:
            return self.pipeline(self.layers_first(params), x, context)
        scanned = bool(self.execution.memory.scan_layers)

        def repeat(x: jax.Array, inputs: tuple[Tree, Any]) -> tuple[jax.Array, list[Aux]]:
            layer, index = inputs
            return self._uncached(layer, x, context._replace(dropout_key=subkey(context.dropout_key, index)))

        step = rematerialized(repeat, self.execution.memory, in_loop=scanned)
        if scanned:
            return jax.lax.scan(step, x, (self.layers_first(params), jnp.arange(self.spec.repeats)))
        step = jax.jit(step)  # Traced once for all layers.
        aux = []
        for index, layer in enumerate(self.unstack(params)):
            x, extra = step(x, (layer, index))
            aux.append(extra)
        return x, jax.tree.map(lambda *values: jnp.stack(values), *aux)

    def once(
        self, layer: Tree, x: jax.Array, context: Context, caches: Sequence[LayerCache] = ()
    ) -> tuple[jax.Array, list[Any], list[Aux]]:
        """One repeat of the pattern, with a cache for each of its blocks or for none."""
        updated, aux = [], []
        for index, (suffix, blueprint) in enumerate(self.blocks.items()):
            block = blueprint.bind({name: layer[name + suffix] for name in blueprint.weights})
            own = context._replace(dropout_key=subkey(context.dropout_key, index))
            x, cache, extra = block(x, own, caches[index] if caches else None)
            updated.append(cache)
            aux.append(extra)
        return x, updated, aux

    def _uncached(self, layer: Tree, x: jax.Array, context: Context) -> tuple[jax.Array, list[Aux]]:
        y, _, aux = self.once(layer, x, context)
        return y, aux

    def layers_first(self, params: Tree) -> Tree:
        return jax.tree.map(lambda weight: jnp.moveaxis(weight, self.execution.layer_axis, 0), params)

    def unstack(self, params: Tree) -> list[Tree]:
        leaves, structure = jax.tree.flatten(params)
        layers = zip(*(jnp.unstack(leaf, axis=self.execution.layer_axis) for leaf in leaves), strict=True)
        return [jax.tree.unflatten(structure, layer) for layer in layers]
