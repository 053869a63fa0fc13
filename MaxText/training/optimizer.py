"""The update rules. They work at rate 1; the step multiplies by the schedule, which so follows the run's own step."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax

from MaxText.errors import Refusal
from MaxText.model.matrices import matrix_sides
from MaxText.model.weights import Tree, path_name
from MaxText.pyconfig.sections.optimizer import OptimizerKeys

_ADAM_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that it shares AdamW's rate and decay.


def build_optimizer(keys: OptimizerKeys, weights: Tree) -> optax.GradientTransformation:
    """`weights` has the `WeightSpec` of each parameter."""
    if keys.opt_type == "sgd":
        return optax.sgd(1.0)
    moments = keys.adam_b1, keys.adam_b2, keys.adam_eps, keys.adam_eps_root
    direction = optax.scale_by_adam(*moments, mu_dtype=keys.mu_dtype or None)
    if keys.opt_type == "adam_pax":
        direction = _scale_by_corrected_moments(direction, *moments)
    if keys.opt_type == "muon":
        direction = _muon_for_matrices(direction, weights, keys.mu_dtype or None)
    decay = optax.add_decayed_weights(keys.adam_weight_decay, _decay_mask(keys.adamw_mask, weights))
    return optax.chain(direction, decay, optax.scale(-1.0))


def _decay_mask(patterns: tuple[str, ...], weights: Tree) -> Any:
    if not patterns:
        return None
    names = jax.tree.map_with_path(lambda path, _: path_name(path), weights)
    return jax.tree.map(lambda name: not any(_search(pattern, name) for pattern in patterns), names)


def _search(pattern: str, name: str) -> bool:
    try:
        return bool(re.search(pattern, name))
    except re.error as error:
        raise Refusal(f"adamw_mask: {pattern!r} is not a regular expression: {error}.") from None


def _scale_by_corrected_moments(
    adam: optax.GradientTransformation, b1: float, b2: float, eps: float, eps_root: float
) -> optax.GradientTransformation:
    """Adam's update, from moments that are stored with their bias already corrected, as Pax stores them."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = state.count + 1

        def blend(beta: float, old: Any, new: Any) -> Any:
            decay = beta * (1 - beta ** (count - 1.0)) / (1 - beta ** (count + 0.0))
            return jax.tree.map(lambda old, new: decay * old + (1 - decay) * new, old, new)

        mu, nu = blend(b1, state.mu, grads), blend(b2, state.nu, jax.tree.map(jnp.square, grads))
        direction = jax.tree.map(lambda mu, nu: mu / (jnp.sqrt(nu + eps_root) + eps), mu, nu)
        return direction, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(adam.init, update)


def _muon_for_matrices(
    adam: optax.GradientTransformation, weights: Tree, mu_dtype: Any
) -> optax.GradientTransformation:
    """Orthogonalises each layer's, and each expert's, matrices. All other weights keep Adam."""
    specs = {path_name(path): weight for path, weight in jax.tree.leaves_with_path(weights)}
    sides = {name: matrix_sides(name, weight) for name, weight in specs.items()}

    def for_each(tree: Any, function: Any) -> Any:
        return jax.tree.map_with_path(lambda path, leaf: function(sides[path_name(path)], leaf), tree)

    def rescale(numbers: Any, update: jax.Array) -> jax.Array:
        longest = max(math.prod(update.shape[axis] for axis in side) for side in numbers)
        return update * _ADAM_UPDATE_RMS * longest**0.5

    muon = optax.chain(
        optax.contrib.scale_by_muon(
            mu_dtype=mu_dtype,
            weight_dimension_numbers=lambda tree: for_each(
                tree, lambda own, _: optax.contrib.MuonDimensionNumbers(*own)
            ),
        ),
        optax.stateless(lambda updates, _: for_each(updates, rescale)),
    )
    return optax.partition(
        {"muon": muon, "adam": adam}, for_each(weights, lambda numbers, _: "muon" if numbers else "adam")
    )
