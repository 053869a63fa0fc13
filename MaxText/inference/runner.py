"""Runs a trained model one layer at a time. Layers share a program, so compile time does not grow with depth."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.inference.cache import KVCache, PromptCache
from MaxText.inference.quantized import is_quantized, widen
from MaxText.inference.sampling import Sampler
from MaxText.model.execution import RESIDUAL, Context
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree

ALTERNATIVES = 20
_SCORED_AT_ONCE = 256


class Scores(NamedTuple):
    """For each token: its log-probability, and the likeliest ids in its place with theirs."""

    chosen: Any
    top_ids: Any
    top: Any


class Prompted(NamedTuple):
    hidden: Any  # [1, padded length, embed], before the final norm.
    entries: list[Any]  # Each block's keys and values.


class Runner:
    def __init__(self, model: Transformer, params: Tree) -> None:
        """Empties `params` as it goes, so that the weights are never held twice."""
        self.model, replicated = model, model.execution.layout.sharding()
        self._layers = [(name, layer) for name in model.stacks for layer in self._unstack(name, params["decoder"])]
        params.pop("mtp", None)
        self._outer = jax.jit(self._narrowed)(params)
        params.clear()
        self._embed = jax.jit(lambda params, ids, positions: model.embed(params, ids, Context(positions)))
        self._layer = jax.jit(self._run_layer, static_argnames=("name", "prompt"), donate_argnames="caches")
        self._logits = jax.jit(self._logits_of, out_shardings=replicated)
        self._choose = jax.jit(self._choose_from, static_argnames="scored", out_shardings=replicated)
        self._score = jax.jit(self._score_prompt, out_shardings=replicated)

    def logits(self, ids: np.ndarray) -> np.ndarray:
        """As in training, without a cache."""
        return np.asarray(self._logits(self._outer, self._through(ids, _counting(ids))[0]))

    def prefill(self, ids: np.ndarray) -> Prompted:
        return Prompted(*self._through(ids, _counting(ids), prompt=True))

    def advance(self, ids: np.ndarray, positions: np.ndarray, caches: list[KVCache]) -> tuple[jax.Array, list[KVCache]]:
        """Takes [slots, 1], and uses the caches up."""
        return self._through(ids, positions, caches)

    def choose(
        self, hidden: jax.Array, index: int, samplers: Sequence[Sampler], counts: Sequence[int], scored: bool
    ) -> tuple[np.ndarray, Scores | None]:
        """Each row's token after the one at `index`."""
        kinds = np.float32, np.int32, np.float32, np.uint32
        columns = zip(zip(*samplers, strict=True), kinds, strict=True)
        sampler = Sampler(*(np.array(values).astype(kind) for values, kind in columns))
        return jax.device_get(self._choose(self._outer, hidden, index, sampler, np.array(counts), scored=scored))

    def score(self, hidden: jax.Array, targets: np.ndarray) -> Scores:
        return jax.device_get(self._score(self._outer, hidden, targets))

    def fingerprint(self) -> bytes:
        """Tells one set of weights from another."""
        total = jax.jit(lambda tree: jnp.stack([jnp.abs(x.astype(float)).sum() for x in jax.tree.leaves(tree)]))
        return b"".join(np.asarray(total(tree)).tobytes() for tree in (self._outer, *(own for _, own in self._layers)))

    def _through(
        self, ids: np.ndarray, positions: np.ndarray, caches: Sequence[KVCache] = (), prompt: bool = False
    ) -> tuple[jax.Array, list[Any]]:
        on_device = jax.device_put(positions.astype(np.int32), self.model.execution.layout.sharding())
        x = self._embed(self._outer, ids.astype(np.int32), on_device)
        results: list[Any] = []
        for name, weights in self._layers:
            own = caches[len(results) : len(results) + len(self.model.stacks[name].blocks)]
            x, made = self._layer(weights, x, on_device, caches=own, name=name, prompt=prompt)
            results += made
        return x, results

    def _run_layer(
        self, weights: Tree, x: jax.Array, positions: jax.Array, caches: Any, name: str, prompt: bool
    ) -> Any:
        stack, execution = self.model.stacks[name], self.model.execution
        caches = [PromptCache(execution.attention)] * len(stack.blocks) if prompt else caches
        x, caches, _ = stack.once(widen(weights, execution.dtype), x, Context(positions), caches)
        return execution.layout.constrain(x, RESIDUAL), [cache.entries for cache in caches] if prompt else caches

    def _logits_of(self, params: Tree, hidden: jax.Array) -> jax.Array:
        kernel = params["head"] if "head" in params else self.model.head_kernel(params)
        return self.model.head.logits(self.model.finish(params, hidden), kernel)

    def _choose_from(
        self, params: Tree, hidden: jax.Array, index: jax.Array, sampler: Sampler, counts: jax.Array, scored: bool
    ) -> tuple[jax.Array, Scores | None]:
        logits = self.model.execution.layout.pin(self._logits_of(params, hidden[:, index]), jax.P())
        chosen = sampler(logits, counts)
        return chosen, _scores(logits, chosen) if scored else None

    def _score_prompt(self, params: Tree, hidden: jax.Array, targets: jax.Array) -> Scores:
        rows = math.gcd(_SCORED_AT_ONCE, len(targets))
        pieces = hidden.reshape(-1, rows, hidden.shape[-1]), targets.reshape(-1, rows)
        scores = jax.lax.map(lambda piece: _scores(self._logits_of(params, piece[0]), piece[1]), pieces)
        return jax.tree.map(lambda x: x.reshape(len(targets), *x.shape[2:]), scores)

    def _unstack(self, name: str, decoder: Tree) -> list[Tree]:
        """Matrices take the compute type here, once, instead of for every token."""
        stack = self.model.stacks[name]
        execution = self.model.execution

        @jax.jit
        def layer(stacked: Tree, index: jax.Array) -> Tree:
            def one(weight: Any, value: Any) -> Any:
                if not is_quantized(value) and weight.is_layer_matrix:
                    return own_part(weight, value).astype(execution.dtype)
                return jax.tree.map(functools.partial(own_part, weight), value)

            def own_part(weight: Any, x: jax.Array) -> jax.Array:
                return execution.layout.constrain(x.take(index, weight.layer_axis, mode="clip"), weight.axes)

            return jax.tree.map(one, stack.weights, stacked)

        stacked = decoder.pop(name)
        return [layer(stacked, index) for index in range(stack.spec.repeats)]

    def _narrowed(self, params: Tree) -> Tree:
        """On a CPU a tied head gets its own copy, since transposing the table would cost a third of each token."""
        if self.model.spec.tied_head and self.model.execution.layout.platform == "cpu":
            params = params | {"head": self.model.head_kernel(params)}
        return jax.tree.map(lambda x: x.astype(self.model.head.matmul.dtype) if x.ndim > 1 else x, params)


def _counting(ids: np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.arange(ids.shape[1]), ids.shape)


def _scores(logits: jax.Array, chosen: jax.Array) -> Scores:
    logs = jax.nn.log_softmax(logits)
    top, top_ids = jax.lax.top_k(logs, min(ALTERNATIVES, logs.shape[-1]))
    return Scores(jnp.take_along_axis(logs, chosen[:, None], axis=1)[:, 0], top_ids, top)
