"""The learning rate at each step, and the rule that carries it from the size at which it was tuned to another."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from MaxText.errors import Refusal
from MaxText.pyconfig.sections.optimizer import OptimizerKeys


class Size(NamedTuple):
    """What the rate follows. Each field has a key `lr_reference_FIELD`."""

    width: float
    layers: float
    batch_tokens: float
    steps: float  # Of the schedule.


REFERENCE_KEYS = tuple(f"lr_reference_{field}" for field in Size._fields)
# The powers of the run's size over the reference. They suit Muon; see docs/reference/performance.md.
_POWERS = Size(width=-1, layers=-0.25, batch_tokens=0.25, steps=-0.25)

Ramp = tuple[()] | tuple[int, int, float]

_LONGEST = 2**31 - 1  # The device counts the steps in 32 bits.
_SAME_RATE = 0.01  # A smaller relative change of the rate is no jump.
# The keys that shape the schedule.
SCHEDULE_KEYS = {
    "learning_rate",
    "lr_schedule_type",
    "cosine_learning_rate_final_fraction",
    "warmup_steps_fraction",
    "warmup_steps",
    "learning_rate_schedule_steps",
    "learning_rate_ramp",
    *REFERENCE_KEYS,
    "wsd_decay_steps_fraction",
    "wsd_decay_steps",
    "wsd_decay_style",
}


@dataclasses.dataclass(frozen=True)
class Rewarmup:
    """Multiplies the learning rate by a ramp from 0 to 1: where the run has branched, and where phases ask for one."""

    steps: int = 0  # Of the ramp that starts at a step which the train state keeps.
    of_phases: Sequence[tuple[int, int]] = ()  # The first step and the length of each other ramp.

    def __bool__(self) -> bool:
        return bool(self.steps or self.of_phases)

    def factor(self, step: jax.Array, kept_start: jax.Array | None) -> jax.Array:
        ramps: list[tuple[jax.Array | int, int]] = list(self.of_phases)
        if kept_start is not None:
            ramps.append((kept_start, self.steps))
        factors = [jnp.where(step < start, 1.0, jnp.minimum((step - start) / length, 1.0)) for start, length in ramps]
        return jnp.stack(factors).min()


def schedule_length(keys: OptimizerKeys, steps: int) -> int:
    return steps if keys.learning_rate_schedule_steps == -1 else keys.learning_rate_schedule_steps


def learning_rate_schedule(keys: OptimizerKeys, steps: int) -> optax.Schedule:
    """Returns a linear warmup from 0, then the decay that `lr_schedule_type` names, then 0."""
    length = schedule_length(keys, steps)
    if length > _LONGEST:
        raise Refusal(f"A schedule has {_LONGEST:,} steps at most. Lower steps, or learning_rate_schedule_steps.")
    warmup_steps = _warmup_steps(keys, length)
    if warmup_steps > length:
        raise Refusal(f"warmup_steps={warmup_steps} is longer than the schedule's {length} steps. Lower it.")
    peak = keys.learning_rate
    final_fraction = keys.cosine_learning_rate_final_fraction
    warmup = optax.linear_schedule(0.0, peak, max(warmup_steps, 1))

    decay_steps = max(length - warmup_steps, 1)
    if keys.lr_schedule_type == "wsd":
        decay = _stable_then_decay(keys, length, decay_steps)
    else:
        decay = {
            "cosine": optax.cosine_decay_schedule(peak, decay_steps, final_fraction),
            "linear": optax.linear_schedule(peak, peak * final_fraction, decay_steps),
            "constant": optax.constant_schedule(peak),
        }[keys.lr_schedule_type]
    schedule = optax.join_schedules([warmup, decay, optax.constant_schedule(0.0)], [warmup_steps, length])
    return _eased_onto(schedule, peak, *keys.learning_rate_ramp) if keys.learning_rate_ramp else schedule


def ramp_from(rate: float, step: int, keys: OptimizerKeys, steps: int) -> Ramp:
    """Returns the `learning_rate_ramp` with which a run goes on without a jump, if it had this rate at this step.

    The ramp lasts as long as the run has so far, or a warmup if that is longer, and ends with the schedule at the
    latest. If the keys give that rate as they are, their own ramp is returned.
    """
    length = schedule_length(keys, steps)
    steps_left = length - 1 - step
    if steps_left < 1 or math.isclose(learning_rate_schedule(keys, steps)(step), rate, rel_tol=_SAME_RATE):
        return keys.learning_rate_ramp
    return step, min(max(step + 1, _warmup_steps(keys, length)), steps_left), rate


def decay_length(keys: OptimizerKeys, length: int) -> int:
    """Returns the steps of WSD's decay, where the warmup leaves room for them."""
    return max(int(length * keys.wsd_decay_steps_fraction), 1) if keys.wsd_decay_steps == -1 else keys.wsd_decay_steps


def _warmup_steps(keys: OptimizerKeys, length: int) -> int:
    return int(length * keys.warmup_steps_fraction) if keys.warmup_steps == -1 else keys.warmup_steps


def _eased_onto(schedule: optax.Schedule, peak: float, first: int, steps: int, first_rate: float) -> optax.Schedule:
    """Returns a schedule that has `first_rate` at step `first`, and closes the gap to `schedule` over `steps`."""

    def rate(step: jax.typing.ArrayLike) -> jax.Array:
        step = jnp.asarray(step)
        own = schedule(step)
        at_first = schedule(first)
        gap = (first_rate - at_first) * jnp.clip(1 - (step - first) / steps, 0, 1)
        # The gap shrinks with a schedule that decays, so that the rate never falls below 0.
        gap *= jnp.where(own < at_first, own / jnp.maximum(at_first, 1e-30), 1)
        return jnp.where(step < first, own, jnp.minimum(own + gap, max(peak, first_rate)))

    return rate


def _stable_then_decay(keys: OptimizerKeys, length: int, steps: int) -> optax.Schedule:
    """Returns WSD's rate for the `steps` after the warmup, in a schedule of `length`."""
    if keys.wsd_decay_steps > steps:
        raise Refusal(f"wsd_decay_steps={keys.wsd_decay_steps} is more than the {steps} after the warmup. Lower it.")
    decay_steps = min(decay_length(keys, length), steps)
    peak = keys.learning_rate
    final = peak * keys.cosine_learning_rate_final_fraction
    if keys.wsd_decay_style == "linear":
        return optax.linear_schedule(peak, final, decay_steps, steps - decay_steps)

    def rate(step: jax.typing.ArrayLike) -> jax.Array:
        time = jnp.clip((step - (steps - decay_steps)) / decay_steps, 0, 1)
        left = 1 - jnp.sqrt(time) if keys.wsd_decay_style == "sqrt" else (1 + jnp.cos(jnp.pi * time)) / 2
        return final + (peak - final) * left

    return rate


def rate_factor(keys: OptimizerKeys, size: Size) -> float:
    """Returns what multiplies `learning_rate`. A reference of 0 switches its rule off."""
    references = [getattr(keys, key) for key in REFERENCE_KEYS]
    rules = zip(size, references, _POWERS, strict=True)
    return math.prod((own / reference) ** power for own, reference, power in rules if reference)
