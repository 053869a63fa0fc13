"""Chooses each token's experts, and measures how evenly it does so."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText import console
from MaxText.errors import Refusal
from MaxText.kernels.running_sum import running_sum
from MaxText.model.execution import Aux, Execution
from MaxText.model.spec import ModelSpec, MoeSpec
from MaxText.model.weights import ZEROS, Init, declare


class Routes(NamedTuple):
    """Each token's choices. Both are [batch, length, top_k]."""

    experts: jax.Array  # The number of experts stands for none: the token is padding, or was dropped.
    weights: jax.Array


class Router(nnx.Module):
    """A linear map from a token to a score for each expert."""

    def __init__(self, spec: MoeSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec = spec
        self.execution = execution
        init = model.init(Init("truncated", model.embed**-0.5))
        self.kernel = declare((model.embed, spec.experts), ("embed", None), init, "router", input_axes=(0,))
        if spec.biased:
            self.bias = declare((spec.experts,), (None,), ZEROS, "vector")
        if spec.logit_bias:
            self.logit_bias = declare((spec.experts,), (None,), ZEROS, "vector")
        if spec.random_routing:
            console.warn_once("use_random_routing sends tokens to random experts. That is for benchmarks alone.")

    def __call__(self, x: jax.Array, segment_ids: jax.Array | None, decoding: bool) -> tuple[Routes, Aux]:
        spec = self.spec
        # In float32, since rounding would tie the scores.
        logits = jnp.dot(x.astype(jnp.float32), self.kernel[...], precision=self.execution.matmul.precision)
        if spec.logit_bias:
            logits += self.logit_bias[...]
        logits = self.execution.layout.constrain(logits, ("activation_batch", "activation_length", None))
        scores = jax.nn.sigmoid(logits) if spec.score == "sigmoid" else jax.nn.softmax(logits)
        experts = self._choose(jax.lax.stop_gradient(scores))
        one_hot = jax.nn.one_hot(experts, spec.experts)  # [batch, length, top_k, experts]
        weights = jnp.sum(one_hot * scores[:, :, None], axis=-1)
        weights = spec.scale * (_normalized(weights) if spec.normalized else weights)

        is_token = jnp.ones(x.shape[:2], bool) if segment_ids is None else segment_ids != 0
        assignments = one_hot.sum(2) * is_token[..., None]  # [batch, length, experts]
        aux = {
            "moe_balance": _balance_loss(assignments, _normalized(scores), is_token).sum(),
            "expert_counts": assignments.sum((0, 1)),
        }
        kept = jnp.broadcast_to(is_token[..., None], experts.shape)
        if spec.capacity_factor and not decoding:
            has_room = running_sum(assignments) <= expert_capacity(spec, x.shape[1])
            kept &= jnp.any((one_hot > 0) & has_room[:, :, None], axis=-1)
            aux["moe_dropped"] = assignments.sum() - kept.sum()
        return Routes(jnp.where(kept, experts, spec.experts), weights), aux

    def _choose(self, scores: jax.Array) -> jax.Array:
        """Takes [batch, length, experts] to the best experts [batch, length, top_k]."""
        spec = self.spec
        if spec.random_routing:
            scores = jax.random.uniform(jax.random.key(0), scores.shape)
        elif spec.biased:
            scores += jax.lax.stop_gradient(self.bias[...])
        if spec.groups > 1:
            grouped = scores.reshape(*scores.shape[:-1], spec.groups, -1)
            # DeepSeek-V3 ranks a group by its two best experts, V2 by its best.
            leaders = min(2 if spec.score == "sigmoid" else 1, grouped.shape[-1])
            leading_scores, _ = _top_k(grouped, leaders)
            _, best_groups = _top_k(leading_scores.sum(-1), spec.top_groups)
            allowed = jnp.any(best_groups[..., None] == jnp.arange(spec.groups), axis=-2)
            scores = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)
        return _top_k(scores, spec.top_k)[1]


class SharedExpertGate(nnx.Module):
    """Gives each token a weight between 0 and 1 for its shared experts."""

    def __init__(self, model: ModelSpec, execution: Execution) -> None:
        self.precision = execution.matmul.precision
        init = model.init(Init("truncated", model.embed**-0.5))
        self.kernel = declare((model.embed, 1), ("embed", None), init, "router", input_axes=(0,))

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [batch, length, embed] to [batch, length, 1]."""
        logits = jnp.dot(x.astype(jnp.float32), self.kernel[...], precision=self.precision)
        return jax.nn.sigmoid(logits).astype(x.dtype)


def expert_capacity(spec: MoeSpec, length: int) -> int:
    """Returns how many tokens of one sequence an expert takes. It drops the later ones."""
    capacity = math.floor(math.ceil(length * spec.top_k / spec.experts) * spec.capacity_factor)
    if not capacity:
        raise Refusal(f"capacity_factor={spec.capacity_factor} drops every token of a sequence of {length}. Raise it.")
    return capacity


def _top_k(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`, without the sort, which is slow and which the partitioner does not always split."""
    best = []
    indices = []
    for _ in range(k):
        best.append(values.max(-1))
        indices.append(values.argmax(-1))
        values = jnp.where(indices[-1][..., None] == jnp.arange(values.shape[-1]), -jnp.inf, values)
    return jnp.stack(best, -1), jnp.stack(indices, -1)


def _normalized(values: jax.Array) -> jax.Array:
    return values / (values.sum(-1, keepdims=True) + 1e-20)


def _balance_loss(assignments: jax.Array, probs: jax.Array, is_token: jax.Array) -> jax.Array:
    """Returns, for each sequence, experts * sum(share of tokens that chose an expert * its mean probability).

    Even use gives `top_k`.
    """
    tokens = jnp.maximum(is_token.sum(1), 1).astype(jnp.float32)
    products = assignments.sum(1) * jnp.where(is_token[..., None], probs, 0).sum(1)
    return assignments.shape[-1] * products.sum(-1) / jnp.square(tokens)
