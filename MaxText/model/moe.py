"""The mixture-of-experts layer."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText import console
from MaxText.errors import Refusal
from MaxText.kernels import dispatch
from MaxText.kernels.collectives import all_gather_weight
from MaxText.kernels.dispatch import Operands, Slots
from MaxText.kernels.fp8 import Fp8
from MaxText.kernels.grouped_matmul import GroupedMatmul, choose_kernel
from MaxText.model.execution import Aux, Execution
from MaxText.model.mlp import activate, mlp_inits
from MaxText.model.router import Router, Routes, expert_capacity
from MaxText.model.spec import ModelSpec, MoeSpec
from MaxText.model.weights import ZEROS, declare
from MaxText.parallel.layout import partition


class Kernels(NamedTuple):
    """The experts' weights, but for the last bias, which needs no dispatch."""

    inward: tuple[jax.Array, ...]  # [experts, embed, hidden] for each activation.
    biases: tuple[jax.Array, ...]  # [experts, hidden] for each of those, or none.
    down: jax.Array  # [experts, hidden, embed]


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
        expert_axis, embed_axis, hidden_axis = _weight_axes(execution)
        first, last = mlp_inits(spec.hidden, model)
        inward = (spec.experts, model.embed, spec.hidden), (expert_axis, embed_axis, hidden_axis)
        outward = (spec.experts, spec.hidden, model.embed), (expert_axis, hidden_axis, embed_axis)
        self.input_names = tuple(f"wi_{index}" for index in range(len(spec.activations)))
        for name in self.input_names:
            setattr(self, name, declare(*inward, first, "matrix", input_axes=(1,), batch_axes=(0,)))
        self.wo = declare(*outward, last, "matrix", input_axes=(1,), batch_axes=(0,))
        self.bias_names = tuple(f"{name}_bias" for name in self.input_names if spec.expert_bias)
        for name in self.bias_names:
            setattr(self, name, declare((spec.experts, spec.hidden), (expert_axis, hidden_axis), ZEROS, "vector"))
        if spec.expert_bias:
            self.wo_bias = declare((spec.experts, model.embed), (expert_axis, embed_axis), ZEROS, "vector")

    def __call__(self, x: jax.Array, segment_ids: jax.Array | None, decoding: bool) -> tuple[jax.Array, Aux]:
        """Takes and returns [batch, length, embed]."""
        spec = self.spec
        routes, aux = self.gate(x, segment_ids, decoding)
        inward = tuple(getattr(self, name)[...] for name in self.input_names)
        biases = tuple(getattr(self, name)[...] for name in self.bias_names)
        kernels = Kernels(inward, biases, self.wo[...])
        has_capacity = spec.capacity_factor and not decoding
        if spec.kernel != "dense":
            y = _Experts(spec, self.execution).on_the_mesh(x, routes, kernels)
        elif has_capacity:
            y = _Experts(spec, self.execution, expert_capacity(spec, x.shape[1])).on_the_mesh(x, routes, kernels)
        else:
            y = _every_expert(spec, self.execution, x, routes, kernels)
        if spec.expert_bias:
            _, output_weights = _weights_by_expert(spec, routes)
            y += self.execution.matmul.wide("ble,ed->bld", output_weights, self.wo_bias[...]).astype(y.dtype)
        return checkpoint_name(y, "mlpwo"), aux


def _weight_axes(execution: Execution) -> tuple[str, str | None, str]:
    """Returns the logical axes of a kernel's experts, its model width and its hidden width."""
    if not execution.experts.shard_exp_on_fsdp:
        return "exp", "embed_no_exp", "mlp"
    if execution.layout.offered("exp"):
        raise Refusal("shard_exp_on_fsdp and expert parallelism would both split the experts. Keep one.")
    return "embed_no_exp", None, "mlp"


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


