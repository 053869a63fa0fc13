"""Preference tuning."""

from MaxText.pyconfig.section import PositiveFloat, Rate, Section


class PreferenceKeys(Section):
    use_dpo: bool
    dpo_beta: PositiveFloat
    dpo_label_smoothing: Rate

    def check(self) -> None:
        self.need("use_dpo", "dpo_beta", "dpo_label_smoothing")
