"""Sweeps, comparisons and forecasts."""

import math
from typing import Annotated, Any

from MaxText.errors import Refusal
from MaxText.pyconfig.section import Count, CountOrUnset, NonNegative, Positive, PositiveFloat, Section, Without
from MaxText.pyconfig.usage import Condition

MOST_TRIALS = 1000  # Slurm's largest array, by default.

_NOT_IN_TRAINING = Condition("on one training run", lambda _: False)
_NOT_ONE_RUN = Condition("on `maxloom train`", lambda _: False, "Use `maxloom sweep`.")
_MakesTrials = Without(_NOT_IN_TRAINING)


class ExperimentKeys(Section):
    """The keys of `sweep`, `compare` and `forecast`."""

    conditions = (_NOT_IN_TRAINING,)

    sweep: Annotated[dict[str, Any] | tuple[dict[str, Any], ...], _MakesTrials, _NOT_ONE_RUN]
    sweep_seeds: Annotated[Positive, _MakesTrials, _NOT_ONE_RUN]
    sweep_mixtures: Annotated[Count, _MakesTrials, _NOT_ONE_RUN]
    sweep_trial: CountOrUnset
    mixture_max_epochs: PositiveFloat
    compare_runs: tuple[str, ...]
    compare_output_file: str
    ladder_flops: tuple[PositiveFloat, ...]
    forecast_results_file: str
    forecast_output_file: str
    target_flops: NonNegative
    target_parameters: NonNegative
    target_tokens: NonNegative

    @property
    def grid(self) -> dict[str, list[Any]]:
        """The values of each key of `sweep`, where a lone value is a list of one. Empty for a list of variants."""
        if not isinstance(self.sweep, dict):
            return {}
        return {
            key: list(values) if isinstance(values, list | tuple) else [values] for key, values in self.sweep.items()
        }

    @property
    def is_sweep(self) -> bool:
        return bool(self.sweep or self.sweep_mixtures or self.sweep_seeds > 1)

    @property
    def trial_count(self) -> int:
        variants = math.prod(map(len, self.grid.values())) if self.grid else len(self.sweep)
        return (self.sweep_mixtures or variants or 1) * self.sweep_seeds

    def check(self) -> None:
        for key, values in self.grid.items():
            if not values:
                raise Refusal(f"sweep has no value for {key}. List some, or leave the key out.")
        if self.sweep and self.sweep_mixtures:
            raise Refusal("sweep and sweep_mixtures both say what to try. Keep one.")
        if self.trial_count > MOST_TRIALS:
            raise Refusal(f"The sweep has {self.trial_count:,} trials, and {MOST_TRIALS:,} is the limit. Split it.")
        if self.sweep_trial >= self.trial_count:
            raise Refusal(f"sweep_trial={self.sweep_trial}, but the trials are 0 to {self.trial_count - 1}. Lower it.")
