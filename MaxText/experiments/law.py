"""The scaling law, loss = E + (A / parameters^a + B / tokens^b)^c: its fit, its check, and its interval.

The law's form errs by more than the fit's noise. So the form is chosen, and the interval is sized, by how well the
smaller runs predict the largest.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import optimize, stats

from MaxText.errors import Refusal

_MOST_UNKNOWNS = 5
_FEWEST_RUNS = _MOST_UNKNOWNS + 1
_FEWEST_SIZES = 3
# The least ratios of the largest run to the smallest.
_LEAST_SPANS = {"parameters": 2, "tokens": 2, "compute": 4}
_FURTHEST_REACH = 3  # Past the largest run, in lengths of the ladder, on a log scale.
_FURTHEST_RATIO = 4  # How far the target's tokens per parameter may lie outside the ladder's.
_HUBER_DELTA = 0.01  # In log loss. A run that lies further off counts linearly, so one bad run cannot bend the law.
_EXPONENTS = (0.02, 2.0)
_CLEARLY_BETTER = 0.5  # The share of the held-out error below which a second exponent has earned its place.
_LEAST_DEVIATION = 0.004  # Of a forecast, in log loss. A few held-out runs may be hit by luck.
_REFITS = 24
# Tiny models saturate, and gain less from tokens than larger ones. A plain sum can only take that for a high floor,
# which shows as an exponent far above the 0.2 to 0.4 of published ladders.
_STEEPEST_SUM = 0.5

Form = Literal["one exponent", "two exponents", "joint"]  # a = b and c = 1; c = 1; a = b.


class Rung(NamedTuple):
    """One run of a ladder."""

    parameters: float
    tokens: float
    loss: float

    @property
    def compute(self) -> float:
        return self.parameters * self.tokens


class Law(NamedTuple):
    """E, A and B as their logarithms, and the exponents a, b and c."""

    log_floor: float
    log_of_parameters: float
    log_of_tokens: float
    parameter_exponent: float
    token_exponent: float
    power: float

    def log_loss(self, parameters: np.ndarray | float, tokens: np.ndarray | float) -> np.ndarray:
        of_parameters = self.log_of_parameters - self.parameter_exponent * np.log(parameters)
        of_tokens = self.log_of_tokens - self.token_exponent * np.log(tokens)
        return np.logaddexp(self.log_floor, self.power * np.logaddexp(of_parameters, of_tokens))

    def loss(self, parameters: float, tokens: float) -> float:
        return math.exp(self.log_loss(parameters, tokens))

    def __str__(self) -> str:
        floor, of_parameters, of_tokens = np.exp(self[:3])
        terms = (
            f"{of_parameters:.4g} / parameters^{self.parameter_exponent:.3f} "
            f"+ {of_tokens:.4g} / tokens^{self.token_exponent:.3f}"
        )
        if self.power != 1:
            terms = f"({terms})^{self.power:.3f}"
        return f"loss = {floor:.3f} + {terms}"


class Check(NamedTuple):
    """A held-out run, and what the other runs predict for it."""

    rung: Rung
    predicted: float
    reach: float  # How far it lies beyond those runs.

    @property
    def error(self) -> float:
        return math.log(self.predicted / self.rung.loss)


@dataclasses.dataclass(frozen=True)
class Fit:
    """A law, with what is needed to say how far it can be trusted."""

    rungs: Sequence[Rung]
    law: Law
    checks: Sequence[Check]
    refits: Sequence[Law]  # To the same runs, with their scatter drawn anew.

    @classmethod
    def of(cls, rungs: Sequence[Rung]) -> "Fit":
        rungs = sorted(rungs)
        check_ladder(rungs)
        form: Form = "joint" if _fit(rungs, "one exponent").parameter_exponent > _STEEPEST_SUM else "one exponent"
        checks = _checks(rungs, form)
        with_two = _checks(rungs, "two exponents")
        if _typical_error(with_two) < _CLEARLY_BETTER * _typical_error(checks):
            form, checks = "two exponents", with_two
        law = _fit(rungs, form)
        _check_loss_falls(rungs, law, checks)
        return cls(rungs, law, checks, _bootstrap(rungs, form, law))

    def interval(self, parameters: float, tokens: float) -> tuple[float, float]:
        """Returns a 95% interval for the loss of one run. It widens with the distance from the ladder."""
        usual_reach = max(float(np.mean([check.reach for check in self.checks])), math.log(2))
        growth = max(_reach(self.rungs, parameters, tokens) / usual_reach, 1)
        of_form = max(_typical_error(self.checks), _LEAST_DEVIATION) ** 2 * growth
        of_fit = np.var([law.log_loss(parameters, tokens) for law in self.refits], ddof=1)
        half = stats.t.ppf(0.975, len(self.checks)) * math.sqrt(of_form + of_fit)
        loss = self.law.loss(parameters, tokens)
        return loss * math.exp(-half), loss * math.exp(half)


def _check_loss_falls(rungs: Sequence[Rung], law: Law, checks: Sequence[Check]) -> None:
    smallest, *_, largest = sorted(rungs, key=lambda rung: rung.compute)
    gain = law.log_loss(*smallest[:2]) - law.log_loss(*largest[:2])
    if gain <= max(_typical_error(checks), _LEAST_DEVIATION):
        raise Refusal(
            "The loss does not fall with compute by more than the runs' scatter, so no law can be fitted.\n"
            "Check the learning rate, and that the data is not repeated often, or widen the ladder."
        )


def ratio_range(rungs: Sequence[Rung]) -> tuple[float, float]:
    """Returns the fewest and the most tokens per parameter that the ladder has tried."""
    ratios = [rung.tokens / rung.parameters for rung in rungs]
    return min(ratios), max(ratios)


def check_ladder(rungs: Sequence[Rung]) -> None:
    """Refuses a ladder that is too small or too narrow. It does not read the losses, so it can come before training."""
    runs = len({rung[:2] for rung in rungs})
    sizes = len({rung.parameters for rung in rungs})
    if runs < _FEWEST_RUNS or sizes < _FEWEST_SIZES:
        raise Refusal(
            f"The ladder has too few rungs: {runs} different run(s) of {sizes} model size(s). "
            f"A law needs {_FEWEST_RUNS} runs of {_FEWEST_SIZES} sizes. Add runs, or budgets to ladder_flops."
        )
    for name, least in _LEAST_SPANS.items():
        if (span := _span(rungs, name)) < least:
            raise Refusal(
                f"The ladder is too narrow: its runs differ in {name} by a factor of {span:.2f}, and a law needs "
                f"{least}. Add smaller or larger runs, or such budgets to ladder_flops."
            )


def check_target(rungs: Sequence[Rung], parameters: float, tokens: float) -> None:
    """Refuses a target of which the ladder says nothing."""
    span = _span(rungs, "compute")
    beyond = parameters * tokens / max(rung.compute for rung in rungs)
    if beyond > span**_FURTHEST_REACH:
        raise Refusal(
            f"The ladder is too narrow for this target: it spans a factor of {span:.3g} in compute, and the target "
            f"has {beyond:.3g} times its largest run's. Add larger runs, or such budgets to ladder_flops."
        )
    fewest, most = ratio_range(rungs)
    if not fewest / _FURTHEST_RATIO <= tokens / parameters <= most * _FURTHEST_RATIO:
        raise Refusal(
            f"The target has {tokens / parameters:.3g} tokens per parameter, but the ladder has only tried "
            f"{fewest:.3g} to {most:.3g}. Change the target, or add runs that are nearer to its ratio."
        )


def _span(rungs: Sequence[Rung], name: str) -> float:
    values = [getattr(rung, name) for rung in rungs]
    return max(values) / min(values)


def _reach(rungs: Sequence[Rung], parameters: float, tokens: float) -> float:
    """Returns the log of the largest factor by which a run lies outside the rungs: in size, tokens or compute."""
    target = Rung(parameters, tokens, math.nan)
    reach = 0.0
    for name in _LEAST_SPANS:
        values = [getattr(rung, name) for rung in rungs]
        own = getattr(target, name)
        reach = max(reach, math.log(own / max(values)), math.log(min(values) / own))
    return reach


def _checks(rungs: Sequence[Rung], form: Form) -> list[Check]:
    """Holds out the largest model, and then the quarter of the runs with the most compute."""
    largest = max(rung.parameters for rung in rungs)
    costly = np.quantile([rung.compute for rung in rungs], 0.75, method="higher")
    checks = []
    for held in ([rung.parameters == largest for rung in rungs], [rung.compute >= costly for rung in rungs]):
        rest = [rung for rung, is_held in zip(rungs, held, strict=True) if not is_held]
        if rest:
            law = _fit(rest, form)
            checks += [
                Check(rung, law.loss(*rung[:2]), _reach(rest, *rung[:2])) for rung in itertools.compress(rungs, held)
            ]
    return checks


def _bootstrap(rungs: Sequence[Rung], form: Form, law: Law) -> list[Law]:
    fitted = np.array([law.loss(*rung[:2]) for rung in rungs])
    # A fit lies nearer to its own runs than the truth does.
    scatter = np.log([rung.loss for rung in rungs] / fitted) * math.sqrt(len(rungs) / (len(rungs) - _MOST_UNKNOWNS))
    draws = fitted * np.exp(np.random.default_rng(0).choice(scatter, (_REFITS, len(rungs))))
    return [
        _fit([rung._replace(loss=loss) for rung, loss in zip(rungs, losses, strict=True)], form, near=law)
        for losses in draws
    ]


def _typical_error(checks: Sequence[Check]) -> float:
    return math.sqrt(np.mean([check.error**2 for check in checks]))


def _fit(rungs: Sequence[Rung], form: Form, near: Law | None = None) -> Law:
    """Returns the law of this form with the least Huber loss."""
    parameters, tokens, losses = np.array(rungs, np.float64).T
    # Counted from the ladder's middle, a coefficient hardly moves with its exponent, which the solver needs.
    centres = np.log([parameters, tokens]).mean(axis=1)

    def law_of(point: np.ndarray) -> Law:
        exponents = point[[3, 4 if form == "two exponents" else 3]]
        power = point[4] if form == "joint" else 1
        return Law(*map(float, (point[0], *(point[1:3] + exponents * centres), *exponents, power)))

    def residuals(point: np.ndarray) -> np.ndarray:
        return law_of(point).log_loss(parameters, tokens) - np.log(losses)

    if near:
        terms = np.array(near[1:3]) - np.array(near[3:5]) * centres
        last = near.power if form == "joint" else near.token_exponent
        starts = [[near.log_floor, *terms, near.parameter_exponent, last]]
    else:
        starts = []
        for share, exponent in ((0.2, 0.15), (0.5, 0.3), (0.8, 0.5)):
            floor = share * losses.min()
            term = math.log((losses.mean() - floor) / 2)
            starts.append([math.log(floor), term, term, exponent, 1 if form == "joint" else exponent])
    unknowns = 4 if form == "one exponent" else _MOST_UNKNOWNS
    bounds = np.transpose([(-20, 20)] * 3 + [_EXPONENTS] * (unknowns - 3))
    options = {"bounds": bounds, "loss": "soft_l1", "f_scale": _HUBER_DELTA, "max_nfev": 200}
    results = [optimize.least_squares(residuals, np.clip(start[:unknowns], *bounds), **options) for start in starts]
    return law_of(min(results, key=lambda result: result.cost).x)
