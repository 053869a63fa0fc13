"""The update rule and its schedule."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from MaxText.pyconfig.section import (
    Count,
    CountOrUnset,
    NonNegative,
    Positive,
    PositiveFloat,
    PositiveOrUnset,
    Rate,
    Section,
    Share,
    Trait,
)
from MaxText.pyconfig.sections.preference import WITHOUT_DPO
from MaxText.pyconfig.usage import Condition, only_with

_WSD = only_with("lr_schedule_type", "wsd", changes_results=True)
_MUON = only_with("opt_type", "muon", changes_results=True)
_DECAYING = Condition("with lr_schedule_type=constant", lambda keys: keys["lr_schedule_type"] != "constant")
_NO_WARMUP_STEPS = Condition("with warmup_steps, which replaces it", lambda keys: keys["warmup_steps"] == -1)
_NO_DECAY_STEPS = Condition("with wsd_decay_steps, which replaces it", lambda keys: keys["wsd_decay_steps"] == -1)
# The optimizer that `opt_type` names says which of these it has.
FIRST_MOMENT = Condition("under this opt_type, which has no momentum")
SECOND_MOMENT = Condition("under this opt_type, which has no second moment")
WEIGHT_DECAY = Condition("under this opt_type, which has no weight decay")


class ParamGroup(BaseModel):
    """One entry of `param_groups`. What it leaves unset is as for all other weights."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True)

    match: Annotated[str, Field(min_length=1)]  # A role, or else a regular expression.
    learning_rate_scale: NonNegative = 1.0
    weight_decay: NonNegative | None = None
    b1: Rate | None = None
    b2: Rate | None = None


class OptimizerKeys(Section):
    """The optimizer and the learning rate schedule."""

    traits = {Trait.COMPILED}

    opt_type: Annotated[str, Trait.GUARDED]  # A name from `training/optimizers/`.
    learning_rate: NonNegative
    lr_reference_width: Count
    lr_reference_layers: Count
    lr_reference_batch_tokens: Count
    lr_reference_steps: Count
    lr_schedule_type: Literal["cosine", "wsd", "linear", "constant"]
    cosine_learning_rate_final_fraction: Annotated[Share, _DECAYING]
    wsd_decay_steps_fraction: Annotated[Share, _WSD, _NO_DECAY_STEPS]
    wsd_decay_steps: Annotated[PositiveOrUnset, _WSD]
    wsd_decay_style: Annotated[Literal["linear", "cosine", "sqrt"], _WSD]
    warmup_steps_fraction: Annotated[Share, _NO_WARMUP_STEPS]
    warmup_steps: CountOrUnset
    rewarmup_steps: Count
    learning_rate_schedule_steps: PositiveOrUnset
    learning_rate_ramp: tuple[()] | tuple[Count, Positive, NonNegative]
    gradient_clipping_threshold: NonNegative
    adam_b1: Annotated[Rate, FIRST_MOMENT]
    adam_b2: Annotated[Rate, SECOND_MOMENT]
    adam_eps: Annotated[NonNegative, SECOND_MOMENT]
    adam_eps_root: Annotated[NonNegative, SECOND_MOMENT]
    adam_weight_decay: Annotated[NonNegative, WEIGHT_DECAY]
    adamw_mask: Annotated[tuple[str, ...], WEIGHT_DECAY]
    param_groups: tuple[ParamGroup, ...]
    muon_beta: Annotated[Rate, _MUON]
    muon_weight_decay: Annotated[NonNegative | None, _MUON]
    muon_consistent_rms: Annotated[PositiveFloat | None, _MUON]
    muon_include_mtp: Annotated[bool, Trait.GUARDED]
    use_qk_clip: bool
    qk_clip_threshold: Annotated[PositiveFloat, only_with("use_qk_clip", True, changes_results=True)]
    mu_dtype: Annotated[Literal["", "float32", "bfloat16"], FIRST_MOMENT]
    grad_dtype: Literal["float32", "bfloat16"]
    trainable_parameters_mask: Annotated[tuple[str, ...], Trait.GUARDED]
    frozen_weight_dtype: Annotated[Literal["", "float32", "bfloat16"], Trait.GUARDED]
    hf_weight_units: Annotated[bool, Trait.GUARDED]
    padding_idx: Annotated[CountOrUnset, Trait.GUARDED]
    z_loss_multiplier: Annotated[NonNegative, WITHOUT_DPO]
    ema_decay: Rate
