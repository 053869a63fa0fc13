"""The mixture-of-experts layer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText import console
from MaxText.kernels import dispatch
from MaxText.kernels.collectives import all_gather_weight
from MaxText.kernels.grouped_matmul import GroupedMatmul
from MaxText.model.execution import Aux, Execution
from MaxText.model.mlp import activate, mlp_inits
from MaxText.model.router import Router, Routes
from MaxText.model.spec import ModelSpec, MoeSpec
from MaxText.model.weights import declare
from MaxText.parallel.layout import partition

_INPUT_AXES = ("exp", "embed_no_exp", "mlp")


class Moe(nnx.Module):
    def __init__(self, spec: MoeSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec, self.execution = spec, execution
        if execution.matmul.quantized and spec.kernel != "dense":
            console.warn_once(f"quantization does not reach the routed experts, which multiply in {execution.dtype}.")
        self.gate = Router(spec, model, execution)
        matrices = functools.partial(declare, role="matrix", input_axes=(1,), batch_axes=(0,))
        first, last = mlp_inits(spec.hidden, model)
        self.wi_0, self.wi_1 = (
            matrices((spec.experts, model.embed, spec.hidden), _INPUT_AXES, first) for _ in range(2)
        )
        self.wo = matrices((spec.experts, spec.hidden, model.embed), ("exp", "mlp", "embed_no_exp"), last)

    def __call__(self, x: jax.Array, segment_ids: jax.Array | None, decoding: bool) -> tuple[jax.Array, Aux]:
        routes, aux = self.gate(x, segment_ids, decoding)
        apply = _every_expert if self.spec.kernel == "dense" else _chosen_experts
        y = apply(self.spec, self.execution, x, routes, (self.wi_0[...], self.wi_1[...], self.wo[...]))
        return checkpoint_name(y, "mlpwo"), aux


def _every_expert(spec: MoeSpec, execution: Execution, x: jax.Array, routes: Routes, kernels: Any) -> jax.Array:
    """The reference: every expert sees every token, and most results get weight 0."""
    *inputs, output = kernels
    weights = jnp.sum(jax.nn.one_hot(routes.experts, spec.experts) * routes.weights[..., None], axis=2)
    projections = [execution.matmul(x, kernel.swapaxes(0, 1)) for kernel in inputs]
    hidden = activate(projections, (spec.activation, "linear"), execution) * weights[..., None].astype(x.dtype)
    axes = ("activation_batch_no_exp", "activation_length", "activation_exp", "activation_mlp")
    return execution.matmul(execution.layout.constrain(hidden, axes), output, 2)


def _chosen_experts(spec: MoeSpec, execution: Execution, x: jax.Array, routes: Routes, kernels: Any) -> jax.Array:
    """A device keeps its own experts and, under tensor parallelism, its own part of their hidden width."""
    layout = execution.layout
    peers, embed, hidden = layout.assign(_INPUT_AXES, kernels[0].shape)
    batch, length = layout.assign(("activation_batch", "activation_length"), x.shape[:2])
    # Axes that would otherwise repeat the same work split the length further.
    length = layout.dividing([*length, *(axis for axis in peers + embed if axis not in batch + length)], x.shape[1])
    gathered = tuple(axis for axis in hidden if axis in batch + length)
    partial = tuple(axis for axis in hidden if axis not in gathered)

    def whole(kernel: jax.Array, *axes_by_dimension: tuple[str, ...]) -> jax.Array:
        for dimension, axes in enumerate(axes_by_dimension, 1):
            if axes:
                kernel = all_gather_weight(kernel.astype(execution.dtype), axes, dimension)
        return kernel

    def shard(x: jax.Array, routes: Routes, kernels: Any) -> jax.Array:
        kernels = (
            whole(kernels[0], embed, gathered),
            whole(kernels[1], embed, gathered),
            whole(kernels[2], gathered, embed),
        )
        rows, experts, weights = (part.reshape(-1, part.shape[-1]) for part in (x, *routes))
        local = functools.partial(_local_experts, spec, execution)
        if peers:
            exchange = dispatch.Exchange(local, peers, layout.size(peers), spec.experts)
            return exchange(rows, experts, weights, kernels).reshape(1, *x.shape)
        return dispatch.weighted_sum(local(rows, experts, kernels), weights).reshape(1, *x.shape)

    by_token, by_input = partition(batch, length), partition(peers, embed, hidden)
    inputs = by_token, by_token, (by_input, by_input, partition(peers, hidden, embed))
    return layout.per_device(shard, inputs, partition(partial, batch, length))(x, routes, kernels).sum(0)


def _local_experts(spec: MoeSpec, execution: Execution, rows: jax.Array, experts: jax.Array, kernels: Any) -> jax.Array:
    """The output [rows, choices, embed] of each chosen expert; zeros where `experts` names none of these."""
    *inputs, output = kernels
    matmul = GroupedMatmul(execution.matmul, spec.kernel == "megablox" and execution.layout.platform == "tpu")
    ranks, sizes = dispatch.rank_in_groups(experts, len(output))
    slots = dispatch.Slots.of(
        dispatch.take(jnp.cumsum(sizes) - sizes, experts) + ranks,
        experts < len(output),
        matmul.padded_rows(experts.size, len(output)),
    )
    ordered = slots.fill(rows)
    hidden = activate([matmul(ordered, kernel, sizes) for kernel in inputs], (spec.activation, "linear"), execution)
    return slots.read(matmul(hidden, output, sizes))
