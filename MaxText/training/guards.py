"""Decides whether an update is applied, and when a run has diverged."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from MaxText import console
from MaxText.errors import Divergence
from MaxText.model.weights import Tree
from MaxText.pyconfig.sections.checkpoint import GuardKeys

_SKIPS_UNTIL_DIVERGED = 10
_WARMUP, _MEMORY = 16, 128  # Steps before a spike can be told, and steps that count as recent.
_DEVIATIONS = 6.0
_LEAST_RISE = (0.1, 1.0)  # Of the loss and the gradient norm, as shares of their means; a flat curve has no spread.


@dataclasses.dataclass(frozen=True)
class Guard:
    """The part that runs on the device."""

    keys: GuardKeys

    def initial_buffers(self) -> Tree:
        if not self.keys.skip_step_on_spikes:
            return {}
        return {"count": jnp.int32(0), "mean": jnp.zeros(2, jnp.float32), "variance": jnp.zeros(2, jnp.float32)}

    def should_apply(self, buffers: Tree, loss: jax.Array, grad_norm: jax.Array) -> tuple[jax.Array, Tree]:
        """Whether to apply the update, and the guard's buffers after it."""
        finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
        if not self.keys.skip_step_on_spikes:
            return finite, buffers
        seen = jnp.stack([loss, grad_norm]).astype(jnp.float32)
        count, mean, variance = buffers["count"], buffers["mean"], buffers["variance"]
        margin = jnp.maximum(_DEVIATIONS * jnp.sqrt(variance), jnp.array(_LEAST_RISE) * jnp.abs(mean))
        limit = jnp.where((count >= _WARMUP) & (margin > 0), mean + margin, jnp.inf)
        # A spike counts as the limit: one cannot hide the next, and a lasting rise is accepted after some steps.
        distance, rate = jnp.minimum(seen, limit) - mean, 1 / jnp.minimum(count + 1, _MEMORY)
        updated = {
            "count": count + 1,
            "mean": mean + rate * distance,
            "variance": (1 - rate) * (variance + rate * distance**2),
        }
        kept = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, buffers)
        return finite & (seen <= limit).all(), kept


class DivergenceMonitor:
    """The part that reads each step's metrics on the host."""

    def __init__(self) -> None:
        self.skips = 0  # Steps in a row that were not finite.
        self.weights_are_finite = True

    def observe(self, step: int, metrics: Mapping[str, Any]) -> None:
        loss, norm = float(metrics["learning/loss"]), float(metrics["learning/raw_grad_norm"])
        skipped, values = metrics["learning/skipped"], f"loss {loss:.4g}, gradient norm {norm:.4g}"
        self.skips = self.skips + 1 if skipped and not math.isfinite(loss + norm) else 0
        if skipped:
            console.warn(
                f"step {step} is {'not finite' if self.skips else 'a spike'} ({values}); its update was skipped."
            )
        if self.skips == _SKIPS_UNTIL_DIVERGED:
            raise Divergence(f"The run has diverged: steps {step - self.skips + 1} to {step} were all not finite.")
        if not math.isfinite(metrics["learning/param_norm"]):
            self.weights_are_finite = False
            raise Divergence(f"The run has diverged: the norm of the weights is not finite after step {step}.")


def checked(train_step: Callable[..., Any], outputs: Any) -> Callable[..., Any]:
    """The step under `max_checkify`. It keeps its input, so that the state before a fault can be saved."""
    from jax.experimental import checkify

    watched = checkify.checkify(train_step, checkify.nan_checks | checkify.index_checks)
    compiled = jax.jit(watched, out_shardings=(outputs[1], outputs))

    def step(state: Any, batch: Any) -> Any:
        error, result = compiled(state, batch)
        if (fault := error.get_exception()) is not None:
            frames = getattr(fault.traceback_info, "frames", ())
            place = next((f" at {f.file_name}:{f.line_num}" for f in frames if "/MaxText/" in f.file_name), "")
            raise Divergence(f"max_checkify stopped step {int(state.step)}: {str(fault).strip(' .')}{place}.")
        return result

    return step
