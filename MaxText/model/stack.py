"""Runs one group of repeated blocks: as a scan, unrolled, or as a pipeline."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.errors import Refusal
from MaxText.model.block import Block
from MaxText.model.execution import Aux, Context, Execution, LayerCache, Outcome
from MaxText.model.lora import Adapters
from MaxText.model.pipeline import Pipeline, count_microbatches, place_layers
from MaxText.model.remat import rematerialized
from MaxText.model.spec import GroupSpec, ModelSpec
from MaxText.model.weights import Blueprint, Tree

Shared = Mapping[str, Any]


class Stack:
    """The blocks of one `GroupSpec`. Here a *layer* is one repeat of its pattern, which is most often one block."""

    def __init__(
        self, spec: GroupSpec, model: ModelSpec, execution: Execution, adapters: Adapters | None = None
    ) -> None:
        self.spec = spec
        self.adapters = adapters
        self.execution = execution
        earlier = model.groups[: model.groups.index(spec)]
        self._first_block = sum(group.repeats * len(group.pattern) for group in earlier)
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
            if any(mixer.lends for mixer in model.mixers):
                raise Refusal(
                    "Pipeline stages do not pass on what layers share (num_kv_shared_layers, use_index_share). "
                    "Give those devices to FSDP or expert parallelism."
                )
            places = place_layers(execution.pipeline, stages, spec.repeats)
            microbatches = count_microbatches(execution.pipeline, stages)
            self.pipeline = Pipeline(self._without_cache, self.weights, execution, places, microbatches)

    def __call__(self, params: Tree, x: jax.Array, context: Context) -> tuple[jax.Array, list[Aux], Shared]:
        """Maps [batch, length, embed] to the same shape. Each block of the pattern has an aux of [layers, ...].

        Also returns all that has been lent so far.
        """
        if self.pipeline:
            return *self.pipeline(self._layers_first(params), x, context), context.shared
        scanned = bool(self.execution.memory.scan_layers)

        def repeat(carry: tuple[jax.Array, Shared], inputs: tuple[Tree, Any]) -> tuple[Any, list[Aux]]:
            """Each block is computed again alone, so that the backward pass never holds a whole pattern's tensors."""
            x, shared = carry
            layer, index = inputs
            own = context._replace(shared=shared).folded(index)
            aux_by_block = []
            for place, suffix in enumerate(self.blocks):
                run = functools.partial(self._run_block, suffix)
                block = rematerialized(run, self.execution.memory, in_loop=scanned and len(self.blocks) == 1)
                x, _, aux, lent = block(self._weights_of(suffix, layer), x, self._context_of(own, index, place))
                own = own.with_lent(lent)
                aux_by_block.append(aux)
            return (x, own.shared), aux_by_block

        carry = x, context.shared
        if scanned:
            inputs = self._layers_first(params), jnp.arange(self.spec.repeats)
            if any(block.mixer.lends for _, block in self.spec.pattern):  # A loop carries the same arrays throughout.
                (_, shapes), _ = jax.eval_shape(repeat, carry, jax.tree.map(lambda stacked: stacked[0], inputs))
                carry = x, {**jax.tree.map(jnp.zeros_like, shapes), **context.shared}
            (x, shared), aux_by_block = jax.lax.scan(repeat, carry, inputs)
            return x, aux_by_block, shared
        step = jax.jit(repeat)  # Traced once for all layers.
        aux_by_layer = []
        for index, layer in enumerate(self._unstack(params)):
            carry, aux = step(carry, (layer, index))
            aux_by_layer.append(aux)
        return carry[0], jax.tree.map(lambda *values: jnp.stack(values), *aux_by_layer), carry[1]

    def once(
        self, layer: Tree, x: jax.Array, context: Context, caches: Sequence[LayerCache] = (), index: Any = 0
    ) -> tuple[jax.Array, list[Any], list[Aux], Shared]:
        """Runs the layer with this index, with a cache for each block or for none.

        Also returns each block's new cache and its aux, and what these blocks have lent.
        """
        new_caches = []
        aux_by_block = []
        all_lent: dict[str, Any] = {}
        for place, suffix in enumerate(self.blocks):
            own = self._context_of(context.with_lent(all_lent), index, place)
            weights = self._weights_of(suffix, layer)
            x, cache, aux, lent = self._run_block(suffix, weights, x, own, caches[place] if caches else None)
            new_caches.append(cache)
            aux_by_block.append(aux)
            all_lent |= lent
        return x, new_caches, aux_by_block, all_lent

    def _context_of(self, context: Context, index: Any, place: int) -> Context:
        if context.layer_inputs is not None:
            number = self._first_block + index * len(self.blocks) + place
            own = jax.lax.dynamic_index_in_dim(context.layer_inputs, number, axis=2, keepdims=False)
            context = context._replace(layer_inputs=own)
        return context.folded(place)

    def _weights_of(self, suffix: str, layer: Tree) -> Tree:
        return {name: layer[name + suffix] for name in self.blocks[suffix].weights}

    def _run_block(
        self, suffix: str, weights: Tree, x: jax.Array, context: Context, cache: LayerCache | None = None
    ) -> Outcome:
        if self.adapters:
            weights = self.adapters.attached(weights, self.blocks[suffix].weights)
        return self.blocks[suffix].bind(weights)(x, context, cache)

    def _without_cache(self, layer: Tree, x: jax.Array, context: Context, index: Any) -> tuple[jax.Array, list[Aux]]:
        y, _, aux_by_block, _ = self.once(layer, x, context, index=index)
        return y, aux_by_block

    def _layers_first(self, params: Tree) -> Tree:
        return jax.tree.map(lambda weight: jnp.moveaxis(weight, self.execution.layer_axis, 0), params)

    def _unstack(self, params: Tree) -> list[Tree]:
        leaves, structure = jax.tree.flatten(params)
        layers = zip(*(jnp.unstack(leaf, axis=self.execution.layer_axis) for leaf in leaves), strict=True)
        return [jax.tree.unflatten(structure, layer) for layer in layers]
