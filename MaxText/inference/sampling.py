"""Samples the next token. Every sequence has its own settings, so one program serves any mix of requests."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from MaxText import console
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.inference import DecodeKeys


class Sampler(NamedTuple):
    """The sampling settings: numbers for one sequence, or arrays [batch] for several."""

    temperature: Any = 0.0  # 0: greedy.
    top_k: Any = 0  # 0: all tokens.
    top_p: Any = 1.0
    seed: Any = 0
    known: Any = 0  # Only ids below this are drawn, since a model may have more than its tokenizer. 0: any.

    @classmethod
    def from_keys(cls, keys: DecodeKeys, known: int = 0) -> "Sampler":
        _check_keys(keys)
        strategy = keys.decode_sampling_strategy
        return cls(
            temperature=0.0 if strategy == "greedy" else keys.decode_sampling_temperature,
            top_k=keys.decode_sampling_top_k if strategy == "topk" else 0,
            top_p=keys.decode_sampling_nucleus_p if strategy == "nucleus" else 1.0,
            seed=keys.decode_seed,
            known=known,
        )

    @classmethod
    def stack(cls, samplers: Sequence["Sampler"]) -> "Sampler":
        """Returns the sampler of a batch, from those of its sequences."""
        return cls(
            temperature=np.array([sampler.temperature for sampler in samplers]).astype(np.float32),
            top_k=np.array([sampler.top_k for sampler in samplers]).astype(np.int32),
            top_p=np.array([sampler.top_p for sampler in samplers]).astype(np.float32),
            seed=np.array([sampler.seed for sampler in samplers]).astype(np.uint32),
            known=np.array([sampler.known for sampler in samplers]).astype(np.int32),
        )

    def __call__(self, logits: jax.Array, counts: jax.Array) -> jax.Array:
        """Returns one token [batch] from `logits` [batch, vocabulary]. The temperature applies before the cuts.

        `counts` [batch] says how many tokens each sequence has generated. A draw depends on that and the seed alone,
        so a sequence gets the same tokens whichever others share its batch.
        """
        known = self.known[:, None]
        logits = jnp.where((jnp.arange(logits.shape[-1]) < known) | (known == 0), logits, -jnp.inf)
        greedy = logits.argmax(-1)

        def draw() -> jax.Array:
            scaled = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(self.temperature, 1e-6)[:, None]
            needs_sorting = jnp.any((self.top_k > 0) | (self.top_p < 1))
            kept = jax.lax.cond(needs_sorting, self._mask_unlikely, lambda x: x, scaled)
            # The token is where the cumulative distribution passes a uniform point.
            keys = jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.key)(self.seed), counts)
            cumulative = jnp.cumsum(jnp.exp(kept), axis=-1)
            point = jax.vmap(jax.random.uniform)(keys)[:, None] * cumulative[:, -1:]
            drawn = jnp.argmax((cumulative > point) & (kept > -jnp.inf), axis=-1)
            return jnp.where(self.temperature > 0, drawn, greedy)

        return jax.lax.cond(jnp.any(self.temperature > 0), draw, lambda: greedy)

    def _mask_unlikely(self, logits: jax.Array) -> jax.Array:
        """Returns `logits` [batch, vocabulary] with -inf for the tokens outside the top k or the nucleus."""
        top_k = self.top_k[:, None]
        top_p = self.top_p[:, None]
        ranked = jnp.sort(logits, descending=True)
        probs = jax.nn.softmax(ranked)
        in_nucleus = (probs.cumsum(-1) - probs < top_p) | (top_p >= 1)
        in_top_k = (jnp.arange(logits.shape[-1]) < top_k) | (top_k == 0)
        lowest_kept = jnp.where(in_nucleus & in_top_k, ranked, jnp.inf).min(-1, keepdims=True)
        lowest_kept = jnp.minimum(lowest_kept, ranked[:, :1])  # However small the nucleus, the likeliest is in it.
        return jnp.where(logits >= lowest_kept, logits, -jnp.inf)


class LogitBias(NamedTuple):
    """What is added to one sequence's logits before a token is drawn."""

    bias: Mapping[int, float]  # By token.
    frequency_penalty: float = 0.0  # Subtracted for each time that a token has been generated.
    presence_penalty: float = 0.0  # Subtracted once.

    def after(self, tokens: Sequence[int], vocab_size: int) -> np.ndarray:
        """Returns float32 [vocabulary], for a sequence that has generated these tokens."""
        counts = np.bincount(np.array(tokens, np.int64), minlength=vocab_size)
        logit_bias = -(self.frequency_penalty * counts + self.presence_penalty * (counts > 0)).astype(np.float32)
        logit_bias[list(self.bias)] += list(self.bias.values())
        return logit_bias


def _check_keys(keys: DecodeKeys) -> None:
    """Refuses a strategy that lacks its setting, and warns of the settings of other strategies."""
    strategy = keys.decode_sampling_strategy
    top_k = keys.decode_sampling_top_k
    top_p = keys.decode_sampling_nucleus_p
    if strategy == "topk" and not top_k:
        raise Refusal("decode_sampling_strategy=topk needs a positive decode_sampling_top_k.")
    if strategy == "nucleus" and not 0 < top_p <= 1:
        raise Refusal(f"decode_sampling_strategy=nucleus needs decode_sampling_nucleus_p in (0, 1], not {top_p}.")
    no_effect = f"has no effect under decode_sampling_strategy={strategy}."
    if strategy != "topk" and top_k:
        console.warn_once(f"decode_sampling_top_k {no_effect}")
    if strategy != "nucleus" and top_p != -1:
        console.warn_once(f"decode_sampling_nucleus_p {no_effect}")
    if strategy == "greedy" and keys.decode_sampling_temperature not in (0, 1):
        console.warn_once(f"decode_sampling_temperature {no_effect}")
