"""Runs a trained model one layer at a time. Layers share a program, so compile time does not grow with depth."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.inference.cache import Cache, PromptCache
from MaxText.inference.quantized import dequantize_tree, is_quantized
from MaxText.inference.sampling import Sampler
from MaxText.kernels.matmul import OutputsFirst
from MaxText.model.execution import RESIDUAL, Context
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree, WeightSpec

MOST_ALTERNATIVES = 20
_LOGPROB_CHUNK = 256  # A prompt's logits are formed for this many tokens at a time.


class LogProbs(NamedTuple):
    """The log-probabilities of some tokens, and of the likeliest tokens in each one's place."""

    logprob: Any  # [tokens]
    top_ids: Any  # [tokens, alternatives]
    top_logprobs: Any  # [tokens, alternatives]

    def of_token(self, index: int) -> "LogProbs":
        """Returns one token's entries, without the leading axis."""
        return LogProbs(self.logprob[index], self.top_ids[index], self.top_logprobs[index])


class Prefill(NamedTuple):
    """What the model has made of a prompt."""

    hidden: Any  # [1, padded length, embed], before the final norm.
    entries: list[Any]  # Each block's keys and values, or its last inputs and its state.


class Runner:
    """A model's weights, split by layer, and the compiled programs that run them."""

    def __init__(self, model: Transformer, params: Tree | None = None) -> None:
        self.model = model
        # For each repeat of a stack's pattern of blocks: the stack's name, the repeat's index, and its weights.
        self._layers: list[tuple[str, int, Tree]] = []
        self._outer: Tree = {}  # The embeddings, the final norm and the head.

        execution = model.execution
        is_one_cpu = execution.layout.platform == "cpu" and execution.layout.mesh.size == 1
        is_plain_float32 = execution.dtype == jnp.float32 and not (execution.matmul.quantized or model.adapters)
        self._transposes_weights = is_one_cpu and is_plain_float32

        replicated = execution.layout.sharding()
        self._take_layer = jax.jit(self._weights_of_layer, static_argnums=0)
        self._take_outer = jax.jit(self._prepare_outer_weights)
        self._embed = jax.jit(self._compute_embeddings)
        self._layer = jax.jit(self._run_layer, static_argnames=("name", "prefill"), donate_argnames="caches")
        self._logits = jax.jit(self._compute_logits, out_shardings=replicated)
        self._sample = jax.jit(self._compute_sample, static_argnames="with_logprobs", out_shardings=replicated)
        self._logprobs = jax.jit(self._compute_logprobs, out_shardings=replicated)
        if params is not None:
            self.load(params)

    def load(self, params: Tree) -> None:
        """Takes these weights. It empties `params` as it goes, so that they are never held twice."""
        self.unload()
        for name, stack in self.model.stacks.items():
            stacked = params["decoder"].pop(name)
            self._layers += [
                (name, index, self._take_layer(name, stacked, index)) for index in range(stack.spec.repeats)
            ]
        params.pop("mtp", None)
        self._outer = self._take_outer(params)
        params.clear()

    def unload(self) -> None:
        """Lets go of the weights, and keeps the programs."""
        self._layers = []
        self._outer = {}

    def logits(self, ids: np.ndarray) -> np.ndarray:
        """Maps `ids` [batch, length] to logits [batch, length, vocabulary], as in training and without a cache."""
        hidden, _ = self._forward(ids, _positions_from_zero(ids))
        return np.asarray(self._logits(self._outer, hidden))

    def prefill(self, ids: np.ndarray, length: int | None = None) -> Prefill:
        """Runs the model over a prompt, `ids` [1, padded length], of which `length` are not padding."""
        positions = _positions_from_zero(ids)
        segment_ids = (positions < (length or ids.shape[1])).astype(np.int32)
        hidden, entries = self._forward(ids, positions, segment_ids=segment_ids, prefill=True)
        return Prefill(hidden, entries)

    def advance(self, ids: np.ndarray, positions: np.ndarray, caches: list[Cache]) -> tuple[jax.Array, list[Cache]]:
        """Feeds one token to each slot. `ids` and `positions` are [slots, 1].

        Returns the hidden states [slots, 1, embed] and the new caches. The old ones are donated, and so used up.
        """
        return self._forward(ids, positions, caches)

    def sample(
        self,
        hidden: jax.Array,
        index: int,
        samplers: Sequence[Sampler],
        counts: Sequence[int],
        with_logprobs: bool,
        logit_bias: np.ndarray | None = None,
    ) -> tuple[np.ndarray, LogProbs | None]:
        """Returns the tokens [batch] that follow `hidden[:, index]`. `counts` is as for `Sampler.__call__`.

        `logit_bias` [batch, vocabulary] change the draw, but not the log-probabilities.
        """
        sampler = Sampler.stack(samplers)
        result = self._sample(
            self._outer, hidden, index, sampler, np.array(counts), logit_bias, with_logprobs=with_logprobs
        )
        return jax.device_get(result)

    def logprobs(self, hidden: jax.Array, targets: np.ndarray) -> LogProbs:
        """Returns the log-probabilities of `targets` [length], each after its entry of `hidden` [1, length, embed]."""
        return jax.device_get(self._logprobs(self._outer, hidden, targets))

    def fingerprint(self) -> bytes:
        """Returns each weight's sum of magnitudes, which tells one set of weights from another."""
        sums = jax.jit(lambda tree: jnp.stack([jnp.abs(x.astype(float)).sum() for x in jax.tree.leaves(tree)]))
        trees = [self._outer, *(weights for *_, weights in self._layers)]
        # A sum depends on its order, and saved prompts are filed under these.
        return b"".join(np.asarray(sums(_untransposed(tree))).tobytes() for tree in trees)

    def _forward(
        self,
        ids: np.ndarray,
        positions: np.ndarray,
        caches: Sequence[Cache] = (),
        segment_ids: np.ndarray | None = None,
        prefill: bool = False,
    ) -> tuple[jax.Array, list[Any]]:
        """Returns the last layer's output; and for each block its new cache, or in a prefill its keys and values."""
        replicated = self.model.execution.layout.sharding()
        context = Context(*jax.device_put((positions.astype(np.int32), segment_ids), replicated))
        x, layer_inputs = self._embed(self._outer, ids.astype(np.int32), context.positions)
        context = context._replace(layer_inputs=layer_inputs)
        results: list[Any] = []
        first_block = 0
        for name, index, weights in self._layers:
            end = first_block + len(self.model.stacks[name].blocks)
            own_index = None if layer_inputs is None else index  # Sending a number costs each token time.
            x, made, lent = self._layer(
                weights, x, context, own_index, caches=caches[first_block:end], name=name, prefill=prefill
            )
            context = context.with_lent(lent)
            results += made
            first_block = end
        return x, results

    def _compute_embeddings(self, params: Tree, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        x = self.model.embed(params, ids, Context(positions))
        return x, self.model.layer_inputs(params, ids, x)

    def _run_layer(
        self, weights: Tree, x: jax.Array, context: Context, index: Any, caches: Any, name: str, prefill: bool
    ) -> tuple[jax.Array, Any, Any]:
        stack = self.model.stacks[name]
        execution = self.model.execution
        if prefill:
            caches = [PromptCache(execution.attention)] * len(stack.blocks)
        x, caches, _, lent = stack.once(dequantize_tree(weights, execution.dtype), x, context, caches, index)
        x = execution.layout.constrain(x, RESIDUAL)
        if prefill:
            return x, [cache.entries for cache in caches], lent
        return x, caches, lent

    def _compute_logits(self, params: Tree, hidden: jax.Array) -> jax.Array:
        kernel = params["head"] if "head" in params else self.model.head_kernel(params)
        return self.model.head.logits(self.model.finish(params, hidden), kernel)

    def _compute_sample(
        self,
        params: Tree,
        hidden: jax.Array,
        index: jax.Array,
        sampler: Sampler,
        counts: jax.Array,
        logit_bias: jax.Array | None,
        with_logprobs: bool,
    ) -> tuple[jax.Array, LogProbs | None]:
        logits = self.model.execution.layout.pin(self._compute_logits(params, hidden[:, index]), jax.P())
        tokens = sampler(logits if logit_bias is None else logits + logit_bias, counts)
        return tokens, _logprobs_of(tokens, logits) if with_logprobs else None

    def _compute_logprobs(self, params: Tree, hidden: jax.Array, targets: jax.Array) -> LogProbs:
        def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> LogProbs:
            chunk_hidden, chunk_targets = chunk
            return _logprobs_of(chunk_targets, self._compute_logits(params, chunk_hidden))

        size = math.gcd(_LOGPROB_CHUNK, len(targets))
        by_chunk = jax.lax.map(of_chunk, (hidden.reshape(-1, size, hidden.shape[-1]), targets.reshape(-1, size)))
        return jax.tree.map(lambda x: x.reshape(len(targets), *x.shape[2:]), by_chunk)

    def _weights_of_layer(self, name: str, stacked: Tree, index: jax.Array) -> Tree:
        """Returns one repeat's share of a stack's weights."""
        execution = self.model.execution

        def take_array(weight: WeightSpec, x: jax.Array) -> jax.Array:
            return execution.layout.constrain(x.take(index, weight.layer_axis, mode="clip"), weight.axes)

        def take_weight(weight: WeightSpec, value: Any) -> Any:
            if is_quantized(value):
                return jax.tree.map(lambda part: take_array(weight, part), value)
            array = take_array(weight, value)
            if not weight.is_layer_matrix:
                return array
            # A matrix takes the compute type and its order here, once, instead of for every token.
            array = array.astype(execution.dtype)
            contracted = len(weight.input_axes)
            if self._transposes_weights and weight.input_axes == tuple(range(contracted)):
                return OutputsFirst.of(array, contracted)
            return array

        return jax.tree.map(take_weight, self.model.stacks[name].weights, stacked)

    def _prepare_outer_weights(self, params: Tree) -> Tree:
        """Returns the weights outside the layers, with the tables and the head in the head's compute type."""
        # On a CPU a tied head gets its own copy, since transposing the table would cost a third of each token.
        if self.model.spec.tied_head and self.model.execution.layout.platform == "cpu":
            params = params | {"head": self.model.head_kernel(params)}
        params = jax.tree.map(lambda x: x.astype(self.model.head.matmul.dtype) if x.ndim > 1 else x, params)
        if self._transposes_weights:
            owner, name = (params, "head") if "head" in params else (params["decoder"]["logits_dense"], "kernel")
            owner[name] = OutputsFirst.of(owner[name])
        return params


def _untransposed(tree: Tree) -> Tree:
    def is_transposed(leaf: Any) -> bool:
        return isinstance(leaf, OutputsFirst)

    return jax.tree.map(lambda leaf: leaf[...] if is_transposed(leaf) else leaf, tree, is_leaf=is_transposed)


def _positions_from_zero(ids: np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.arange(ids.shape[1]), ids.shape)


def _logprobs_of(tokens: jax.Array, logits: jax.Array) -> LogProbs:
    """Takes `tokens` [count] and `logits` [count, vocabulary]."""
    logprobs = jax.nn.log_softmax(logits)
    top_logprobs, top_ids = jax.lax.top_k(logprobs, min(MOST_ALTERNATIVES, logprobs.shape[-1]))
    return LogProbs(jnp.take_along_axis(logprobs, tokens[:, None], axis=1)[:, 0], top_ids, top_logprobs)
