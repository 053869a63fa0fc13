"""Continues prompts, one token at a time, through the cache."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.inference.cache import empty_caches
from MaxText.inference.sampling import Sampler
from MaxText.model.execution import Tokens
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree


class Generator:
    def __init__(self, model: Transformer, params: Tree) -> None:
        self._model, self._params = model, jax.jit(model.unstack)(params)
        self._advance = jax.jit(self._next_tokens, static_argnames="sampler", donate_argnames="caches")

    def __call__(
        self, prompts: Sequence[Sequence[int]], count: int, sampler: Sampler, seed: int, eos_id: int | None
    ) -> list[list[int]]:
        """Up to `count` ids for each prompt, ending before EOS."""
        lengths = np.array([len(prompt) for prompt in prompts])
        inputs = np.array([[*prompt, *[0] * (lengths.max() - len(prompt))] for prompt in prompts], np.int32)
        positions, last = np.broadcast_to(np.arange(inputs.shape[1]), inputs.shape), lengths - 1
        caches = empty_caches(self._model, len(prompts), inputs.shape[1] + count)
        completions: list[list[int]] = [[] for _ in prompts]
        running = np.ones(len(prompts), bool)
        for index in range(count):
            key = jax.random.fold_in(jax.random.key(seed), index)
            chosen, caches = self._advance(self._params, inputs, positions, last, caches, key, sampler=sampler)
            chosen = np.asarray(chosen)
            running &= chosen != eos_id
            if not running.any():
                break
            for row in np.flatnonzero(running):
                completions[row].append(int(chosen[row]))
            inputs, positions, last = chosen[:, None], (lengths + index)[:, None], np.zeros_like(last)
        return completions

    def _next_tokens(
        self,
        params: Tree,
        inputs: jax.Array,
        positions: jax.Array,
        last: jax.Array,
        caches: Any,
        key: jax.Array,
        sampler: Sampler,
    ) -> tuple[jax.Array, Any]:
        hidden, caches = self._model.hidden_cached(params, inputs, Tokens(positions), caches)
        logits = self._model.head.logits(hidden[jnp.arange(len(hidden)), last], self._model.head_kernel(params))
        return self._model.execution.layout.pin(sampler(logits, key), jax.P()), caches
