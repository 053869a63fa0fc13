"""The whole model, from token ids to logits."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util

from MaxText.errors import Refusal
from MaxText.kernels.cross_entropy import Head
from MaxText.kernels.dropout import dropout
from MaxText.kernels.embedding import look_up
from MaxText.model.block import Depth
from MaxText.model.execution import RESIDUAL, Aux, Context, Execution
from MaxText.model.layer_inputs import LayerInputs
from MaxText.model.layers import Norm
from MaxText.model.lora import Adapters
from MaxText.model.remat import rematerialized
from MaxText.model.rope import sinusoids
from MaxText.model.spec import BlockSpec, ModelSpec
from MaxText.model.stack import Stack
from MaxText.model.weights import Blueprint, Init, Tree, WeightSpec, initial_values, path_name


class Place(NamedTuple):
    """Where the weights of one block of a pattern lie in the tree, or those of a depth of multi-token prediction."""

    block: BlockSpec
    prefix: str
    suffix: str = ""
    layer_axis: int | None = None  # None: they are not stacked.

    def path(self, part: str, rest: str) -> str:
        return f"{self.prefix}/{part}{self.suffix}/{rest}"

    def stacked(self, function: Callable[[jax.Array], Any], by_layer: jax.Array) -> Any:
        """Applies the function to each layer's entry, and stacks the results as the weights are."""
        if self.layer_axis is None:
            return function(by_layer[0])
        return jax.vmap(function, out_axes=self.layer_axis)(by_layer)


