"""How the learning rate goes on where a run resumes or branches, if its length has changed."""

from collections.abc import Mapping
from typing import Any

from MaxText import console
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.pyconfig.files import defaults
from MaxText.training.rate_rules import REFERENCE_KEYS
from MaxText.training.schedule import SCHEDULE_KEYS, Ramp, learning_rate_schedule, ramp_from, schedule_length

# Whoever changes one of these asks for another rate, and gets it at once.
_NEW_RATE_KEYS = ("learning_rate", "lr_schedule_type", "rewarmup_steps", *REFERENCE_KEYS)


def check_rate_lasts(config: Config, steps: int, done: int, saved: Mapping[str, Any]) -> None:
    """Refuses steps after the schedule's end, which would train nothing, unless a new run has asked for just that.

    `saved` is the metadata of the run's own checkpoint, and is empty if there is none.
    """
    length = schedule_length(config.optimizer, steps)
    if length >= steps or "steps" in config.checkpoint.allow_resume_changes:
        return
    if saved:
        was_asked_for = steps <= saved["steps"] and length == saved["keys"]["learning_rate_schedule_steps"]
    else:
        was_asked_for = done < length and bool(config.chosen & {"steps", "max_train_tokens"})
    if not was_asked_for:
        raise Refusal(
            f"The run has {steps} steps, but the learning rate is 0 after learning_rate_schedule_steps={length}.\n"
            f"Set learning_rate_schedule_steps={steps} to train for all of them, or steps={length}."
        )


def ramp_after(saved: Mapping[str, Any], config: Config, steps: int, peak: float, done: int) -> Ramp:
    """Returns the `learning_rate_ramp` for a run of `steps` that goes on after `done`, from a checkpoint's metadata."""
    keys = config.optimizer
    saved_keys = defaults() | saved["keys"]
    if any(saved_keys[key] != getattr(keys, key) for key in _NEW_RATE_KEYS):
        return keys.learning_rate_ramp

    saved_peak = saved.get("peak_rate", saved_keys["learning_rate"])
    before = keys.model_copy(update={key: saved_keys[key] for key in SCHEDULE_KEYS} | {"learning_rate": saved_peak})
    own_ramp = keys.learning_rate_ramp if "learning_rate_ramp" in config.chosen else tuple(before.learning_rate_ramp)
    now = keys.model_copy(update={"learning_rate": peak, "learning_rate_ramp": own_ramp})
    is_unchanged = schedule_length(now, steps) == schedule_length(before, saved["steps"]) and peak == saved_peak
    if is_unchanged or done >= steps:
        return now.learning_rate_ramp
    if "steps" in config.checkpoint.allow_resume_changes:
        return keys.learning_rate_ramp

    last_rate = float(learning_rate_schedule(before, saved["steps"])(done - 1))
    ramp = ramp_from(last_rate, done - 1, now, steps)
    if ramp and ramp != own_ramp:
        console.say(
            f"note: the schedule has changed with the run's size. The learning rate goes on from {last_rate:.3g}, and "
            f"joins the new schedule at step {ramp[0] + ramp[1]}. 'allow_resume_changes=[steps]' takes it at once."
        )
    return ramp
