"""Passes a state from chunk to chunk, with as little as possible inside the loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

Step = Callable[..., tuple[jax.Array, Any]]
Inputs = tuple[jax.Array, ...]
Results = tuple[jax.Array, jax.Array, Any]

KEPT = "context"  # The remat policies' name for a mixer's result, and here for all that is slow to compute again.


def keep(tree: Any) -> Any:
    return jax.tree.map(lambda x: checkpoint_name(x, KEPT), tree)


def pass_state(step: Step, dtype: jnp.dtype, state: jax.Array, inputs: Inputs) -> Results:
    """Scans `step(state, *inputs)`, which must be affine in the float32 state.

    The first axis of each input holds one step after the other, each as long as the state's. Returns the last state,
    and laid out in that way the state before each step, which may be rounded to `dtype`, and the steps' outputs.
    """
    if len(inputs[0]) == len(state):
        last, output = step(state, *inputs)
        return last, state, keep(output)
    last, states, outputs = _scan(step, dtype, state, tuple(x.reshape(-1, len(state), *x.shape[1:]) for x in inputs))
    states, outputs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (states, outputs))
    return last, states, outputs


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scan(step: Step, dtype: jnp.dtype, state: jax.Array, inputs: Inputs) -> Results:
    def one(state: jax.Array, own: Inputs) -> tuple[jax.Array, Any]:
        following, output = step(state, *own)
        return following, (state.astype(dtype), output)

    last, (states, outputs) = lax.scan(one, state, inputs)
    return last, states, outputs


def _forward(step: Step, dtype: jnp.dtype, state: jax.Array, inputs: Inputs) -> tuple[Results, Any]:
    last, states, outputs = _scan(step, dtype, state, inputs)
    states, outputs = keep((states, outputs))
    return (last, states, outputs), (states, inputs)


def _backward(step: Step, dtype: jnp.dtype, saved: Any, grads: Results) -> tuple[jax.Array, Inputs]:
    """The loop forms only the states' gradients. Those of the inputs follow from them, for all steps at once."""
    states, inputs = saved
    last_grad, states_grad, outputs_grad = grads

    def one(following_grad: jax.Array, per_step: Any) -> tuple[jax.Array, jax.Array]:
        own, state_grad, output_grad = per_step
        _, pull = jax.vjp(lambda state: step(state, *own), jnp.zeros_like(following_grad))  # Any state will do.
        return pull((following_grad, output_grad))[0] + state_grad, following_grad.astype(dtype)

    first_grad, following_grads = lax.scan(one, last_grad, (inputs, states_grad, outputs_grad), reverse=True)
    _, pull = jax.vjp(functools.partial(jax.vmap(step), states.astype(jnp.float32)), *inputs)
    return first_grad, pull((following_grads.astype(jnp.float32), outputs_grad))


_scan.defvjp(_forward, _backward)
