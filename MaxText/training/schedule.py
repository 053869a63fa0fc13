"""The learning rate at each step."""

import optax

from MaxText.errors import Refusal
from MaxText.pyconfig.sections.optimizer import OptimizerKeys

_WSD_DECAY_SHARE = 0.1


def learning_rate_schedule(keys: OptimizerKeys, steps: int) -> optax.Schedule:
    """A linear rise from 0, a decay, and 0 once the schedule is over."""
    length = steps if keys.learning_rate_schedule_steps == -1 else keys.learning_rate_schedule_steps
    warmup = int(length * keys.warmup_steps_fraction) if keys.warmup_steps == -1 else keys.warmup_steps
    if warmup > length:
        raise Refusal(f"warmup_steps={warmup} is longer than the schedule's {length} steps. Lower it.")
    peak, final = keys.learning_rate, keys.cosine_learning_rate_final_fraction
    rise = optax.linear_schedule(0.0, peak, max(warmup, 1))
    rest = max(length - warmup, 1)
    cooldown = min(max(int(length * _WSD_DECAY_SHARE), 1), rest)
    decay = {
        "cosine": optax.cosine_decay_schedule(peak, rest, final),
        "linear": optax.linear_schedule(peak, peak * final, rest),
        "wsd": optax.linear_schedule(peak, peak * final, cooldown, rest - cooldown),
        "constant": optax.constant_schedule(peak),
    }[keys.lr_schedule_type]
    return optax.join_schedules([rise, decay, optax.constant_schedule(0.0)], [warmup, length])
