"""Decides on the device whether an update is applied. Loss scaling keeps float16 gradients in range."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.errors import Divergence
from MaxText.model.weights import Tree
from MaxText.pyconfig.sections.checkpoint import GuardKeys

_WARMUP_STEPS = 16  # Before a spike can be told.
_RECENT_STEPS = 128  # That the running mean and variance cover.
_DEVIATIONS = 6.0
_LEAST_RISE = (0.1, 1.0)  # Of the loss and the gradient norm, as shares of their means; a flat curve has no spread.
_INITIAL_SCALE = 2.0**15
_GROWTH_INTERVAL = 2000  # The scale doubles after this many steps without an overflow.


@dataclasses.dataclass(frozen=True)
class Guard:
    """Runs on the device, and rejects a step that is not finite or, under `skip_step_on_spikes`, is a spike.

    Its buffers hold the running mean and variance of the pair [loss, gradient norm].
    """

    keys: GuardKeys
    rejects_all: bool = False  # For the steps of `skip_batches`.

    def initial_buffers(self) -> Tree:
        if not self.keys.skip_step_on_spikes:
            return {}
        return {"count": jnp.int32(0), "mean": jnp.zeros(2, jnp.float32), "variance": jnp.zeros(2, jnp.float32)}

    def should_apply(self, buffers: Tree, loss: jax.Array, grad_norm: jax.Array) -> tuple[jax.Array, Tree]:
        """Returns whether to apply the update, and the guard's buffers after this step."""
        if self.rejects_all:
            return jnp.bool(False), buffers
        finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
        if not self.keys.skip_step_on_spikes:
            return finite, buffers
        observed = jnp.stack([loss, grad_norm]).astype(jnp.float32)
        count = buffers["count"]
        mean = buffers["mean"]
        variance = buffers["variance"]
        margin = jnp.maximum(_DEVIATIONS * jnp.sqrt(variance), jnp.array(_LEAST_RISE) * jnp.abs(mean))
        limit = jnp.where((count >= _WARMUP_STEPS) & (margin > 0), mean + margin, jnp.inf)

        # A spike counts as the limit: one cannot hide the next, and a lasting rise is accepted after some steps.
        distance = jnp.minimum(observed, limit) - mean
        share = 1 / jnp.minimum(count + 1, _RECENT_STEPS)
        updated = {
            "count": count + 1,
            "mean": mean + share * distance,
            "variance": (1 - share) * (variance + share * distance**2),
        }
        kept = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, buffers)
        return finite & (observed <= limit).all(), kept


def checkified(train_step: Callable[..., Any], state_shardings: Any, replicated: Any) -> Callable[..., Any]:
    """Returns the step under `max_checkify`. It keeps its input, so that the state before a fault can be saved."""
    from jax.experimental import checkify

    checked = checkify.checkify(train_step, checkify.nan_checks | checkify.index_checks)
    compiled = jax.jit(checked, out_shardings=(replicated, (state_shardings, replicated)))

    def step(state: Any, batch: Any) -> Any:
        error, result = compiled(state, batch)
        fault = error.get_exception()
        if fault is None:
            return result
        frames = getattr(fault.traceback_info, "frames", ())
        places = [f" at {frame.file_name}:{frame.line_num}" for frame in frames if "/MaxText/" in frame.file_name]
        place = places[0] if places else ""
        raise Divergence(f"max_checkify stopped step {int(state.step)}: {str(fault).strip(' .')}{place}.")

    return step


def initial_loss_scale() -> Tree:
    """Returns the buffers of a new run."""
    return {"scale": jnp.float32(_INITIAL_SCALE), "calm_steps": jnp.int32(0)}


def adapt_loss_scale(buffers: Tree, loss: jax.Array, grad_norm: jax.Array) -> tuple[jax.Array, Tree]:
    """Returns whether the scale alone made this step overflow, and the next buffers.

    At scale 1, a gradient that is not finite is the model's fault.
    """
    overflow = jnp.isfinite(loss) & ~jnp.isfinite(grad_norm) & (buffers["scale"] > 1)
    grow = buffers["calm_steps"] + 1 >= _GROWTH_INTERVAL
    scale = buffers["scale"] * jnp.where(overflow, 0.5, jnp.where(grow, 2.0, 1.0))
    calm_steps = jnp.where(overflow | grow, 0, buffers["calm_steps"] + 1)
    return overflow, {"scale": scale, "calm_steps": calm_steps}
