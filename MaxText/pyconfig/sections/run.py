"""The run as a whole, and its batch."""

from typing import Annotated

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
from MaxText.pyconfig.traits import Trait
from MaxText.pyconfig.usage import Condition

EVALUATING = Condition("without eval_interval", lambda keys: keys["eval_interval"] > 0 or keys["eval_tasks"])


class RunKeys(Section):
    """The run's name, length, seed and evaluation period."""

    run_name: str
    base_output_directory: str
    model_name: str
    steps: PositiveOrUnset
    max_train_tokens: Count
    init_weights_seed: Annotated[Seed, Trait.COMPILED]
    enable_dropout: Annotated[bool, Trait.COMPILED]
    eval_interval: CountOrUnset
    eval_steps: Annotated[CountOrUnset, EVALUATING]
    target_eval_loss: NonNegative
    reuse_example_batch: bool
    log_config: bool
    plugins: Annotated[tuple[str, ...], Trait.COMPILED]

    def check(self) -> None:
        if "/" in self.run_name or self.run_name in (".", ".."):
            raise Refusal(f"run_name={self.run_name} is a path. Put the folders in base_output_directory.")
        if self.target_eval_loss and self.eval_interval <= 0:
            raise Refusal("target_eval_loss is set, but nothing is evaluated. Set eval_interval.")


class BatchKeys(Section):
    """The size of a batch, in sequences and in tokens."""

    per_device_batch_size: Annotated[PositiveFloat, Trait.PER_CALL]
    eval_per_device_batch_size: Annotated[Float, EVALUATING]
    gradient_accumulation_steps: Positive
    global_batch_size: Annotated[Count, Trait.GUARDED]
    max_target_length: Annotated[Positive, Trait.DATA_ORDER, Trait.PER_CALL]
