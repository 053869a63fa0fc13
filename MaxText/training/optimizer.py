"""The built-in update rules. They work at learning rate 1, and the step multiplies their updates by the schedule.

So the schedule follows the run's own step, whatever steps were skipped and wherever the optimizer's state came from.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from MaxText import console
from MaxText.model.weights import Tree, WeightSpec, path_name
from MaxText.pyconfig.sections.optimizer import OptimizerKeys
from MaxText.training.trainable import matching

_ADAM_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that it shares AdamW's learning rate and decay.


def build_optimizer(keys: OptimizerKeys, weights: Tree) -> optax.GradientTransformation:
    """Returns the rule that `opt_type` names. `weights` has the `WeightSpec` of each parameter that it will update."""
    if keys.opt_type == "sgd":
        return optax.sgd(1.0)
    mu_dtype = keys.mu_dtype or None
    direction = optax.scale_by_adam(keys.adam_b1, keys.adam_b2, keys.adam_eps, keys.adam_eps_root, mu_dtype=mu_dtype)
    if keys.opt_type == "adam_pax":
        direction = _with_corrected_moments(direction, keys)
    if keys.opt_type == "muon":
        labels = jax.tree.map(lambda weight: "muon" if weight.is_layer_matrix else "adam", weights)
        direction = optax.partition({"muon": _muon(weights, mu_dtype), "adam": direction}, labels)
    decay = optax.add_decayed_weights(keys.adam_weight_decay, _decay_mask(keys.adamw_mask, weights))
    return optax.chain(direction, decay, optax.scale(-1.0))


def _decay_mask(patterns: Sequence[str], weights: Tree) -> Tree | None:
    """Returns whether each weight decays, or None if all do."""
    if not patterns:
        return None
    names = jax.tree.map_with_path(lambda path, _: path_name(path), weights)
    exempt: set[str] = set()
    for pattern in patterns:
        found = matching(pattern, jax.tree.leaves(names), key="adamw_mask")
        if not found:
            example = jax.tree.leaves(names)[0].removeprefix("params/")
            console.warn_once(f"adamw_mask's {pattern!r} has no effect: it matches no weight. One is named {example}.")
        exempt |= found
    return jax.tree.map(lambda name: name not in exempt, names)


def _with_corrected_moments(adam: optax.GradientTransformation, keys: OptimizerKeys) -> optax.GradientTransformation:
    """Returns Adam with moments that are stored with their bias already corrected, as Pax stores them."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = state.count + 1

        def moving_average(beta: float, old: Any, new: Any) -> Any:
            decay = beta * (1 - beta ** (count - 1.0)) / (1 - beta ** (count + 0.0))
            return jax.tree.map(lambda old, new: decay * old + (1 - decay) * new, old, new)

        mu = moving_average(keys.adam_b1, state.mu, grads)
        nu = moving_average(keys.adam_b2, state.nu, jax.tree.map(jnp.square, grads))
        direction = jax.tree.map(lambda mu, nu: mu / (jnp.sqrt(nu + keys.adam_eps_root) + keys.adam_eps), mu, nu)
        return direction, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(adam.init, update)


def _muon(weights: Tree, mu_dtype: Any) -> optax.GradientTransformation:
    """Returns Muon, which orthogonalises the momentum of each layer's, and each expert's, matrices."""
    specs = {path_name(path): weight for path, weight in jax.tree.leaves_with_path(weights)}

    def map_with_spec(function: Callable[[WeightSpec, Any], Any], tree: Any) -> Any:
        return jax.tree.map_with_path(lambda path, leaf: function(specs[path_name(path)], leaf), tree)

    def dimension_numbers(weight: WeightSpec, _: Any) -> optax.contrib.MuonDimensionNumbers:
        return optax.contrib.MuonDimensionNumbers(weight.stored_input_axes, weight.stored_output_axes)

    def rescale(weight: WeightSpec, update: jax.Array) -> jax.Array:
        fan_in = math.prod(update.shape[axis] for axis in weight.stored_input_axes)
        fan_out = math.prod(update.shape[axis] for axis in weight.stored_output_axes)
        return update * _ADAM_UPDATE_RMS * max(fan_in, fan_out) ** 0.5

    return optax.chain(
        optax.contrib.scale_by_muon(
            mu_dtype=mu_dtype, weight_dimension_numbers=lambda tree: map_with_spec(dimension_numbers, tree)
        ),
        optax.stateless(lambda updates, _: map_with_spec(rescale, updates)),
    )
