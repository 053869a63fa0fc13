"""Runs a group's layers as a pipeline over the `stage` axis.

All stages run at once, as one `vmap`; in each turn a stage works on one microbatch and hands it to the next. With
repeats, a microbatch goes round again: trip j through stage s is the (j * stages + s)-th run of layers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from MaxText.errors import Refusal
from MaxText.kernels.dropout import subkey
from MaxText.model.execution import RESIDUAL, Aux, Context, Execution
from MaxText.model.remat import rematerialized
from MaxText.model.weights import Tree
from MaxText.pyconfig.sections.cluster import PipelineKeys

Layer = Callable[[Tree, jax.Array, Context], tuple[jax.Array, list[Aux]]]
_IDLE = -1


def place_layers(keys: PipelineKeys, stages: int, layers: int) -> np.ndarray:
    """[stages, repeats, slots]: the layer that each slot runs, or -1 where a short stage idles."""
    ends = {0: keys.num_layers_in_first_pipeline_stage, stages - 1: keys.num_layers_in_last_pipeline_stage}
    fixed = {stage: count for stage, count in ends.items() if count != -1}
    free, left = stages - len(fixed), layers - sum(fixed.values())
    counts = [fixed.get(stage, left // max(free, 1)) for stage in range(stages)]
    slots = keys.num_layers_per_pipeline_stage
    repeats = max(counts) // slots if keys.num_pipeline_repeats == -1 else keys.num_pipeline_repeats
    if left < 0 or sum(counts) != layers or max(counts) != repeats * slots:
        raise Refusal(
            f"{layers} layers do not fill {stages} pipeline stages: they would hold {counts}, and the fullest should "
            f"hold num_pipeline_repeats={repeats} x num_layers_per_pipeline_stage={slots}.\nChange those, or shorten "
            "an end with num_layers_in_first_pipeline_stage or num_layers_in_last_pipeline_stage."
        )
    per_trip = np.array([[(count + trip) // repeats for count in counts] for trip in range(repeats)])
    filled = np.arange(slots) < per_trip[..., None]
    return np.where(filled, filled.cumsum().reshape(filled.shape) - 1, _IDLE).swapaxes(0, 1)


def count_microbatches(keys: PipelineKeys, stages: int) -> int:
    fewest = stages * (1 + keys.pipeline_delay_activation_forwarding)
    count = fewest if keys.num_pipeline_microbatches == -1 else keys.num_pipeline_microbatches
    if count < fewest or count % stages:
        raise Refusal(f"num_pipeline_microbatches={count} should be a multiple of {stages}, and at least {fewest}.")
    return count


@dataclasses.dataclass(frozen=True)
class Pipeline:
    layer: Layer
    weights: Tree  # The `WeightSpec` of each stacked parameter.
    execution: Execution
    places: np.ndarray
    microbatches: int

    def __call__(self, layers: Tree, x: jax.Array, context: Context) -> tuple[jax.Array, list[Aux]]:
        """Takes parameters with the layer axis first. Returns the extras in that order too."""
        keys, count = self.execution.pipeline, self.microbatches
        stages, repeats, _ = self.places.shape
        lag = 1 + keys.pipeline_delay_activation_forwarding
        stage, weights = jnp.arange(stages), jax.tree.map(self._arrange, layers, self.weights)
        marks = jax.tree.map(self._cut, context._replace(dropout_key=None))

        def work(weights: Tree, x: jax.Array, trip: jax.Array, micro: jax.Array) -> tuple[jax.Array, list[Aux]]:
            def one_stage(weights: Tree, places: jax.Array, x: jax.Array, trip: jax.Array, micro: jax.Array) -> Any:
                own = jax.tree.map(lambda mark: mark[micro], marks)
                slots = jax.tree.map(lambda stacked: _pick(stacked, trip), (weights, places))
                return self._run_slots(slots, x, own._replace(dropout_key=subkey(context.dropout_key, micro)))

            return jax.vmap(one_stage, spmd_axis_name="stage")(weights, jnp.asarray(self.places), x, trip, micro)

        if keys.set_remat_policy_on_pipeline_iterations:
            work = rematerialized(work, self.execution.memory, in_loop=keys.scan_pipeline_iterations)

        # Each stage has a queue, so that no turn broadcasts; only the first stage's is read. It starts with the
        # inputs, holds microbatches between trips, and ends with the outputs.
        def turn(carry: Any, now: Any) -> Any:
            queue, arrived, unsent = carry
            job = now - lag * stage
            busy, (trip, micro) = (job >= 0) & (job < count * repeats), divmod(job.clip(0, count * repeats - 1), count)
            inputs = jnp.where((stage == 0)[:, None, None, None], queue[:, now % count], arrived)
            outputs, aux = work(weights, self._constrain(inputs), trip, micro)
            arrived = self._constrain(jnp.roll(outputs if unsent is None else unsent, 1, axis=0))
            finished = now + 1 - lag * stages
            slot = finished % count
            queue = lax.dynamic_update_index_in_dim(queue, jnp.where(finished >= 0, arrived, queue[:, slot]), slot, 1)
            counted = busy[:, None] & (trip[:, None] == jnp.arange(repeats))
            return (self._constrain(queue), arrived, None if unsent is None else outputs), (counted, aux)

        micros = self._cut(x)
        empty = self._constrain(jnp.zeros((stages, *micros.shape[1:]), x.dtype))
        start = self._constrain(jnp.broadcast_to(micros, (stages, *micros.shape))), empty, empty if lag > 1 else None
        turns = jnp.arange(count * repeats + lag * stages - 1)
        (queue, _, _), (counted, aux) = lax.scan(turn, start, turns, unroll=not keys.scan_pipeline_iterations)
        y = queue[0].swapaxes(0, 1).reshape(-1, *x.shape[1:])[: len(x)]
        by_layer = [{name: self._by_layer(name, counted, value) for name, value in block.items()} for block in aux]
        return self.execution.layout.constrain(y, RESIDUAL), by_layer

    def _run_slots(self, slots: tuple[Tree, jax.Array], x: jax.Array, context: Context) -> tuple[jax.Array, list[Aux]]:
        memory = self.execution.memory

        def slot(x: jax.Array, inputs: tuple[Tree, jax.Array]) -> tuple[jax.Array, list[Aux]]:
            weights, index = inputs
            y, aux = self.layer(weights, x, context._replace(dropout_key=subkey(context.dropout_key, index.clip(0))))
            return jnp.where(index == _IDLE, x, y) if (self.places == _IDLE).any() else y, aux

        if self.execution.pipeline.set_remat_policy_on_layers_per_stage:
            slot = rematerialized(slot, memory, in_loop=bool(memory.scan_layers))
        return lax.scan(slot, x, slots, unroll=not memory.scan_layers)

    def _arrange(self, stacked: jax.Array, weight: Any) -> jax.Array:
        """[layers, ...] to [stages, repeats, slots, ...]."""
        stages, repeats, slots = self.places.shape
        if (self.places == _IDLE).any():
            arranged = stacked[self.places.clip(0)]
        else:
            arranged = stacked.reshape(repeats, stages, slots, *stacked.shape[1:]).swapaxes(0, 1)
        gathered = ("fsdp", "fsdp_transpose") if self.execution.pipeline.pipeline_fsdp_ag_once else ()
        return self.execution.layout.constrain(arranged, ("layers", None, None, *weight.axes), gathered)

    def _cut(self, x: jax.Array) -> jax.Array:
        """[rows, ...] to [microbatches, rows, ...]. Rows are dealt in turn, so each stays on its device."""
        x = jnp.pad(x, [(0, -len(x) % self.microbatches)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, self.microbatches, *x.shape[1:]).swapaxes(0, 1)

    def _constrain(self, x: jax.Array) -> jax.Array:
        return self.execution.layout.constrain(x, ("activation_stage", *[None] * (x.ndim - 4), *RESIDUAL))

    def _by_layer(self, name: str, counted: jax.Array, values: jax.Array) -> jax.Array:
        """From [turns, stages, slots, ...] to [layers, ...]. Activation statistics are means; the rest are sums."""
        totals = jnp.einsum("tsr,tsk...->srk...", counted.astype(values.dtype), values, precision="highest")
        order = np.argsort(self.places, axis=None)[(self.places == _IDLE).sum() :]
        totals = totals.reshape(-1, *values.shape[3:])[order]
        return totals / self.microbatches if name.startswith("activ_") else totals


def _pick(stacked: jax.Array, index: jax.Array) -> jax.Array:
    """A select, since under `vmap` an index becomes a gather, whose gradient is a slow scatter."""
    return stacked[0] if len(stacked) == 1 else lax.select_n(index, *stacked)
