"""The run as a whole, its batch and its phases."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict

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
    Trait,
)
from MaxText.pyconfig.usage import Condition, only_with

EVALUATING = Condition("without eval_interval", lambda keys: keys["eval_interval"] > 0 or keys["eval_tasks"])
_RAMPING_UP = only_with("enable_rampup_batch_size", True, changes_results=True)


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


class PhaseEntry(BaseModel):
    """One entry of `phases`. Its further fields are keys, which `pyconfig/phases.py` checks."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    start_step: Count
    # These two happen once, as the phase starts. Keys stay until a later phase changes them.
    restart_data: bool = False
    rewarmup_steps: Count = 0

    @property
    def keys(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class PhaseKeys(Section):
    """The phases, and the ramp-up of the batch."""

    phases: tuple[PhaseEntry, ...]
    restart_data: bool
    enable_rampup_batch_size: bool
    per_device_batch_size_start: Annotated[PositiveFloat, _RAMPING_UP]
    per_device_batch_size_increment: Annotated[PositiveFloat, _RAMPING_UP]
    global_rampup_samples: Annotated[Positive, _RAMPING_UP]

    def check(self) -> None:
        starts = [entry.start_step for entry in self.phases]
        if starts != sorted(set(starts)):
            raise Refusal(f"phases has the start steps {starts}. Each must be later than the one before it.")
