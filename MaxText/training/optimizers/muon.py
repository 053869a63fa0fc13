"""Muon: Nesterov momentum whose update is orthogonalised, for each layer's and each expert's matrix by itself."""

import collections
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from MaxText.kernels.orthogonalize import orthogonalize
from MaxText.model.weights import WeightSpec, path_name
from MaxText.pyconfig.sections.optimizer import OptimizerKeys
from MaxText.training.optimizers import Optimizer, Settings, Setup, descend
from MaxText.training.optimizers.adam import adam


def _build(setup: Setup) -> optax.GradientTransformation:
    """Returns Muon for the blocks' matrices, and AdamW for all other weights."""
    labels = jax.tree.map(lambda weight: "muon" if _is_orthogonalized(setup.keys, weight) else "adam", setup.weights)
    return optax.chain(optax.partition({"muon": _muon(setup), "adam": adam(setup)}, labels), descend(setup))


def _settings(keys: OptimizerKeys, weight: WeightSpec) -> Settings | None:
    if not _is_orthogonalized(keys, weight):
        return None
    decay = keys.adam_weight_decay if keys.muon_weight_decay is None else keys.muon_weight_decay
    return Settings(decay, b1=keys.muon_beta, b2=None)


OPTIMIZERS = {"muon": Optimizer(_build, settings=_settings)}


def _is_orthogonalized(keys: OptimizerKeys, weight: WeightSpec) -> bool:
    return weight.role == "matrix" and bool(weight.input_axes) and (weight.layers > 0 or keys.muon_include_mtp)


@dataclasses.dataclass(frozen=True)
class _Matrices:
    """How one stored weight is seen as [count, shorter side, longer side]."""

    weight: WeightSpec

    @property
    def inputs(self) -> int:
        return math.prod(self.weight.stored_shape[axis] for axis in self.weight.stored_input_axes)

    @property
    def outputs(self) -> int:
        return math.prod(self.weight.stored_shape[axis] for axis in self.weight.stored_output_axes)

    @property
    def sides(self) -> tuple[int, int]:
        return min(self.inputs, self.outputs), max(self.inputs, self.outputs)

    def stack(self, array: jax.Array) -> jax.Array:
        return array.transpose(self._order).reshape(-1, *self.sides)

    def unstack(self, matrices: jax.Array) -> jax.Array:
        order = self._order
        shaped = matrices.reshape([self.weight.stored_shape[axis] for axis in order])
        return shaped.transpose([order.index(axis) for axis in range(len(order))])

    @property
    def _order(self) -> list[int]:
        """Of a square matrix, the model's width comes first: that is the axis which FSDP has split already."""
        weight = self.weight
        first, second = weight.stored_input_axes, weight.stored_output_axes
        writes_residual = any(weight.stored_axes[axis] == "embed" for axis in second)
        if self.inputs > self.outputs or (self.inputs == self.outputs and writes_residual):
            first, second = second, first
        return [*(axis for axis in range(len(weight.stored_shape)) if axis not in first + second), *first, *second]


def _muon(setup: Setup) -> optax.GradientTransformation:
    keys, specs, settings, execution = setup
    weights = {path_name(path): weight for path, weight in jax.tree.leaves_with_path(specs)}
    # The iteration corrects its own rounding. float16 would lose the small entries of a normalised matrix, though.
    dtype = execution.dtype if execution.dtype == jnp.bfloat16 else jnp.dtype(jnp.float32)
    matmul = dataclasses.replace(execution.matmul, dtype=dtype, quantized=None)
    views = {name: _Matrices(weight) for name, weight in weights.items()}

    def scale(view: _Matrices) -> float:
        if keys.muon_consistent_rms is None:
            return math.sqrt(max(1, view.outputs / view.inputs))
        return keys.muon_consistent_rms * math.sqrt(view.sides[1])

    def orthogonalized(directions: dict[str, jax.Array], coefficients: jax.Array) -> dict[str, jax.Array]:
        """On a mesh, all matrices of one shape go together, so that there are enough for every device."""
        batches = collections.defaultdict(list)
        for name in directions:
            batches[views[name].sides if execution.layout.mesh.size > 1 else name].append(name)
        updates = {}
        for names in batches.values():
            stacks = [views[name].stack(directions[name]) for name in names]
            done = orthogonalize(jnp.concatenate(stacks), coefficients, matmul, execution.layout)
            for name, own in zip(names, jax.lax.split(done, [len(stack) for stack in stacks]), strict=True):
                update = views[name].unstack(own).astype(directions[name].dtype) * scale(views[name])
                updates[name] = execution.layout.constrain(update, weights[name].stored_axes)
        return updates

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = state.count + 1
        paths, structure = jax.tree.flatten_with_path(grads)
        momenta = []
        directions = {}
        for (path, grad), old in zip(paths, jax.tree.leaves(state.mu), strict=True):
            beta = settings[path_name(path)].b1
            momentum = beta * old + (1 - beta) * grad
            ahead = beta * momentum / (1 - beta ** (count + 1)) + (1 - beta) * grad / (1 - beta**count)
            directions[path_name(path)] = ahead.astype(grad.dtype)
            momenta.append(momentum.astype(old.dtype))
        updates = orthogonalized(directions, state.ns_coeffs)
        new_state = state._replace(count=count, mu=jax.tree.unflatten(structure, momenta))
        return jax.tree.unflatten(structure, [updates[name] for name in directions]), new_state

    # Checkpoints hold the state in the form that Optax's Muon gives it.
    stored = optax.contrib.scale_by_muon(mu_dtype=keys.mu_dtype or None)
    return optax.chain(optax.GradientTransformation(stored.init, update), optax.identity())
