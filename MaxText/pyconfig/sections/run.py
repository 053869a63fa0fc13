"""The run as a whole, and its batch."""

from MaxText.errors import Refusal
from MaxText.pyconfig.section import (
    Count,
    CountOrUnset,
    Float,
    NonNegative,
    Positive,
    PositiveFloat,
    PositiveOrUnset,
    Section,
    Seed,
)


class RunKeys(Section):
    run_name: str
    base_output_directory: str
    model_name: str
    steps: PositiveOrUnset
    max_train_tokens: Count
    init_weights_seed: Seed
    enable_dropout: bool
    eval_interval: CountOrUnset
    eval_steps: CountOrUnset
    target_eval_loss: NonNegative
    reuse_example_batch: bool
    log_config: bool

    def check(self) -> None:
        if "/" in self.run_name or self.run_name in (".", ".."):
            raise Refusal(f"run_name={self.run_name} is a path. Put the folders in base_output_directory.")
        if self.target_eval_loss and self.eval_interval <= 0:
            raise Refusal("target_eval_loss is set, but nothing is evaluated. Set eval_interval.")


class BatchKeys(Section):
    per_device_batch_size: PositiveFloat
    eval_per_device_batch_size: Float
    gradient_accumulation_steps: Positive
    global_batch_size: Count
    max_target_length: Positive
