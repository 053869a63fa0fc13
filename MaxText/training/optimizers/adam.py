"""AdamW, and its variant from Pax."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from MaxText.model.weights import path_name
from MaxText.pyconfig.sections.optimizer import OptimizerKeys
from MaxText.training.optimizers import Optimizer, Setup, descend

OPTIMIZERS = {
    "adamw": Optimizer(lambda setup: optax.chain(adam(setup), descend(setup))),
    "adam_pax": Optimizer(lambda setup: optax.chain(adam(setup, corrects_moments=True), descend(setup))),
}


def adam(setup: Setup, corrects_moments: bool = False) -> optax.GradientTransformation:
    """Returns Adam's directions, with each weight's own betas and one state for all."""
    keys = setup.keys

    def rule(b1: float, b2: Any) -> optax.GradientTransformation:
        plain = optax.scale_by_adam(b1, b2, keys.adam_eps, keys.adam_eps_root, mu_dtype=keys.mu_dtype or None)
        return _with_corrected_moments(plain, b1, b2, keys) if corrects_moments else plain

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        def one(path: Any, grad: jax.Array, mu: jax.Array, nu: jax.Array) -> tuple[Any, Any, Any]:
            own = setup.settings[path_name(path)]
            direction, new = rule(own.b1, own.b2).update(grad, state._replace(mu=mu, nu=nu))
            return direction, new.mu, new.nu

        results = jax.tree.map_with_path(one, grads, state.mu, state.nu)
        directions, mu, nu = (jax.tree.map(lambda _, own, i=i: own[i], grads, results) for i in range(3))
        return directions, optax.ScaleByAdamState(state.count + 1, mu, nu)

    return optax.GradientTransformation(rule(keys.adam_b1, keys.adam_b2).init, update)


def _with_corrected_moments(
    plain: optax.GradientTransformation, b1: float, b2: float, keys: OptimizerKeys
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

    return optax.GradientTransformation(plain.init, update)
