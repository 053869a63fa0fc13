"""Preference tuning."""

from typing import Annotated

from MaxText.pyconfig.section import PositiveFloat, Rate, Section, Trait
from MaxText.pyconfig.usage import Condition, needs

WITHOUT_DPO = Condition("with use_dpo=true", lambda keys: not keys["use_dpo"], "Leave it out.")


class PreferenceKeys(Section):
    """Direct preference optimization (DPO)."""

    traits = {Trait.COMPILED}

    use_dpo: Annotated[bool, Trait.DATA_ORDER]
    dpo_beta: Annotated[PositiveFloat, needs("use_dpo")]
    dpo_label_smoothing: Annotated[Rate, needs("use_dpo")]