@dataclasses.dataclass(frozen=True)
class _Experts:
    """Runs each token through its own experts alone."""

    spec: MoeSpec
    execution: Execution
    capacity: int = 0  # When positive, each expert has a buffer for this many tokens of every sequence.

    def on_the_mesh(self, x: jax.Array, routes: Routes, kernels: Kernels) -> jax.Array:
        """A device keeps its own experts and, under tensor parallelism, its own part of their hidden width."""
        layout = self.execution.layout
        by_expert, by_embed, by_hidden = layout.assign(_weight_axes(self.execution), kernels.inward[0].shape)
        peers = () if self.execution.experts.shard_exp_on_fsdp else by_expert
        batch, length = layout.assign(("activation_batch", "activation_length"), x.shape[:2])
        # Axes that would otherwise repeat the same work split the length further.
        idle = [axis for axis in by_expert + by_embed if axis not in batch + length]
        length = layout.dividing([*length, *idle], x.shape[1])
        # Devices with the same tokens each keep their part of the hidden width, and their results are added up.
        kept_hidden = tuple(axis for axis in by_hidden if axis not in batch + length)
        gathered_hidden = tuple(axis for axis in by_hidden if axis not in kept_hidden)
        gathered_experts = () if peers else by_expert

        def shard(x: jax.Array, routes: Routes, own: Kernels) -> jax.Array:
            whole = Kernels(
                tuple(self._gathered(kernel, gathered_experts, by_embed, gathered_hidden) for kernel in own.inward),
                tuple(self._gathered(bias, gathered_experts, gathered_hidden) for bias in own.biases),
                self._gathered(own.down, gathered_experts, gathered_hidden, by_embed),
            )
            return self._on_a_device(x, routes, whole, peers)[None]

        by_token = partition(batch, length)
        inward: Any = partition(by_expert, by_embed, by_hidden)
        biases: Any = partition(by_expert, by_hidden)
        outward: Any = partition(by_expert, by_hidden, by_embed)
        inputs = by_token, by_token, Kernels(inward, biases, outward)
        parts = layout.per_device(shard, inputs, partition(kept_hidden, batch, length))(x, routes, kernels)
        return parts.sum(0)

    def _gathered(self, kernel: jax.Array, *axes_by_dimension: tuple[str, ...]) -> jax.Array:
        for dimension, mesh_axes in enumerate(axes_by_dimension):
            if mesh_axes:
                kernel = all_gather_weight(kernel.astype(self.execution.dtype), mesh_axes, dimension)
        return kernel

    def _on_a_device(self, x: jax.Array, routes: Routes, kernels: Kernels, peers: tuple[str, ...]) -> jax.Array:
        sequences, length, embed = x.shape
        experts, weights = (jnp.moveaxis(choices, -1, 0).reshape(self.spec.top_k, -1) for choices in routes)
        operands = Operands(x.reshape(-1, embed), weights, kernels)
        if self.capacity:
            y = self._in_buffers(experts, operands, sequences * min(self.capacity, length), peers)
        elif peers:
            exchange = dispatch.Exchange(self._in_runs, peers, self.execution.layout.size(peers), self.spec.experts)
            y = exchange(experts, operands)
        else:
            y = self._in_runs(experts, operands)
        return y.reshape(x.shape)

    def _in_runs(self, experts: jax.Array, operands: Operands) -> jax.Array:
        """Sorts the tokens by expert, and multiplies them in runs. A choice that names no expert here adds nothing."""
        rows, weights, kernels = operands
        count = len(kernels.down)
        execution = self.execution
        name = execution.experts.grouped_matmul
        kernel = choose_kernel(
            self.spec.kernel if name == "auto" else name,
            dataclasses.replace(execution.matmul, quantized=None),
            execution.layout.device,
            experts.size,
            kernels.inward[0],
        )
        recipe = execution.matmul.quantized
        matmul = GroupedMatmul(kernel, recipe if isinstance(recipe, Fp8) else None)
        ranks, sizes = dispatch.rank_in_groups(experts, count)
        sizes += -sizes % kernel.alignment
        starts = jnp.cumsum(sizes) - sizes
        slots = Slots.of(
            dispatch.take(starts, experts) + ranks, experts < count, kernel.padded_rows(experts.size, count)
        )
        ordered = slots.fill(rows)
        projections = [matmul(ordered, inward, sizes) for inward in kernels.inward]
        expert_of_row = dispatch.take(experts.ravel(), slots.choice_in, missing=count)
        biases = [self._bias_of_rows(bias, expert_of_row) for bias in kernels.biases]
        hidden = self._hidden(projections, biases, slots.fill_weights(weights))
        return slots.combine(matmul(hidden, kernels.down, sizes))

    def _in_buffers(self, experts: jax.Array, operands: Operands, room: int, peers: tuple[str, ...]) -> jax.Array:
        """Gives every expert `room` rows, which the router has kept it within, and multiplies all in one batch."""
        rows, weights, kernels = operands
        count = self.spec.experts
        room += -room % 8
        ranks, _ = dispatch.rank_in_groups(experts, count)
        slots = Slots.of(experts * room + ranks, experts < count, count * room)
        local = len(kernels.down)

        def to_experts(buffer: jax.Array) -> jax.Array:
            """Takes [experts * room, width] to [this device's experts, peers * room, width]."""
            arrived = dispatch.all_to_all(buffer, peers) if peers else buffer
            width = buffer.shape[-1]
            return arrived.reshape(-1, local, room, width).swapaxes(0, 1).reshape(local, -1, width)

        def from_experts(outputs: jax.Array) -> jax.Array:
            width = outputs.shape[-1]
            buffer = outputs.reshape(local, -1, room, width).swapaxes(0, 1).reshape(-1, width)
            return dispatch.all_to_all(buffer, peers) if peers else buffer

        matmul = jax.vmap(self.execution.matmul)
        buffers = to_experts(slots.fill(rows))
        projections = [matmul(buffers, inward) for inward in kernels.inward]
        biases = [bias[:, None] for bias in kernels.biases]
        hidden = self._hidden(projections, biases, to_experts(slots.fill_weights(weights)))
        return slots.combine(from_experts(matmul(hidden, kernels.down)))

    def _bias_of_rows(self, bias: jax.Array, experts: jax.Array) -> jax.Array:
        """Returns each row's expert's bias. It is a product, since a gather's gradient would be a slow scatter."""
        rows = self.execution.matmul.wide("re,eh->rh", jax.nn.one_hot(experts, len(bias)), bias)
        # The gradient of an unused row may be anything, NaN included.
        return jnp.where(experts[:, None] < len(bias), rows.astype(self.execution.dtype), 0)

    def _hidden(self, projections: list[jax.Array], biases: list[jax.Array], weights: jax.Array) -> jax.Array:
        """Applies the routing weights before the last matrix, so that the backward pass never needs its result."""
        if self.spec.weighs_input:  # The projections are linear, so this is as if the input had been weighed.
            projections = [(projection * weights).astype(projection.dtype) for projection in projections]
        for index, bias in enumerate(biases):
            projections[index] += bias.astype(projections[index].dtype)
        hidden = activate(projections, self.spec, self.execution)
        return hidden if self.spec.weighs_input else (hidden * weights).astype(hidden.dtype)
