"""The built-in update rules. They work at learning rate 1, and the step multiplies their updates by the schedule.

So the schedule follows the run's own step, whatever steps were skipped and wherever the optimizer's state came from.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from MaxText.model.execution import Execution
from MaxText.model.weights import Tree, path_name
from MaxText.pyconfig.sections.optimizer import OptimizerKeys
from MaxText.training.groups import Settings, settings_of
from MaxText.training.muon import muon

_PREFIX = "params/"  # Of every name in the optimizer's trees.


def build_optimizer(keys: OptimizerKeys, weights: Tree, execution: Execution) -> optax.GradientTransformation:
    """Returns the rule that `opt_type` names. `weights` has the `WeightSpec` of each parameter that it will update.

    The state's layout does not depend on `param_groups`, so those may change on a resume.
    """
    specs = {path_name(path): weight for path, weight in jax.tree.leaves_with_path(weights)}
    by_own_name = settings_of(keys, {name.removeprefix(_PREFIX): weight for name, weight in specs.items()})
    settings = {_PREFIX + name: own for name, own in by_own_name.items()}

    def descend(directions: Any, params: Any) -> Any:
        def one(path: Any, direction: jax.Array, param: jax.Array) -> jax.Array:
            own = settings[path_name(path)]
            decay = 0 if keys.opt_type == "sgd" else own.decay
            return -own.rate_scale * (direction + decay * param if decay else direction)

        return jax.tree.map_with_path(one, directions, params)

    if keys.opt_type == "sgd":
        return optax.stateless(descend)
    direction = _adam(keys, settings)
    if keys.opt_type == "muon":
        own = {name: specs[name] for name in specs if settings[name].has_muon}
        betas = {name: settings[name].b1 for name in own}
        labels = jax.tree.map_with_path(lambda path, _: "muon" if path_name(path) in own else "adam", weights)
        for_matrices = muon(own, betas, keys.muon_consistent_rms, keys.mu_dtype or None, execution)
        direction = optax.partition({"muon": for_matrices, "adam": direction}, labels)
    return optax.chain(direction, optax.stateless(descend))


def _adam(keys: OptimizerKeys, settings: Mapping[str, Settings]) -> optax.GradientTransformation:
    """Returns Adam with each weight's own betas, and one state for all."""

    def rule(b1: float, b2: float) -> optax.GradientTransformation:
        adam = optax.scale_by_adam(b1, b2, keys.adam_eps, keys.adam_eps_root, mu_dtype=keys.mu_dtype or None)
        return _with_corrected_moments(adam, b1, b2, keys) if keys.opt_type == "adam_pax" else adam

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        def one(path: Any, grad: jax.Array, mu: jax.Array, nu: jax.Array) -> tuple[Any, Any, Any]:
            own = settings[path_name(path)]
            direction, new = rule(own.b1, own.b2).update(grad, state._replace(mu=mu, nu=nu))
            return direction, new.mu, new.nu

        results = jax.tree.map_with_path(one, grads, state.mu, state.nu)
        directions, mu, nu = (jax.tree.map(lambda _, own, i=i: own[i], grads, results) for i in range(3))
        return directions, optax.ScaleByAdamState(state.count + 1, mu, nu)

    return optax.GradientTransformation(rule(keys.adam_b1, keys.adam_b2).init, update)


def _with_corrected_moments(
    adam: optax.GradientTransformation, b1: float, b2: float, keys: OptimizerKeys
) -> optax.GradientTransformation:
    """Returns Adam with moments that are stored with their bias already corrected, as Pax stores them."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = state.count + 1

        def moving_average(beta: float, old: Any, new: Any) -> Any:
            decay = beta * (1 - beta ** (count - 1.0)) / (1 - beta ** (count + 0.0))
            return jax.tree.map(lambda old, new: decay * old + (1 - decay) * new, old, new)

        mu = moving_average(b1, state.mu, grads)
        nu = moving_average(b2, state.nu, jax.tree.map(jnp.square, grads))
        direction = jax.tree.map(lambda mu, nu: mu / (jnp.sqrt(nu + keys.adam_eps_root) + keys.adam_eps), mu, nu)
        return direction, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(adam.init, update)
