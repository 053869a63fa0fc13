"""Carries the batch and the learning rate from the size at which they were tuned to any other.

All of it follows from the model's size, and not from its budget. So the runs of one size begin alike, and the target
is trained by the same rules as the ladder that forecasts it.
"""

import dataclasses
import math
from typing import Any

from MaxText.errors import Refusal
from MaxText.experiments.shapes import Shape
from MaxText.pyconfig import Config
from MaxText.pyconfig.files import defaults
from MaxText.training.job import batch_plan
from MaxText.training.schedule import REFERENCE_KEYS, Size, rate_factor

USUAL_RATIO = 40  # Tokens for each unit of `Shape.working_size`, in the middle of a ladder.
_BATCH_POWER = 0.5  # The batch grows as this power of the model's size.
_SHORTEST_SHARE = 1 / 4  # About how long a size's shortest run is, next to its usual one.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The user's keys, and the model that they suit."""

    config: Config
    reference: Shape
    devices: int  # For which the user's batch keys count.

    def __post_init__(self) -> None:
        config = self.config
        if config.phases.phases or config.phases.enable_rampup_batch_size:
            raise Refusal("forecast cannot carry phases or a ramp-up to other sizes. Leave them out.")
        if config.checkpoint.weights_path:
            raise Refusal(
                "forecast trains models from scratch. Leave load_parameters_path and load_full_state_path out."
            )
        if config.planning.auto_config:
            raise Refusal("forecast chooses the batch and the learning rate, as auto_config would. Leave that out.")

    def keys(self, shape: Shape, tokens: float, devices: int) -> dict[str, Any]:
        """Returns the keys that train this model on about this many tokens, on this many devices."""
        batch = self._batch(shape, devices)
        batch_tokens = batch["global_batch_size"] * self.config.batch.max_target_length
        usual_steps = USUAL_RATIO * shape.working_size / batch_tokens
        size = Size(shape.spec.embed, len(shape.spec.blocks), batch_tokens, usual_steps)
        optimizer = self.config.optimizer
        rate = optimizer.learning_rate * rate_factor(optimizer.model_copy(update=self._references()), size)
        steps = max(round(tokens / batch_tokens), 1)
        keys = shape.keys | batch | {"learning_rate": float(f"{rate:.3g}"), "steps": steps}
        keys |= dict.fromkeys(REFERENCE_KEYS, 0) | {"max_train_tokens": 0, "learning_rate_schedule_steps": -1}
        if self.config.run.eval_steps > 0 and not self.config.batch.eval_per_device_batch_size:
            keys["eval_per_device_batch_size"] = self.config.batch.per_device_batch_size  # It decides what is scored.
        if optimizer.lr_schedule_type == "wsd" and optimizer.warmup_steps == -1:
            warmup = round(optimizer.warmup_steps_fraction * _SHORTEST_SHARE * usual_steps)
            keys |= {
                "warmup_steps": min(warmup, steps // 2),
                "warmup_steps_fraction": defaults()["warmup_steps_fraction"],
            }
        return keys

    def _batch(self, shape: Shape, devices: int) -> dict[str, Any]:
        """No device gets more sequences at once than the user gave it."""
        own = batch_plan(self.config, self.devices)
        per_device = own.rows * (shape.working_size / self.reference.working_size) ** _BATCH_POWER / devices
        most = self.config.batch.per_device_batch_size
        unit = min(most, 1)  # A fraction goes with a mesh whose devices share a sequence.
        accumulation = max(math.ceil(round(per_device / unit) * unit / most), 1)
        micro = max(round(per_device / accumulation / unit), 1) * unit
        rows = accumulation * max(int(micro * devices + 1e-9), 1)
        return {"per_device_batch_size": micro, "gradient_accumulation_steps": 1, "global_batch_size": rows}

    def _references(self) -> dict[str, Any]:
        """Returns the `lr_reference_*` keys: the user's own if any is set, and else those of the reference model."""
        if any(getattr(self.config.optimizer, key) for key in REFERENCE_KEYS):
            return {}
        spec = self.reference.spec
        tokens = batch_plan(self.config, self.devices).tokens
        size = Size(spec.embed, len(spec.blocks), tokens, USUAL_RATIO * self.reference.working_size / tokens)
        return dict(zip(REFERENCE_KEYS, size, strict=True))
