"""Chooses the next token."""

import dataclasses

import jax
import jax.numpy as jnp

from MaxText.errors import Refusal
from MaxText.pyconfig.sections.inference import DecodeKeys


@dataclasses.dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0: greedy.
    top_k: int = 0
    top_p: float = 1.0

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
        temperature = 0.0 if strategy == "greedy" else keys.decode_sampling_temperature
        return cls(temperature, top_k if strategy == "topk" else 0, top_p if strategy == "nucleus" else 1.0)

    def __call__(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        """Takes [batch, vocabulary]. The temperature applies before either cut."""
        if not self.temperature:
            return logits.argmax(-1)
        logits /= self.temperature
        if self.top_k:
            lowest = jax.lax.top_k(logits, min(self.top_k, logits.shape[-1]))[0][:, -1:]
            logits = jnp.where(logits >= lowest, logits, -jnp.inf)
        if self.top_p < 1:
            ranked = jnp.sort(logits, descending=True)
            chances = jax.nn.softmax(ranked)
            lowest = jnp.where(chances.cumsum(-1) - chances < self.top_p, ranked, jnp.inf).min(-1, keepdims=True)
            logits = jnp.where(logits >= lowest, logits, -jnp.inf)
        return jax.random.categorical(key, logits)
