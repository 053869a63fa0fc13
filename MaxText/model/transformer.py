"""The whole model: pure functions of a plain parameter tree, which has the layout of a checkpoint."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from MaxText.errors import Refusal
from MaxText.kernels.cross_entropy import Head
from MaxText.kernels.dropout import dropout, subkey
from MaxText.kernels.embedding import look_up
from MaxText.model.execution import RESIDUAL, Aux, Context, Execution
from MaxText.model.initial import initial_values
from MaxText.model.multi_token import Depth
from MaxText.model.norm import Norm
from MaxText.model.remat import rematerialized
from MaxText.model.rope import sinusoids
from MaxText.model.spec import ModelSpec
from MaxText.model.stack import Stack
from MaxText.model.weights import Blueprint, Init, Tree, WeightSpec


class Transformer:
    def __init__(self, spec: ModelSpec, execution: Execution) -> None:
        self.spec, self.execution = spec, execution
        self.stacks = {group.name: Stack(group, spec, execution) for group in spec.groups}
        self._final_norm = Blueprint(Norm(spec.embed, spec.norm))
        decoder = {name: stack.weights for name, stack in self.stacks.items()}
        decoder["decoder_norm"] = self._final_norm.weights
        vocab, unit = spec.padded_vocab_size, spec.init(Init("normal", 1.0))
        if not spec.tied_head:
            init = spec.init(Init("truncated", spec.embed**-0.5))
            decoder["logits_dense"] = {"kernel": WeightSpec((spec.embed, vocab), ("embed", "vocab"), init)}
        if spec.learned_positions:
            shape = (spec.learned_positions, spec.embed)
            decoder["position_embedder"] = {"embedding": WeightSpec(shape, ("vocab", "embed"), unit)}
        table = WeightSpec((vocab, spec.embed), ("vocab", "embed"), unit)
        self.weights: Tree = {"token_embedder": {"embedding": table}, "decoder": decoder}
        if spec.mtp_depths:
            self._depth = Blueprint(Depth(spec, execution))
            self.weights["mtp"] = {f"depth_{depth}": self._depth.weights for depth in range(1, spec.mtp_depths + 1)}

        precision, float32 = execution.precision, jnp.dtype(jnp.float32)
        matmul = dataclasses.replace(
            execution.matmul, dtype=float32 if precision.logits_dot_in_fp32 else execution.dtype
        )
        logits_dtype = float32 if precision.cast_logits_to_fp32 else matmul.dtype
        self.head = Head(
            matmul, execution.layout, spec.vocab_size, spec.logits_scale, spec.logits_soft_cap, logits_dtype
        )

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(weight.stored_shape) for weight in jax.tree.leaves(self.weights))

    def abstract_params(self) -> Tree:
        """Shapes, types and shardings, without values."""
        layout, dtype = self.execution.layout, jnp.dtype(self.execution.precision.weight_dtype)
        return jax.tree.map(
            lambda weight: jax.ShapeDtypeStruct(
                weight.stored_shape, dtype, sharding=layout.sharding(weight.stored_axes, weight.stored_shape)
            ),
            self.weights,
        )

    def init(self, seed: int, only: str | None = None) -> Tree:
        """Creates the weights already sharded: all of them, or one entry of the tree."""
        weights, shapes = ({only: tree[only]} if only else tree for tree in (self.weights, self.abstract_params()))
        return initial_values(weights, shapes, seed, on_host=self.execution.layout.platform == "cpu")

    def hidden(self, params: Tree, inputs: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        """The normalised output [batch, length, embed], and each extra stacked over the layers that make it."""
        x = self.embed(params, inputs, context._replace(dropout_key=subkey(context.dropout_key, 0)))
        collected: dict[str, list[jax.Array]] = {}
        for index, (name, stack) in enumerate(self.stacks.items(), 1):
            x, aux = stack(params["decoder"][name], x, context._replace(dropout_key=subkey(context.dropout_key, index)))
            for extra in sorted({extra for block in aux for extra in block}):
                by_repeat = jnp.stack([block[extra] for block in aux if extra in block], axis=1)
                collected.setdefault(extra, []).append(by_repeat.reshape(-1, *by_repeat.shape[2:]))
        return self.finish(params, x), {extra: jnp.concatenate(parts) for extra, parts in collected.items()}

    def logits(self, params: Tree, inputs: jax.Array, context: Context) -> jax.Array:
        return self.head.logits(self.hidden(params, inputs, context)[0], self.head_kernel(params))

    def head_kernel(self, params: Tree) -> jax.Array:
        if self.spec.tied_head:
            return params["token_embedder"]["embedding"].T
        return params["decoder"]["logits_dense"]["kernel"]

    def look_ahead(
        self, params: Tree, depth: int, hidden: jax.Array, inputs: jax.Array, context: Context
    ) -> tuple[jax.Array, Aux]:
        """One depth of multi-token prediction, from the previous depth's output and the tokens `depth` ahead."""

        def run(weights: Tree, hidden: jax.Array, embedded: jax.Array) -> tuple[jax.Array, Aux]:
            own = context._replace(dropout_key=subkey(context.dropout_key, 1))
            return self._depth.bind(weights)(hidden, embedded, own)

        embedded = self.embed(params, inputs, context._replace(dropout_key=subkey(context.dropout_key, 0)))
        step = rematerialized(run, self.execution.memory, in_loop=False)
        return step(params["mtp"][f"depth_{depth}"], hidden, embedded)

    def embed(self, params: Tree, inputs: jax.Array, context: Context) -> jax.Array:
        spec = self.spec
        x = self._look_up(params["token_embedder"]["embedding"], inputs)  # Ids are checked on the host.
        if spec.sinusoidal_positions:
            x += sinusoids(context.positions, spec.embed).astype(x.dtype)
        if spec.learned_positions:
            self.check_length(inputs.shape[1])
            x += self._look_up(params["decoder"]["position_embedder"]["embedding"], context.positions)
        return dropout(self.execution.layout.constrain(x, RESIDUAL), spec.dropout_rate, context.dropout_key)

    def check_length(self, length: int) -> None:
        """Whoever feeds a sequence in pieces must call this with its whole length."""
        if 0 < self.spec.learned_positions < length:
            raise Refusal(
                f"A sequence of {length} tokens does not fit trainable_position_size={self.spec.learned_positions}. "
                "Use shorter sequences (max_target_length), or train with a larger table."
            )

    def _look_up(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        execution = self.execution
        if execution.iota_embed:
            exact = dataclasses.replace(execution.matmul, quantized=None)
            return execution.beside_weights(exact(jax.nn.one_hot(ids, len(table), dtype=execution.dtype), table))
        return look_up(execution.layout, table, ids, execution.dtype)

    def finish(self, params: Tree, x: jax.Array) -> jax.Array:
        """The final norm."""
        return self._final_norm.bind(params["decoder"]["decoder_norm"])(x)
