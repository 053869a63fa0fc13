"""Preference tuning."""

from typing import Annotated

from MaxText.pyconfig.section import PositiveFloat, Rate, Section
from MaxText.pyconfig.traits import Trait


class PreferenceKeys(Section):
    """Direct preference optimization (DPO)."""

    traits = {Trait.COMPILED}

    use_dpo: Annotated[bool, Trait.DATA_ORDER]
    dpo_beta: PositiveFloat
    dpo_label_smoothing: Rate

    def check(self) -> None:
        self.need("use_dpo", "dpo_beta", "dpo_label_smoothing")
