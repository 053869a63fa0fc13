"""One optimizer step and one evaluation step, as pure functions."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from MaxText.data.batch import Batch
from MaxText.kernels.dropout import subkey
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree, path_name
from MaxText.training import guards
from MaxText.training.guards import Guard
from MaxText.training.objective import Metrics, StepObjective, Sums
from MaxText.training.optimizers.qk_clip import QkClip
from MaxText.training.schedule import Rewarmup
from MaxText.training.state import TrainState, shard_like_params, shardings
from MaxText.training.trainable import Freeze
from MaxText.training.units import Units
from MaxText.training.user_objective import Teacher


class Evaluated(NamedTuple):
    """The result of an evaluation step. Those of several batches add up."""

    weight: Any
    sums: Sums


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """Maps a state and a batch to the next state and the metrics: gradients, clipping, the guard, the update."""

    model: Transformer
    objective: StepObjective
    optimizer: optax.GradientTransformation  # Of {"params": the trainable parameters}.
    schedule: optax.Schedule | None  # Multiplies the optimizer's updates. None: it has a learning rate of its own.
    guard: Guard
    freeze: Freeze = Freeze()
    teachers: Mapping[str, Teacher] = dataclasses.field(default_factory=dict)  # That the objective runs.
    accumulation: int = 1
    clip: float = 0.0  # The largest norm of the gradients. 0: any.
    grad_dtype: str = "float32"
    dropout_seed: int | None = None  # None: no dropout.
    rewarmup: Rewarmup = Rewarmup()
    qk_clip: QkClip | None = None
    ema_decay: float = 0.0  # Of the average of the trainable parameters. 0: none is kept.
    units: Units = Units()  # In which gradients are clipped and weights are updated.
    groups: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Each weight's, if there are `param_groups`.

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes, types and shardings, without values."""
        teachers = {name: teacher.model.abstract_params() for name, teacher in self.teachers.items()}
        return self._abstract_new_state.with_teachers(teachers)

    def initial_state(self, params: Tree, step: int = 0) -> TrainState:
        """Returns the state of a new run, but for any teachers. It takes over the memory of `params`."""
        return self._jitted_new_state(params, step)

    def jitted(self) -> Any:
        """Returns the step under `jit`. It takes over the memory of the state that it is given."""
        outputs = (shardings(self.abstract_state), self.model.execution.layout.sharding())

        def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
            return self(state, batch)  # The compiler names the program, and its dump, after this function.

        return jax.jit(train_step, out_shardings=outputs, donate_argnums=0)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """A batch without weight, in which the loss mask leaves out every target, only advances the step."""
        weight = self.objective.weight(batch)
        params = state.params["params"]
        trainable = self.freeze.trainable(params)
        sums, grads = self.gradients(state, batch)
        means = jax.tree.map(lambda total: total / _divisor(weight), sums)

        grads = self.units.scaled(grads)
        raw_grad_norm = _norm(grads)
        clip_factor = jnp.minimum(1, self.clip / raw_grad_norm) if self.clip else 1.0
        grads = jax.tree.map(lambda grad, param: (grad * clip_factor).astype(param.dtype), grads, trainable)
        should_apply, overflow, new_buffers = self._run_guards(state.buffers, means.objective, raw_grad_norm)

        learning_rate = self.schedule(state.step) if self.schedule else 1.0
        if self.rewarmup:
            learning_rate *= self.rewarmup.factor(state.step, state.buffers.get("rewarmup_start"))
        opt_state = self._on_device(state.opt_state)
        seen = {"params": self.units.weights(trainable)}
        updates, new_opt_state = self.optimizer.update({"params": grads}, opt_state, seen)
        updates = jax.tree.map(lambda update: learning_rate * update, self.units.scaled(updates["params"]))
        updated = self.freeze.merge(optax.apply_updates(trainable, updates), params)
        updated = self.freeze.trainable(self.objective.adjusted(params, updated, sums.counts))
        if self.qk_clip and sums.max_logits is not None:
            updated = self.qk_clip(updated, sums.max_logits)

        # The host reads a step's results one step late, so the device decides whether to keep them.
        trainable, opt_state = _select(should_apply & (weight > 0), (updated, new_opt_state), (trainable, opt_state))
        params = self.freeze.merge(trainable, params)
        old_buffers = {name: state.buffers[name] for name in new_buffers}
        buffers = state.buffers | _select(weight > 0, new_buffers, old_buffers)
        if self.ema_decay:
            ema = jax.tree.map(lambda old, new: old + (1 - self.ema_decay) * (new - old), buffers["ema"], trainable)
            buffers["ema"] = _select(should_apply & (weight > 0), ema, buffers["ema"])

        metrics = means.metrics | {
            "learning/loss": means.objective,
            "learning/total_weights": weight,
            "learning/grad_norm": raw_grad_norm * clip_factor,
            "learning/raw_grad_norm": raw_grad_norm,
            "learning/param_norm": _norm(params),
            "learning/skipped": ~(should_apply | overflow),
        }
        metrics |= self._update_sizes(updates)
        if sums.max_logits is not None:
            metrics["learning/max_logits"] = sums.max_logits.max()
        if self.schedule:
            metrics["learning/current_learning_rate"] = jnp.asarray(learning_rate)
        if self._scales_loss:
            metrics["learning/loss_scale"] = state.buffers["loss_scale"]["scale"]
        return TrainState(state.step + 1, {"params": params}, opt_state, buffers), metrics

    def gradients(self, state: TrainState, batch: Batch) -> tuple[Sums, Tree]:
        """Returns the batch's sums, and the gradient of its mean loss for each trainable parameter.

        Every micro batch is divided by the weight of the whole batch, so uneven padding changes nothing.
        """
        params = state.params["params"]
        divisor = _divisor(self.objective.weight(batch))
        dropout_key = self.dropout_key(state)
        buffers = self.objective.buffers_for(state.buffers["objective"], batch)
        scale = state.buffers["loss_scale"]["scale"] if self._scales_loss else 1.0
        grad_shardings = shardings(self.freeze.trainable(self.model.abstract_params()))

        def micro_gradients(micro_batch: Batch, index: Any) -> tuple[Sums, Tree]:
            def scaled_loss(trainable: Tree) -> tuple[jax.Array, Sums]:
                merged = self.freeze.merge(trainable, params)
                sums = self.objective(merged, buffers, micro_batch, subkey(dropout_key, index))
                return sums.objective * (scale / divisor), sums

            grads, sums = jax.grad(scaled_loss, has_aux=True)(self.freeze.trainable(params))
            if self._scales_loss:
                grads = jax.tree.map(lambda grad: grad / scale, grads)
            grads = jax.tree.map(self._in_grad_dtype, grads)
            return sums, jax.lax.with_sharding_constraint(grads, grad_shardings)

        if self.accumulation == 1:
            return micro_gradients(batch, 0)

        def accumulate(totals: Any, inputs: tuple[Batch, jax.Array]) -> tuple[Any, None]:
            sums, grads = micro_gradients(*inputs)
            return (totals[0].plus(sums), jax.tree.map(jnp.add, totals[1], grads)), None

        micro_batches = self.micro_batches(batch)
        shapes = jax.eval_shape(micro_gradients, jax.tree.map(lambda x: x[0], micro_batches), 0)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.float32), shapes)
        (sums, grads), _ = jax.lax.scan(accumulate, zeros, (micro_batches, jnp.arange(self.accumulation)))
        return sums, jax.tree.map(lambda grad, like: grad.astype(like.dtype), grads, shapes[1])

    def dropout_key(self, state: TrainState) -> jax.Array | None:
        """Returns the key of a step, into which each micro batch folds its index."""
        return None if self.dropout_seed is None else subkey(jax.random.key(self.dropout_seed), state.step)

    def micro_batches(self, batch: Batch) -> Batch:
        """Returns [accumulation, micro, length]. Rows are dealt in turn, so each stays on the device that loaded it."""
        return jax.tree.map(lambda x: x.reshape(-1, self.accumulation, *x.shape[1:]).swapaxes(0, 1), batch)

    def micro_batch_sums(self, state: TrainState, batch: Batch) -> Sums:
        """Runs the objective once, as `gradients` does but without them."""
        dropout_key = None if self.dropout_seed is None else jax.random.key(self.dropout_seed)
        buffers = self.objective.buffers_for(state.buffers["objective"], batch)
        return self.objective(state.params["params"], buffers, batch, dropout_key)

    def eval_step(self, params: Tree, buffers: Tree, batch: Batch) -> Evaluated:
        """Runs the objective without dropout. It takes those two fields of the state."""
        weight = self.objective.weight(batch)
        sums = self.objective(params["params"], buffers["objective"], batch, None)
        return Evaluated(weight, sums._replace(max_logits=None))

    def average(self, state: TrainState) -> Tree | None:
        """Returns the model's weights with their moving averages in their places, or None if none are kept."""
        if not self.ema_decay:
            return None
        params = state.params["params"]
        trainable = self.freeze.trainable(params)
        averages = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), state.buffers["ema"], trainable)
        return self.freeze.merge(averages, params)

    @property
    def _scales_loss(self) -> bool:
        return self.model.execution.dtype == jnp.float16

    def _update_sizes(self, updates: Tree) -> Metrics:
        """Returns the root mean square of each group's update."""
        by_group = collections.defaultdict(list)
        for path, update in jax.tree.leaves_with_path(updates) if self.groups else ():
            by_group[self.groups[path_name(path)]].append(update)
        return {
            f"learning/update_rms/{group}": _norm(own) / math.sqrt(sum(update.size for update in own))
            for group, own in by_group.items()
        }

    def _in_grad_dtype(self, grad: jax.Array) -> jax.Array:
        return grad.astype(self.grad_dtype) if grad.dtype == jnp.float32 else grad

    def _run_guards(self, buffers: Tree, loss: jax.Array, grad_norm: jax.Array) -> tuple[jax.Array, jax.Array, Tree]:
        """Returns whether to apply the update, whether the loss scale alone forbids it, and both guards' buffers."""
        should_apply, guard_buffers = self.guard.should_apply(buffers["guard"], loss, grad_norm)
        if not self._scales_loss:
            return should_apply, jnp.bool(False), {"guard": guard_buffers}
        overflow, scale_buffers = guards.adapt_loss_scale(buffers["loss_scale"], loss, grad_norm)
        guard_buffers = _select(overflow, buffers["guard"], guard_buffers)
        return should_apply, overflow, {"guard": guard_buffers, "loss_scale": scale_buffers}

    @functools.cached_property
    def _abstract_new_state(self) -> TrainState:
        execution = self.model.execution
        params = self.model.abstract_params()
        shapes = jax.eval_shape(self._new_state, params)
        memory_kind = "pinned_host" if execution.memory.optimizer_memory_host_offload else None
        opt_state = shard_like_params(shapes.opt_state, params, execution.layout, memory_kind)
        return shard_like_params(shapes, params, execution.layout)._replace(opt_state=opt_state)

    @functools.cached_property
    def _jitted_new_state(self) -> Any:
        return jax.jit(self._new_state, out_shardings=shardings(self._abstract_new_state), donate_argnums=0)

    def _new_state(self, params: Tree, step: Any = 0) -> TrainState:
        buffers = {"objective": self.objective.initial_buffers(params), "guard": self.guard.initial_buffers()}
        if self._scales_loss:
            buffers["loss_scale"] = guards.initial_loss_scale()
        if self.rewarmup.steps:
            buffers["rewarmup_start"] = jnp.int32(step)
        if self.ema_decay:  # In a narrower type, a small share of the difference would be rounded away.
            buffers["ema"] = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), self.freeze.trainable(params))
        opt_state = self.optimizer.init({"params": self.freeze.trainable(params)})
        return TrainState(jnp.int32(step), {"params": params}, opt_state, buffers)

    def _on_device(self, opt_state: Any) -> Any:
        if not self.model.execution.memory.optimizer_memory_host_offload:
            return opt_state
        places = jax.tree.map(lambda leaf: leaf.sharding.with_memory_kind("device"), self.abstract_state.opt_state)
        return jax.device_put(opt_state, places)


def _divisor(weight: jax.Array) -> jax.Array:
    return jnp.where(weight > 0, weight, 1)


def _norm(tree: Any) -> jax.Array:
    return jnp.sqrt(sum(jnp.square(leaf.astype(jnp.float32)).sum() for leaf in jax.tree.leaves(tree)))


def _select(condition: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda new, old: jnp.where(condition, new, old).astype(old.dtype), new, old)