class Transformer:
    """A decoder-only model. It holds no values: its methods are pure functions of `params`.

    `params` is a plain tree in the layout of a checkpoint, and `weights` is the same tree of `WeightSpec`s.
    `dtypes` names the weights that are not kept in `weight_dtype`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        execution: Execution,
        adapters: Adapters | None = None,
        dtypes: Mapping[str, str] | None = None,
    ) -> None:
        self.adapters = adapters
        self.dtypes = dtypes or {}
        self.spec = spec
        self.execution = execution
        self.stacks = {group.name: Stack(group, spec, execution, adapters) for group in spec.groups}
        self.head = _build_head(spec, execution)
        self._final_norm = Blueprint(Norm(spec.embed, spec.norm))

        decoder = {name: stack.weights for name, stack in self.stacks.items()}
        decoder["decoder_norm"] = self._final_norm.weights
        if not spec.tied_head:
            decoder["logits_dense"] = {"kernel": _head_weight(spec)}
        if spec.learned_positions:
            decoder["position_embedder"] = {"embedding": _embedding_weight(spec, spec.learned_positions)}
        if spec.layer_input:
            self._layer_inputs = Blueprint(LayerInputs(spec.layer_input, spec, execution))
            decoder["layer_inputs"] = self._layer_inputs.weights
        token_embedder = {"embedding": _embedding_weight(spec, spec.padded_vocab_size, 1 / spec.embedding_scale)}
        self.weights: Tree = {"token_embedder": token_embedder, "decoder": decoder}
        if spec.mtp_depths:
            self._depth = Blueprint(Depth(spec, execution))
            self.weights["mtp"] = {f"depth_{depth}": self._depth.weights for depth in range(1, spec.mtp_depths + 1)}

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(weight.stored_shape) for weight in jax.tree.leaves(self.weights))

    def abstract_params(self) -> Tree:
        """Returns the parameters' shapes, types and shardings, without values."""

        def abstract(path: Any, weight: WeightSpec) -> jax.ShapeDtypeStruct:
            dtype = jnp.dtype(self.dtypes.get(path_name(path), self.execution.precision.weight_dtype))
            sharding = self.execution.layout.sharding(weight.stored_axes, weight.stored_shape)
            return jax.ShapeDtypeStruct(weight.stored_shape, dtype, sharding=sharding)

        return jax.tree.map_with_path(abstract, self.weights)

    def with_adapters(self, adapters: Adapters | None) -> "Transformer":
        """Returns the same model with these adapters instead of its own, or with none."""
        if adapters == self.adapters:
            return self
        return Transformer(self.spec, self.execution, adapters, self.dtypes)

    def init(self, seed: int, only: Collection[str] | None = None) -> Tree:
        """Returns new parameters, already sharded: all of them, or `only` those with these names."""
        weights = self.weights
        abstract = self.abstract_params()
        if only is not None:
            weights = _named(weights, only)
            abstract = _named(abstract, only)
        return initial_values(weights, abstract, seed, on_host=self.execution.layout.platform == "cpu")

    def hidden(self, params: Tree, inputs: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        """Maps ids [batch, length] to the head's input [batch, length, embed].

        Each entry of the aux is stacked over the blocks that make it, in their order.
        """
        x = self.embed(params, inputs, context.folded(0))
        context = context._replace(layer_inputs=self.layer_inputs(params, inputs, x))
        aux_by_stack: dict[str, list[jax.Array]] = {}
        for index, (group, stack) in enumerate(self.stacks.items(), 1):
            x, aux_by_block, shared = stack(params["decoder"][group], x, context.folded(index))
            context = context.with_lent(shared)
            for name, values in _in_block_order(aux_by_block).items():
                aux_by_stack.setdefault(name, []).append(values)
        return self.finish(params, x), {name: jnp.concatenate(parts) for name, parts in aux_by_stack.items()}

    def by_place(self, values: jax.Array, has_entry: Callable[[BlockSpec], Any]) -> Iterator[tuple[Place, jax.Array]]:
        """Deals an entry of the aux, [blocks that have it, ...], to their places. Each gets [its layers, ...].

        The decoder's blocks come first, and then those of multi-token prediction.
        """
        start = 0
        for group in self.spec.groups:
            pattern = [(suffix, block) for suffix, block in group.pattern if has_entry(block)]
            stop = start + group.repeats * len(pattern)
            for index, (suffix, block) in enumerate(pattern):
                place = Place(block, f"decoder/{group.name}", suffix, self.execution.layer_axis)
                yield place, values[start + index : stop : len(pattern)]
            start = stop
        for depth in range(len(values) - start):
            yield Place(self.spec.mtp_block, f"mtp/depth_{depth + 1}/block"), values[start + depth, None]

    def logits(self, params: Tree, inputs: jax.Array, context: Context) -> jax.Array:
        """Maps ids [batch, length] to float32 [batch, length, vocabulary]."""
        hidden, _ = self.hidden(params, inputs, context)
        return self.head.logits(hidden, self.head_kernel(params))

    def head_kernel(self, params: Tree) -> jax.Array:
        """Returns the head's matrix [embed, padded vocabulary]."""
        if self.spec.tied_head:
            return params["token_embedder"]["embedding"].T
        return params["decoder"]["logits_dense"]["kernel"]

    def look_ahead(
        self, params: Tree, depth: int, hidden: jax.Array, inputs: jax.Array, context: Context
    ) -> tuple[jax.Array, Aux]:
        """Runs one depth of multi-token prediction, on the previous depth's output and the ids `depth` ahead."""

        def run(weights: Tree, hidden: jax.Array, embedded: jax.Array) -> tuple[jax.Array, Aux]:
            return self._depth.bind(weights)(hidden, embedded, context.folded(1))

        embedded = self.embed(params, inputs, context.folded(0))
        step = rematerialized(run, self.execution.memory, in_loop=False)
        return step(params["mtp"][f"depth_{depth}"], hidden, embedded)

    def embed(self, params: Tree, inputs: jax.Array, context: Context) -> jax.Array:
        """Maps ids [batch, length], which the host has checked, to the first block's input [batch, length, embed]."""
        spec = self.spec
        x = self._look_up_tokens(params["token_embedder"]["embedding"], inputs)
        if spec.embedding_scale != 1:
            x *= spec.embedding_scale
        if spec.sinusoidal_positions:
            x += sinusoids(context.positions, spec.embed).astype(x.dtype)
        if spec.learned_positions:
            self.check_length(inputs.shape[1])
            x += self._look_up(params["decoder"]["position_embedder"]["embedding"], context.positions)
        x = self.execution.layout.constrain(x, RESIDUAL)
        return dropout(x, spec.dropout_rate, context.dropout_key) if spec.drops_embeddings else x

    def layer_inputs(self, params: Tree, inputs: jax.Array, embedded: jax.Array) -> jax.Array | None:
        """Returns the per-layer embeddings [batch, length, blocks, width] of ids that `embed` has seen, if any."""
        if not self.spec.layer_input:
            return None
        own = params["decoder"]["layer_inputs"]
        by_block = self._layer_inputs.bind(own)(self._look_up_tokens(own["embedding"], inputs), embedded)
        return self.execution.layout.constrain(by_block, ("activation_batch", "activation_length", None, None))

    def finish(self, params: Tree, x: jax.Array) -> jax.Array:
        """Applies the final norm to the last block's output."""
        return self._final_norm.bind(params["decoder"]["decoder_norm"])(x)

    def check_length(self, length: int) -> None:
        """Refuses a sequence that outruns the learned positions. Whoever feeds one in pieces must call it."""
        if 0 < self.spec.learned_positions < length:
            raise Refusal(
                f"A sequence of {length} tokens does not fit trainable_position_size={self.spec.learned_positions}. "
                "Use shorter sequences (max_target_length), or train with a larger table."
            )

    def _look_up_tokens(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        rows = self._look_up(table, ids)
        if self.execution.padding_idx < 0:
            return rows
        return jnp.where((ids == self.execution.padding_idx)[..., None], jax.lax.stop_gradient(rows), rows)

    def _look_up(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        execution = self.execution
        if not execution.iota_embed:
            return look_up(execution.layout, table, ids, execution.dtype)
        unquantized = dataclasses.replace(execution.matmul, quantized=None)
        one_hot = jax.nn.one_hot(ids, len(table), dtype=execution.dtype)
        return execution.beside_weights(unquantized(one_hot, table))


def _named(tree: Tree, names: Collection[str]) -> Tree:
    leaves = traverse_util.flatten_dict(tree, sep="/")
    return traverse_util.unflatten_dict({name: leaves[name] for name in names}, sep="/")


def _embedding_weight(spec: ModelSpec, entries: int, std: float = 1.0) -> WeightSpec:
    init = spec.init(Init("normal", std))
    return WeightSpec((entries, spec.embed), ("vocab", "embed"), init, "embedding", input_axes=(0,))


def _head_weight(spec: ModelSpec) -> WeightSpec:
    init = spec.init(Init("truncated", spec.embed**-0.5))
    return WeightSpec((spec.embed, spec.padded_vocab_size), ("embed", "vocab"), init, "head", input_axes=(0,))


def _build_head(spec: ModelSpec, execution: Execution) -> Head:
    float32 = jnp.dtype(jnp.float32)
    matmul_dtype = float32 if execution.precision.logits_dot_in_fp32 else execution.dtype
    logits_dtype = float32 if execution.precision.cast_logits_to_fp32 else matmul_dtype
    matmul = dataclasses.replace(execution.matmul, dtype=matmul_dtype)
    return Head(
        matmul,
        execution.layout,
        spec.vocab_size,
        spec.logits_scale,
        spec.logits_soft_cap,
        logits_dtype,
        skips=execution.masked_loss,
    )


def _in_block_order(aux_by_block: list[Aux]) -> Aux:
    """Interleaves the [layers, ...] of each block of a pattern into one [layers * blocks, ...]."""
    interleaved = {}
    for name in sorted({name for aux in aux_by_block for name in aux}):
        values = jnp.stack([aux[name] for aux in aux_by_block if name in aux], axis=1)
        interleaved[name] = values.reshape(-1, *values.shape[2:])
    return interleaved
