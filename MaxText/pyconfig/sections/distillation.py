"""Training on a teacher's predictions."""

from typing import Annotated

from MaxText.pyconfig.section import Count, PositiveFloat, Section, Share, Trait
from MaxText.pyconfig.sections.preference import WITHOUT_DPO
from MaxText.pyconfig.usage import Condition, needs

_WITH_TEACHER = needs("distill_teacher_path")
_WITH_EVERY_HOST_READING = Condition(
    "with expansion_factor_real_data", lambda keys: keys["expansion_factor_real_data"] <= 1, "Leave one out."
)


class DistillationKeys(Section):
    """The teacher, and how its predictions enter the loss."""

    traits = {Trait.COMPILED}

    distill_teacher_path: Annotated[str, Trait.GUARDED, WITHOUT_DPO]
    distill_alpha: Annotated[Share, _WITH_TEACHER]
    distill_temperature: Annotated[PositiveFloat, _WITH_TEACHER]
    distill_top_k: Annotated[Count, _WITH_TEACHER, _WITH_EVERY_HOST_READING]
