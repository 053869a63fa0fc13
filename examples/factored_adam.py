"""A new optimizer: Adam with one second moment for each column, which nearly halves its state.

python examples/factored_adam.py steps=100
maxloom train run_name=factored_plugin plugins=examples/factored_adam.py
"""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from MaxText import api


class FactoredState(NamedTuple):
    """maxloom shards and saves each array of it, whatever its shape."""

    count: jax.Array
    mu: Any  # Like the parameters.
    nu: Any  # Like the parameters without their first axis.


def scale_by_factored_adam(b1: float = 0.9, b2: float = 0.95, eps: float = 1e-8) -> optax.GradientTransformation:
    def init(params: Any) -> FactoredState:
        nu = jax.tree.map(lambda param: jnp.zeros(param.shape[1:]), params)
        return FactoredState(jnp.int32(0), jax.tree.map(jnp.zeros_like, params), nu)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, FactoredState]:
        count = state.count + 1
        mu = jax.tree.map(lambda mu, grad: b1 * mu + (1 - b1) * grad, state.mu, grads)
        nu = jax.tree.map(lambda nu, grad: b2 * nu + (1 - b2) * jnp.square(grad).mean(0), state.nu, grads)

        def direction(mu: jax.Array, nu: jax.Array) -> jax.Array:
            return mu / (1 - b1**count) / (jnp.sqrt(nu / (1 - b2**count)) + eps)

        return jax.tree.map(direction, mu, nu), FactoredState(count, mu, nu)

    return optax.GradientTransformation(init, update)


def from_keys(keys: api.Keys, schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.chain(
        scale_by_factored_adam(keys["adam_b1"], keys["adam_b2"], keys["adam_eps"]),
        optax.add_decayed_weights(keys["adam_weight_decay"]),
        optax.scale_by_learning_rate(schedule),
    )


def register(plugin: api.Plugin) -> None:
    plugin.set_optimizer(from_keys)


if __name__ == "__main__":
    keys = {"run_name": "factored"} | dict(argument.split("=", 1) for argument in sys.argv[1:])
    optimizer = optax.chain(scale_by_factored_adam(), optax.scale_by_learning_rate(2e-3))
    print(api.train(optimizer=optimizer, **keys))
