"""The mixture-of-experts layer, and the router that chooses each token's experts."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText import console
from MaxText.errors import Refusal
from MaxText.kernels.fp8 import Fp8
from MaxText.kernels.running_sum import running_sum
from MaxText.model.execution import Aux, Execution
from MaxText.model.experts import Experts, Kernels, Routes, weight_axes
from MaxText.model.layers import Dense, activate, mlp_inits
from MaxText.model.spec import ModelSpec, MoeSpec
from MaxText.model.weights import ONES, ZEROS, Init, declare


class Moe(nnx.Module):
    """Sends each token through the feed-forward layers that the router chooses, and adds up their outputs."""

    def __init__(self, spec: MoeSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec = spec
        self.execution = execution
        quantized = execution.matmul.quantized
        if quantized and not isinstance(quantized, Fp8) and spec.kernel != "dense":
            console.warn_once(
                f"this quantization does not reach the routed experts, which multiply in {execution.dtype}. "
                "quantization=fp8_full does."
            )
        self.gate = Router(spec, model, execution)
        expert_axis, embed_axis, hidden_axis = weight_axes(execution)
        first, last = mlp_inits(spec.hidden, model)
        width = spec.latent or model.embed
        if spec.latent:
            embed = {"embed": model.embed}
            self.to_latent = Dense(embed, {"kv": width}, first, execution.matmul, spec.latent_bias)
            _, back = mlp_inits(width, model)
            self.from_latent = Dense({"kv": width}, embed, back, execution.matmul, spec.latent_bias)
            first, last = (model.init(Init("truncated", inputs**-0.5)) for inputs in (width, spec.hidden))
        inward = (spec.experts, width, spec.hidden), (expert_axis, embed_axis, hidden_axis)
        outward = (spec.experts, spec.hidden, width), (expert_axis, hidden_axis, embed_axis)
        self.input_names = tuple(f"wi_{index}" for index in range(len(spec.activations)))
        for name in self.input_names:
            setattr(self, name, declare(*inward, first, "matrix", input_axes=(1,), batch_axes=(0,)))
        self.wo = declare(*outward, last, "matrix", input_axes=(1,), batch_axes=(0,))
        self.bias_names = tuple(f"{name}_bias" for name in self.input_names if spec.expert_bias)
        for name in self.bias_names:
            setattr(self, name, declare((spec.experts, spec.hidden), (expert_axis, hidden_axis), ZEROS, "vector"))
        if spec.expert_bias:
            self.wo_bias = declare((spec.experts, width), (expert_axis, embed_axis), ZEROS, "vector")

    def __call__(
        self, x: jax.Array, segment_ids: jax.Array | None, decoding: bool, router_input: jax.Array | None = None
    ) -> tuple[jax.Array, Aux]:
        """Takes and returns [batch, length, embed]. The router reads `x`, unless it has an input of its own."""
        spec = self.spec
        routes, aux = self.gate(x if router_input is None else router_input, segment_ids, decoding)
        if spec.latent:
            x = self.to_latent(x)
        inward = tuple(getattr(self, name)[...] for name in self.input_names)
        biases = tuple(getattr(self, name)[...] for name in self.bias_names)
        kernels = Kernels(inward, biases, self.wo[...])
        has_capacity = spec.capacity_factor and not decoding
        if spec.kernel != "dense":
            y = Experts(spec, self.execution, decoding).on_the_mesh(x, routes, kernels)
        elif has_capacity:
            capacity = expert_capacity(spec, x.shape[1])
            y = Experts(spec, self.execution, decoding, capacity).on_the_mesh(x, routes, kernels)
        else:
            y = _every_expert(spec, self.execution, x, routes, kernels)
        if spec.expert_bias:
            _, output_weights = _weights_by_expert(spec, routes)
            y += self.execution.matmul.wide("ble,ed->bld", output_weights, self.wo_bias[...]).astype(y.dtype)
        y = checkpoint_name(y, "mlpwo")
        return self.from_latent(y) if spec.latent else y, aux


def _weights_by_expert(spec: MoeSpec, routes: Routes) -> tuple[jax.Array, jax.Array]:
    """Returns the routing weights [batch, length, experts], and the factors on the experts' outputs."""
    chosen = jax.nn.one_hot(routes.experts, spec.experts)
    weights = jnp.sum(chosen * routes.weights[..., None], axis=2)
    return weights, chosen.sum(2) if spec.weighs_input else weights


def _every_expert(spec: MoeSpec, execution: Execution, x: jax.Array, routes: Routes, kernels: Kernels) -> jax.Array:
    """The reference: every expert sees every token, and most results get weight 0."""
    weights, output_weights = (each[..., None].astype(x.dtype) for each in _weights_by_expert(spec, routes))
    projections = [execution.matmul(x, kernel.swapaxes(0, 1)) for kernel in kernels.inward]
    if spec.weighs_input:
        projections = [projection * weights for projection in projections]
    for index, bias in enumerate(kernels.biases):
        projections[index] += bias.astype(x.dtype)
    hidden = activate(projections, spec, execution) * output_weights
    axes = ("activation_batch_no_exp", "activation_length", "activation_exp", "activation_mlp")
    return execution.matmul(execution.layout.constrain(hidden, axes), kernels.down, 2)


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
        if spec.expert_scale:
            self.expert_scale = declare((spec.experts,), (None,), ONES, "vector")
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
        if spec.expert_scale:
            weights *= jnp.sum(one_hot * self.expert_scale[...], axis=-1)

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
