"""AdamW, and its variant from Pax."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from MaxText.model.execution import Execution
from MaxText.model.weights import Tree, path_name
from MaxText.pyconfig.sections.optimizer import OptimizerKeys
from MaxText.training.optimizers import Optimizer, Settings, descend


class AdamW(Optimizer):
    def transformation(
        self, keys: OptimizerKeys, weights: Tree, settings: Mapping[str, Settings], execution: Execution
    ) -> optax.GradientTransformation:
        return optax.chain(self.direction(keys, settings), descend(settings))

    def direction(self, keys: OptimizerKeys, settings: Mapping[str, Settings]) -> optax.GradientTransformation:
        """Returns Adam with each weight's own betas, and one state for all."""

        def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            def one(path: Any, grad: jax.Array, mu: jax.Array, nu: jax.Array) -> tuple[Any, Any, Any]:
                own = settings[path_name(path)]
                assert own.b2 is not None
                direction, new = self._rule(keys, own.b1, own.b2).update(grad, state._replace(mu=mu, nu=nu))
                return direction, new.mu, new.nu

            results = jax.tree.map_with_path(one, grads, state.mu, state.nu)
            directions, mu, nu = (jax.tree.map(lambda _, own, i=i: own[i], grads, results) for i in range(3))
            return directions, optax.ScaleByAdamState(state.count + 1, mu, nu)

        return optax.GradientTransformation(self._rule(keys, keys.adam_b1, keys.adam_b2).init, update)

    def _rule(self, keys: OptimizerKeys, b1: float, b2: float) -> optax.GradientTransformation:
        return optax.scale_by_adam(b1, b2, keys.adam_eps, keys.adam_eps_root, mu_dtype=keys.mu_dtype or None)


class AdamPax(AdamW):
    """Stores the moments with their bias already corrected."""

    def _rule(self, keys: OptimizerKeys, b1: float, b2: float) -> optax.GradientTransformation:
        def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            count = state.count + 1

            def moving_average(beta: float, old: Any, new: Any) -> Any:
                decay = beta * (1 - beta ** (count - 1.0)) / (1 - beta ** (count + 0.0))
                return jax.tree.map(lambda old, new: decay * old + (1 - decay) * new, old, new)

            mu = moving_average(b1, state.mu, grads)
            nu = moving_average(b2, state.nu, jax.tree.map(jnp.square, grads))
            direction = jax.tree.map(lambda mu, nu: mu / (jnp.sqrt(nu + keys.adam_eps_root) + keys.adam_eps), mu, nu)
            return direction, optax.ScaleByAdamState(count, mu, nu)

        return optax.GradientTransformation(super()._rule(keys, b1, b2).init, update)


OPTIMIZERS = {"adamw": AdamW(), "adam_pax": AdamPax()}
