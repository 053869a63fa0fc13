"""The learning rate at each step."""

import optax

from MaxText.errors import Refusal
from MaxText.pyconfig.sections.optimizer import OptimizerKeys

# The keys that shape the schedule.
SCHEDULE_KEYS = {
    "learning_rate",
    "lr_schedule_type",
    "cosine_learning_rate_final_fraction",
    "warmup_steps_fraction",
    "warmup_steps",
    "learning_rate_schedule_steps",
}
_WSD_DECAY_FRACTION = 0.1


def learning_rate_schedule(keys: OptimizerKeys, steps: int) -> optax.Schedule:
    """Returns a linear warmup from 0, then the decay that `lr_schedule_type` names, then 0."""
    length = steps if keys.learning_rate_schedule_steps == -1 else keys.learning_rate_schedule_steps
    warmup_steps = int(length * keys.warmup_steps_fraction) if keys.warmup_steps == -1 else keys.warmup_steps
    if warmup_steps > length:
        raise Refusal(f"warmup_steps={warmup_steps} is longer than the schedule's {length} steps. Lower it.")
    peak = keys.learning_rate
    final_fraction = keys.cosine_learning_rate_final_fraction
    warmup = optax.linear_schedule(0.0, peak, max(warmup_steps, 1))

    decay_steps = max(length - warmup_steps, 1)
    cooldown_steps = min(max(int(length * _WSD_DECAY_FRACTION), 1), decay_steps)
    decay = {
        "cosine": optax.cosine_decay_schedule(peak, decay_steps, final_fraction),
        "linear": optax.linear_schedule(peak, peak * final_fraction, decay_steps),
        "wsd": optax.linear_schedule(peak, peak * final_fraction, cooldown_steps, decay_steps - cooldown_steps),
        "constant": optax.constant_schedule(peak),
    }[keys.lr_schedule_type]
    return optax.join_schedules([warmup, decay, optax.constant_schedule(0.0)], [warmup_steps, length])
