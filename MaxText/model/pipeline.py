"""Runs a group's layers as a pipeline over the `stage` axis.

All stages run at once, as one `vmap`. In each *tick*, a stage works on one microbatch and hands it to the next stage.
With repeats, a microbatch goes round again: in *round* r, stage s runs the (r * stages + s)-th stretch of layers.
A stage has one *slot* for each layer of such a stretch.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from MaxText.errors import Refusal
from MaxText.model.execution import MAX_LOGITS, RESIDUAL, Aux, Context, Execution, is_mean
from MaxText.model.remat import rematerialized
from MaxText.model.weights import Tree, WeightSpec
from MaxText.pyconfig.sections.cluster import PipelineKeys

Layer = Callable[[Tree, jax.Array, Context, Any], tuple[jax.Array, list[Aux]]]  # The last is its number.
_IDLE = -1


def place_layers(keys: PipelineKeys, stages: int, layers: int) -> np.ndarray:
    """Returns [stages, rounds, slots]: the layer that each slot runs, or -1 where a short stage idles."""
    ends = {0: keys.num_layers_in_first_pipeline_stage, stages - 1: keys.num_layers_in_last_pipeline_stage}
    fixed = {stage: count for stage, count in ends.items() if count != -1}
    other_stages = stages - len(fixed)
    other_layers = layers - sum(fixed.values())
    counts = [fixed.get(stage, other_layers // max(other_stages, 1)) for stage in range(stages)]
    slots = keys.num_layers_per_pipeline_stage
    rounds = max(counts) // slots if keys.num_pipeline_repeats == -1 else keys.num_pipeline_repeats
    if other_layers < 0 or sum(counts) != layers or max(counts) != rounds * slots:
        raise Refusal(
            f"{layers} layers do not fill {stages} pipeline stages: they would hold {counts}, and the fullest should "
            f"hold num_pipeline_repeats={rounds} x num_layers_per_pipeline_stage={slots}.\nChange those, or shorten "
            "an end with num_layers_in_first_pipeline_stage or num_layers_in_last_pipeline_stage."
        )
    per_round = np.array([[(count + index) // rounds for count in counts] for index in range(rounds)])
    filled = np.arange(slots) < per_round[..., None]  # [rounds, stages, slots], which is the order of the layers.
    layer_numbers = filled.cumsum().reshape(filled.shape) - 1
    return np.where(filled, layer_numbers, _IDLE).swapaxes(0, 1)


def count_microbatches(keys: PipelineKeys, stages: int) -> int:
    """Returns how many pieces a batch is cut into. Refuses fewer than fill the pipeline."""
    fewest = stages * _ticks_per_hop(keys)
    count = fewest if keys.num_pipeline_microbatches == -1 else keys.num_pipeline_microbatches
    if count < fewest or count % stages:
        raise Refusal(f"num_pipeline_microbatches={count} should be a multiple of {stages}, and at least {fewest}.")
    return count


def _ticks_per_hop(keys: PipelineKeys) -> int:
    """A delayed hand-over takes a tick of its own, during which the stage computes."""
    return 2 if keys.pipeline_delay_activation_forwarding else 1


class _Buffers(NamedTuple):
    """The activations between two ticks."""

    # [stages, microbatches, batch, length, embed]. It starts with the inputs, holds microbatches between rounds, and
    # ends with the outputs. Only the first stage's is read; each has one so that no tick broadcasts.
    queue: jax.Array
    arrived: jax.Array  # [stages, batch, length, embed]: what each stage has received from the one before.
    unsent: jax.Array | None  # The same shape: the last tick's outputs, if forwarding is delayed.


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The schedule that runs `layer` for each layer of a group, on the stages that `places` gives."""

    layer: Layer
    weights: Tree  # The `WeightSpec` of each stacked parameter.
    execution: Execution
    places: np.ndarray  # From `place_layers`.
    microbatches: int

    def __call__(self, layers: Tree, x: jax.Array, context: Context) -> tuple[jax.Array, list[Aux]]:
        """Maps [batch, length, embed] to the same shape. The parameters and the aux have their layer axis first."""
        keys = self.execution.pipeline
        count = self.microbatches
        stages, rounds, _ = self.places.shape
        hop = _ticks_per_hop(keys)
        stage_index = jnp.arange(stages)
        weights = jax.tree.map(self._by_stage, layers, self.weights)
        run_stages = self._stage_runner(context)

        def tick(buffers: _Buffers, now: jax.Array) -> tuple[_Buffers, Any]:
            task = now - hop * stage_index  # [stages]. Tasks count through the microbatches of each round.
            busy = (task >= 0) & (task < count * rounds)
            round_index, microbatch = divmod(task.clip(0, count * rounds - 1), count)
            is_first = (stage_index == 0)[:, None, None, None]
            inputs = jnp.where(is_first, buffers.queue[:, now % count], buffers.arrived)
            outputs, aux = run_stages(weights, self._constrain(inputs), round_index, microbatch)

            sent = outputs if buffers.unsent is None else buffers.unsent
            arrived = self._constrain(jnp.roll(sent, 1, axis=0))
            finished_task = now + 1 - hop * stages  # The one that has come from the last stage back to the first.
            place = finished_task % count
            queued = jnp.where(finished_task >= 0, arrived, buffers.queue[:, place])
            queue = lax.dynamic_update_index_in_dim(buffers.queue, queued, place, 1)
            counted = busy[:, None] & (round_index[:, None] == jnp.arange(rounds))  # [stages, rounds]
            unsent = None if buffers.unsent is None else outputs
            return _Buffers(self._constrain(queue), arrived, unsent), (counted, aux)

        microbatches = self._cut(x)
        empty = self._constrain(jnp.zeros((stages, *microbatches.shape[1:]), x.dtype))
        queue = self._constrain(jnp.broadcast_to(microbatches, (stages, *microbatches.shape)))
        start = _Buffers(queue, arrived=empty, unsent=empty if hop > 1 else None)
        ticks = jnp.arange(count * rounds + hop * stages - 1)
        end, (counted, aux_by_block) = lax.scan(tick, start, ticks, unroll=not keys.scan_pipeline_iterations)

        y = end.queue[0].swapaxes(0, 1).reshape(-1, *x.shape[1:])[: len(x)]
        by_layer = [{name: self._by_layer(name, counted, aux[name]) for name in aux} for aux in aux_by_block]
        return self.execution.layout.constrain(y, RESIDUAL), by_layer

    def _stage_runner(self, context: Context) -> Callable[..., tuple[jax.Array, list[Aux]]]:
        """Returns the work of one tick. Each of its arguments and results has the stages as its first axis."""
        keys = self.execution.pipeline
        contexts = jax.tree.map(self._cut, context._replace(dropout_key=None))

        def one_stage(weights: Tree, places: jax.Array, x: jax.Array, round_index: Any, microbatch: Any) -> Any:
            own = jax.tree.map(lambda values: values[microbatch], contexts)._replace(dropout_key=context.dropout_key)
            slots = jax.tree.map(lambda by_round: _pick(by_round, round_index), (weights, places))
            return self._run_slots(slots, x, own.folded(microbatch))

        def work(weights: Tree, x: jax.Array, round_index: jax.Array, microbatch: jax.Array) -> Any:
            every_stage = jax.vmap(one_stage, spmd_axis_name="stage")
            return every_stage(weights, jnp.asarray(self.places), x, round_index, microbatch)

        if keys.set_remat_policy_on_pipeline_iterations:
            return rematerialized(work, self.execution.memory, in_loop=keys.scan_pipeline_iterations)
        return work

    def _run_slots(self, slots: tuple[Tree, jax.Array], x: jax.Array, context: Context) -> tuple[jax.Array, list[Aux]]:
        """Runs one stage's layers of one round. `slots` has their weights and their numbers."""
        memory = self.execution.memory

        def slot(x: jax.Array, inputs: tuple[Tree, jax.Array]) -> tuple[jax.Array, list[Aux]]:
            weights, number = inputs
            y, aux = self.layer(weights, x, context.folded(number.clip(0)), number.clip(0))
            if self._idle_slots:
                y = jnp.where(number == _IDLE, x, y)
            return y, aux

        if self.execution.pipeline.set_remat_policy_on_layers_per_stage:
            slot = rematerialized(slot, memory, in_loop=bool(memory.scan_layers))
        return lax.scan(slot, x, slots, unroll=not memory.scan_layers)

    @property
    def _idle_slots(self) -> int:
        return int(np.count_nonzero(self.places == _IDLE))

    def _by_stage(self, stacked: jax.Array, weight: WeightSpec) -> jax.Array:
        """Maps [layers, ...] to [stages, rounds, slots, ...]."""
        stages, rounds, slots = self.places.shape
        if self._idle_slots:
            arranged = stacked[self.places.clip(0)]
        else:
            arranged = stacked.reshape(rounds, stages, slots, *stacked.shape[1:]).swapaxes(0, 1)
        gathered = ("fsdp", "fsdp_transpose") if self.execution.pipeline.pipeline_fsdp_ag_once else ()
        return self.execution.layout.constrain(arranged, ("layers", None, None, *weight.axes), gathered)

    def _cut(self, x: jax.Array) -> jax.Array:
        """Maps [batch, ...] to [microbatches, batch, ...]. Sequences are dealt in turn, so each stays on its device."""
        x = jnp.pad(x, [(0, -len(x) % self.microbatches)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, self.microbatches, *x.shape[1:]).swapaxes(0, 1)

    def _constrain(self, x: jax.Array) -> jax.Array:
        return self.execution.layout.constrain(x, ("activation_stage", *[None] * (x.ndim - 4), *RESIDUAL))

    def _by_layer(self, name: str, counted: jax.Array, values: jax.Array) -> jax.Array:
        """Maps an aux [ticks, stages, slots, ...] to [layers, ...], over the ticks in which each layer had work."""
        if name == MAX_LOGITS:
            totals = jnp.where(counted[..., None, None], values[:, :, None], 0).max(0)
        else:
            totals = jnp.einsum("tsr,tsk...->srk...", counted.astype(values.dtype), values, precision="highest")
        layer_order = np.argsort(self.places, axis=None)[self._idle_slots :]
        totals = totals.reshape(-1, *values.shape[3:])[layer_order]
        return totals / self.microbatches if is_mean(name) else totals


def _pick(stacked: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `stacked[index]` by a select. Under `vmap` an index is a gather, whose gradient is a slow scatter."""
    return stacked[0] if len(stacked) == 1 else lax.select_n(index, *stacked)
