"""Chooses the next token. Every row has its own settings, so one program serves any mix of requests."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from MaxText import console
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.inference import DecodeKeys


class Sampler(NamedTuple):
    """Numbers for one sequence, or arrays for a batch."""

    temperature: Any = 0.0  # 0: greedy.
    top_k: Any = 0  # 0: all.
    top_p: Any = 1.0
    seed: Any = 0

    @classmethod
    def from_keys(cls, keys: DecodeKeys) -> "Sampler":
        strategy, top_k, top_p = (
            keys.decode_sampling_strategy,
            keys.decode_sampling_top_k,
            keys.decode_sampling_nucleus_p,
        )
        if strategy == "topk" and not top_k:
            raise Refusal("decode_sampling_strategy=topk needs a positive decode_sampling_top_k.")
        if strategy == "nucleus" and not 0 < top_p <= 1:
            raise Refusal(f"decode_sampling_strategy=nucleus needs decode_sampling_nucleus_p in (0, 1], not {top_p}.")
        unused = {
            "decode_sampling_top_k": top_k and strategy != "topk",
            "decode_sampling_nucleus_p": top_p != -1 and strategy != "nucleus",
            "decode_sampling_temperature": keys.decode_sampling_temperature not in (0, 1) and strategy == "greedy",
        }
        for key in filter(unused.get, unused):
            console.warn_once(f"{key} has no effect under decode_sampling_strategy={strategy}.")
        temperature = 0.0 if strategy == "greedy" else keys.decode_sampling_temperature
        return cls(temperature, top_k * (strategy == "topk"), top_p if strategy == "nucleus" else 1.0, keys.decode_seed)

    def __call__(self, logits: jax.Array, counts: jax.Array) -> jax.Array:
        """Takes [batch, vocabulary], and how many tokens each row has had. The temperature applies before the cuts."""
        greedy = logits.argmax(-1)

        def draw() -> jax.Array:
            scaled = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(self.temperature, 1e-6)[:, None]
            kept = jax.lax.cond(jnp.any((self.top_k > 0) | (self.top_p < 1)), self._cut, lambda x: x, scaled)
            keys = jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.key)(self.seed), counts)
            chances = jnp.cumsum(jnp.exp(kept), axis=-1)
            point = jax.vmap(jax.random.uniform)(keys)[:, None] * chances[:, -1:]
            drawn = jnp.argmax((chances > point) & (kept > -jnp.inf), axis=-1)
            return jnp.where(self.temperature > 0, drawn, greedy)

        return jax.lax.cond(jnp.any(self.temperature > 0), draw, lambda: greedy)

    def _cut(self, logits: jax.Array) -> jax.Array:
        ranked = jnp.sort(logits, descending=True)
        chances, ranks = jax.nn.softmax(ranked), jnp.arange(logits.shape[-1])
        likely = (chances.cumsum(-1) - chances < self.top_p[:, None]) | (self.top_p[:, None] >= 1)
        kept = likely & ((ranks < self.top_k[:, None]) | (self.top_k[:, None] == 0))
        return jnp.where(logits >= jnp.where(kept, ranked, jnp.inf).min(-1, keepdims=True), logits, -jnp.inf)
