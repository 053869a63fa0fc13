"""Runs each token through its own routed experts alone, on the mesh."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from MaxText.errors import Refusal
from MaxText.kernels import dispatch, problems
from MaxText.kernels.collectives import all_gather_weight
from MaxText.kernels.dispatch import Operands, Slots
from MaxText.kernels.exchange import ExchangeProblem, exchange_named
from MaxText.kernels.fp8 import Fp8
from MaxText.kernels.grouped_matmul import ExpertProblem, GroupedMatmul
from MaxText.kernels.grouped_matmul.runs import groups_of_tiles
from MaxText.model.execution import Execution
from MaxText.model.layers import activate
from MaxText.model.spec import MoeSpec
from MaxText.parallel.layout import partition


class Routes(NamedTuple):
    """Each token's choices. Both are [batch, length, top_k]."""

    experts: jax.Array  # The number of experts stands for none: the token is padding, or was dropped.
    weights: jax.Array


class Kernels(NamedTuple):
    """The experts' weights, but for the last bias, which needs no dispatch."""

    inward: tuple[jax.Array, ...]  # [experts, embed, hidden] for each activation, or all of those side by side.
    biases: tuple[jax.Array, ...]  # [experts, hidden] for each of those, or none.
    down: jax.Array  # [experts, hidden, embed]


def weight_axes(execution: Execution) -> tuple[str, str | None, str]:
    """Returns the logical axes of a kernel's experts, its model width and its hidden width."""
    if not execution.experts.shard_exp_on_fsdp:
        return "exp", "embed_no_exp", "mlp"
    if execution.layout.offered("exp"):
        raise Refusal("shard_exp_on_fsdp and expert parallelism would both split the experts. Keep one.")
    return "embed_no_exp", None, "mlp"


@dataclasses.dataclass(frozen=True)
class Experts:
    """The routed experts of one layer."""

    spec: MoeSpec
    execution: Execution
    decoding: bool
    capacity: int = 0  # When positive, each expert has a buffer for this many tokens of every sequence.

    def on_the_mesh(self, x: jax.Array, routes: Routes, kernels: Kernels) -> jax.Array:
        """A device keeps its own experts and, under tensor parallelism, its own part of their hidden width."""
        layout = self.execution.layout
        by_expert, by_embed, by_hidden = layout.assign(weight_axes(self.execution), kernels.inward[0].shape)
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
                self._gathered_inward(own.inward, gathered_experts, by_embed, gathered_hidden),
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

    def _gathered_inward(self, kernels: tuple[jax.Array, ...], *axes: tuple[str, ...]) -> tuple[jax.Array, ...]:
        """A GPU joins them as it converts its shards. One matmul then reads the tokens and writes their gradient."""
        if self.execution.layout.platform != "gpu" or self.decoding or self.capacity:
            return tuple(self._gathered(kernel, *axes) for kernel in kernels)
        by_expert, by_embed, by_hidden = axes
        joined = jnp.concatenate([self._gathered(kernel, (), (), by_hidden) for kernel in kernels], axis=-1)
        return (self._gathered(joined.astype(self.execution.dtype), by_expert, by_embed),)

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
            layout = self.execution.layout
            problems.note(ExchangeProblem(experts.shape, embed, self.spec.experts, x.dtype, peers))
            exchange = exchange_named(self.execution.experts.expert_exchange, layout.platform)
            y = exchange(self._runs(experts.size, kernels), peers, layout.size(peers))(experts, operands)
        else:
            y = dispatch.in_runs(self._runs(experts.size, kernels), experts, operands)
        return y.reshape(x.shape)

    def _runs(self, rows: int, kernels: Kernels) -> "_Runs":
        execution = self.execution
        recipe = execution.matmul.quantized if isinstance(execution.matmul.quantized, Fp8) else None
        shapes = tuple(kernel.shape for kernel in (*kernels.inward, kernels.down))
        problem = ExpertProblem(dataclasses.replace(execution.matmul, quantized=None), recipe, rows, shapes)
        kernel = problem.kernel(execution.experts.grouped_matmul, execution.layout.device)
        return _Runs(self.spec, execution, GroupedMatmul(kernel, recipe), len(kernels.down))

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
        hidden = _hidden(self.spec, self.execution, projections, biases, to_experts(slots.fill_weights(weights)))
        return slots.combine(from_experts(matmul(hidden, kernels.down)))


@dataclasses.dataclass(frozen=True)
class _Runs:
    """One device's experts as `dispatch.Runs`."""

    spec: MoeSpec
    execution: Execution
    matmul: GroupedMatmul
    experts: int

    def aligned(self, sizes: jax.Array) -> jax.Array:
        return sizes + -sizes % self.matmul.kernel.alignment

    def padded_rows(self, rows: int) -> int:
        return self.matmul.kernel.padded_rows(rows, self.experts)

    def apply(self, rows: jax.Array, weights: jax.Array, sizes: jax.Array, kernels: Kernels) -> jax.Array:
        projections = [self.matmul(rows, inward, sizes) for inward in kernels.inward]
        if len(projections) < len(self.spec.activations):
            projections = jnp.split(projections[0], len(self.spec.activations), axis=-1)
        biases = [self._bias_of_rows(bias, len(rows), sizes) for bias in kernels.biases]
        hidden = _hidden(self.spec, self.execution, projections, biases, weights)
        return self.matmul(hidden, kernels.down, sizes, gathered_axis=2)

    def _bias_of_rows(self, bias: jax.Array, rows: int, sizes: jax.Array) -> jax.Array:
        """Returns each row's expert's bias. It is a product, since a gather's gradient would be a slow scatter."""
        tile = self.matmul.kernel.alignment
        experts = groups_of_tiles(rows, sizes, tile)
        by_tile = self.execution.matmul.wide("re,eh->rh", jax.nn.one_hot(experts, len(bias)), bias)
        # The gradient of an unused row may be anything, NaN included.
        by_tile = jnp.where(experts[:, None] < len(bias), by_tile, 0)
        return jnp.repeat(by_tile, tile, axis=0)


def _hidden(
    spec: MoeSpec, execution: Execution, projections: list[jax.Array], biases: list[jax.Array], weights: jax.Array
) -> jax.Array:
    """Applies the routing weights before the last matrix, so that the backward pass never needs its result."""
    if spec.weighs_input:  # The projections are linear, so this is as if the input had been weighed.
        projections = [(projection * weights).astype(projection.dtype) for projection in projections]
    for index, bias in enumerate(biases):
        projections[index] += bias.astype(projections[index].dtype)
    hidden = activate(projections, spec, execution)
    return hidden if spec.weighs_input else (hidden * weights).astype(hidden.dtype)
