"""Chooses each token's experts, and measures how evenly it does so."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.errors import Refusal
from MaxText.model.execution import Aux, Execution
from MaxText.model.spec import ModelSpec, MoeSpec
from MaxText.model.weights import ZEROS, Init, declare


class Routes(NamedTuple):
    """Both are [batch, length, chosen]."""

    experts: jax.Array  # The number of experts stands for none: the token is padding, or was dropped.
    weights: jax.Array


class Router(nnx.Module):
    def __init__(self, spec: MoeSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec, self.execution = spec, execution
        init = model.init(Init("truncated", model.embed**-0.5))
        self.kernel = declare((model.embed, spec.experts), ("embed", None), init, "router", input_axes=(0,))
        if spec.biased:
            self.bias = declare((spec.experts,), (None,), ZEROS, "vector")

    def __call__(self, x: jax.Array, segment_ids: jax.Array | None, decoding: bool) -> tuple[Routes, Aux]:
        spec, execution = self.spec, self.execution
        # In float32, since rounding would tie the scores.
        logits = jnp.dot(x.astype(jnp.float32), self.kernel[...], precision=execution.matmul.precision)
        logits = execution.layout.constrain(logits, ("activation_batch", "activation_length", None))
        scores = jax.nn.sigmoid(logits) if spec.score == "sigmoid" else jax.nn.softmax(logits)
        experts = self._choose(jax.lax.stop_gradient(scores + self.bias[...] if spec.biased else scores))
        picked = jax.nn.one_hot(experts, spec.experts)  # [batch, length, chosen, experts]
        weights = jnp.sum(picked * scores[:, :, None], axis=-1)
        weights = spec.scale * (_shares(weights) if spec.normalized else weights)

        real = jnp.ones(x.shape[:2], bool) if segment_ids is None else segment_ids != 0
        expert_counts = picked.sum(2) * real[..., None]
        kept = jnp.broadcast_to(real[..., None], experts.shape)
        aux = {
            "moe_balance": _balance(expert_counts, _shares(scores), real).sum(),
            "moe_visits": expert_counts.sum((0, 1)),
        }
        if spec.capacity_factor and not decoding:
            in_time = jnp.cumsum(expert_counts, axis=1) <= self._capacity(x.shape[1])
            kept &= jnp.any((picked > 0) & in_time[:, :, None], axis=-1)
            aux["moe_dropped"] = expert_counts.sum() - kept.sum()
        return Routes(jnp.where(kept, experts, spec.experts), weights), aux

    def _choose(self, scores: jax.Array) -> jax.Array:
        spec = self.spec
        if spec.groups > 1:
            grouped = scores.reshape(*scores.shape[:-1], spec.groups, -1)
            # DeepSeek-V3 ranks a group by its two best experts, V2 by its best.
            leaders = min(2 if spec.score == "sigmoid" else 1, grouped.shape[-1])
            best = _top(_top(grouped, leaders)[0].sum(-1), spec.top_groups)[1]
            allowed = jnp.any(best[..., None] == jnp.arange(spec.groups), axis=-2)
            scores = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)
        return _top(scores, spec.top_k)[1]

    def _capacity(self, length: int) -> int:
        spec = self.spec
        capacity = math.floor(math.ceil(length * spec.top_k / spec.experts) * spec.capacity_factor)
        if not capacity:
            raise Refusal(f"capacity_factor={spec.capacity_factor} drops every token of a row of {length}. Raise it.")
        return capacity


def _top(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`, without the sort, which is slow and which the partitioner does not always split."""
    best, places = [], []
    for _ in range(count):
        best.append(values.max(-1))
        places.append(values.argmax(-1))
        values = jnp.where(places[-1][..., None] == jnp.arange(values.shape[-1]), -jnp.inf, values)
    return jnp.stack(best, -1), jnp.stack(places, -1)


def _shares(values: jax.Array) -> jax.Array:
    return values / (values.sum(-1, keepdims=True) + 1e-20)


def _balance(expert_counts: jax.Array, probs: jax.Array, real: jax.Array) -> jax.Array:
    """For each row, experts * sum(share of tokens that visit an expert * its mean chance). Even use gives `chosen`."""
    tokens = jnp.maximum(real.sum(1), 1).astype(jnp.float32)
    products = expert_counts.sum(1) * jnp.where(real[..., None], probs, 0).sum(1)
    return expert_counts.shape[-1] * products.sum(-1) / jnp.square(tokens)
