"""Preference tuning."""

from MaxText.pyconfig.section import NonNegative, Rate, Section, unbuilt


class PreferenceKeys(Section):
    use_dpo: bool
    dpo_beta: NonNegative
    dpo_label_smoothing: Rate

    refused = unbuilt("use_dpo dpo_beta dpo_label_smoothing")
