"""One optimizer step and one evaluation step, as pure functions."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from MaxText.data.batch import Batch
from MaxText.kernels.dropout import subkey
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.training import loss_scale
from MaxText.training.guards import Guard
from MaxText.training.objective import Objective, Sums
from MaxText.training.state import TrainState, placed_like, shardings

Metrics = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class TrainStep:
    model: Transformer
    objective: Objective
    optimizer: optax.GradientTransformation
    schedule: optax.Schedule
    guard: Guard
    accumulation: int = 1
    clip: float = 0.0
    dropout_seed: int | None = None  # None: no dropout.

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """Shapes, types and shardings, without values."""
        params, execution = self.model.abstract_params(), self.model.execution
        shapes, replicated = jax.eval_shape(self._fresh, params), execution.layout.sharding()
        kind = "pinned_host" if execution.memory.optimizer_memory_host_offload else None
        state = placed_like(shapes, params, replicated)
        return state._replace(opt_state=placed_like(shapes.opt_state, params, replicated, kind))

    def initial_state(self, params: Tree, step: int = 0) -> TrainState:
        """Takes over the memory of `params`."""
        return jax.jit(self._fresh, out_shardings=shardings(self.abstract_state), donate_argnums=0)(params, step)

    def jitted(self) -> Any:
        outputs = shardings(self.abstract_state), self.model.execution.layout.sharding()

        def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
            return self(state, batch)  # The compiler names the program, and its dump, after this function.

        return jax.jit(train_step, out_shardings=outputs, donate_argnums=0)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """A batch without weight, which marks the end of the data, changes nothing."""
        weight = self.objective.weight(batch)
        sums, grads = self.gradients(state, batch)
        means = jax.tree.map(lambda total: total / _divisor(weight), sums)
        raw_norm = _norm(grads)
        shrink = jnp.minimum(1, self.clip / raw_norm) if self.clip else 1.0
        grads = jax.tree.map(lambda grad: (grad * shrink).astype(grad.dtype), grads)
        sound, guard_buffers = self.guard.should_apply(state.buffers["guard"], means.objective, raw_norm)

        overflow, scaling = jnp.bool(False), {}
        if self._scaled:
            overflow, scaling["loss_scale"] = loss_scale.adapt(state.buffers["loss_scale"], means.objective, raw_norm)
            guard_buffers = _select(overflow, state.buffers["guard"], guard_buffers)
            means.metrics["learning/loss_scale"] = state.buffers["loss_scale"]["scale"]

        rate, opt_state = self.schedule(state.step), self._on_device(state.opt_state)
        updates, next_opt_state = self.optimizer.update({"params": grads}, opt_state, state.params)
        params = optax.apply_updates(state.params, jax.tree.map(lambda update: rate * update, updates))
        params = {"params": self.objective.adjusted(state.params["params"], params["params"], sums.counts)}
        params, opt_state = _select(sound & (weight > 0), (params, next_opt_state), (state.params, opt_state))
        changed = {"guard": guard_buffers} | scaling
        buffers = state.buffers | _select(weight > 0, changed, {name: state.buffers[name] for name in changed})
        metrics = means.metrics | {
            "learning/loss": means.objective,
            "learning/total_weights": weight,
            "learning/grad_norm": raw_norm * shrink,
            "learning/raw_grad_norm": raw_norm,
            "learning/param_norm": _norm(params),
            "learning/current_learning_rate": rate,
            "learning/skipped": ~(sound | overflow),
        }
        return TrainState(state.step + (weight > 0), params, opt_state, buffers), metrics

    def gradients(self, state: TrainState, batch: Batch) -> tuple[Sums, Tree]:
        """The batch's sums, and the gradient of its mean. A micro batch counts by its weight."""
        params, divisor = state.params["params"], _divisor(self.objective.weight(batch))
        key = None if self.dropout_seed is None else subkey(jax.random.key(self.dropout_seed), state.step)
        buffers = self.objective.buffers_for(state.buffers["objective"], batch)
        scale = state.buffers["loss_scale"]["scale"] if self._scaled else 1.0

        def micro(batch: Batch, index: Any) -> tuple[Sums, Tree]:
            def share(params: Tree) -> tuple[jax.Array, Sums]:
                sums = self.objective(params, buffers, batch, subkey(key, index))
                return sums.objective * (scale / divisor), sums

            grads, sums = jax.grad(share, has_aux=True)(params)
            grads = jax.tree.map(lambda grad: grad / scale, grads) if self._scaled else grads
            return sums, jax.lax.with_sharding_constraint(grads, shardings(self.model.abstract_params()))

        if self.accumulation == 1:
            return micro(batch, 0)

        def add(totals: Any, inputs: tuple[Batch, jax.Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, totals, micro(*inputs)), None

        # Rows are dealt in turn, so each stays on the device that loaded it.
        micros = jax.tree.map(lambda x: x.reshape(-1, self.accumulation, *x.shape[1:]).swapaxes(0, 1), batch)
        shapes = jax.eval_shape(micro, jax.tree.map(lambda x: x[0], micros), 0)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.float32), shapes)
        sums, grads = jax.lax.scan(add, zeros, (micros, jnp.arange(self.accumulation)))[0]
        return sums, jax.tree.map(lambda grad, param: grad.astype(param.dtype), grads, params)

    def eval_step(self, params: Tree, buffers: Tree, batch: Batch) -> tuple[jax.Array, Sums]:
        return self.objective.weight(batch), self.objective(params["params"], buffers["objective"], batch, None)

    @property
    def _scaled(self) -> bool:
        return self.model.execution.dtype == jnp.float16

    def _fresh(self, params: Tree, step: Any = 0) -> TrainState:
        buffers = {"objective": self.objective.initial_buffers(params), "guard": self.guard.initial_buffers()}
        if self._scaled:
            buffers["loss_scale"] = loss_scale.initial()
        return TrainState(jnp.int32(step), {"params": params}, self.optimizer.init({"params": params}), buffers)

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
