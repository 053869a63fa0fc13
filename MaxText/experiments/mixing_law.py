"""How a set's loss follows the weights of the sources, and the weights that are best under such laws.

A source's tokens count for a set in part. The loss falls with the log of the share that counts:
loss = level - slope * log(transfer . weights).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

_LEAST_SHARE = 1e-9
_PULL = 1e-3  # Towards equal transfer, in loss. It settles what few trials leave open.


class MixingLaw(NamedTuple):
    """The law of one evaluation set."""

    level: float
    slope: float
    transfer: np.ndarray  # [sources], adding up to 1.

    @classmethod
    def fit(cls, weights: np.ndarray, losses: np.ndarray) -> "MixingLaw":
        """Takes `weights` [trials, sources], whose rows add up to 1, and `losses` [trials]."""
        sources = weights.shape[1]

        def law_of(point: np.ndarray) -> MixingLaw:
            return cls(point[0], point[1], special.softmax(point[2:]))

        def residuals(point: np.ndarray) -> np.ndarray:
            return np.concatenate([law_of(point).loss(weights) - losses, _PULL * point[2:]])

        trend = np.linalg.lstsq(weights, losses - losses.mean())[0]
        direction = -(trend - trend.mean()) / (np.ptp(trend) or 1)
        spread = np.ptp(losses) + _LEAST_SHARE
        starts = [[losses.mean() - spread, spread, *(scale * direction)] for scale in (1, 4)]
        lowest = [-np.inf, 0, *[-np.inf] * sources]
        results = [optimize.least_squares(residuals, start, bounds=(lowest, np.inf)) for start in starts]
        return law_of(min(results, key=lambda result: result.cost).x)

    def loss(self, weights: np.ndarray) -> np.ndarray:
        return self.level - self.slope * np.log(np.maximum(weights @ self.transfer, _LEAST_SHARE))


def best_weights(laws: Sequence[MixingLaw], lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Returns the weights with the lowest mean loss, within these bounds. The problem is convex."""
    start = lowest + (highest - lowest) * (1 - lowest.sum()) / max((highest - lowest).sum(), _LEAST_SHARE)
    result = optimize.minimize(
        lambda weights: np.mean([law.loss(weights) for law in laws]),
        start,
        method="SLSQP",
        bounds=optimize.Bounds(lowest, highest),
        constraints=optimize.LinearConstraint(np.ones(len(start)), 1, 1),
        options={"ftol": 1e-10, "maxiter": 500},
    )
    return np.clip(result.x, lowest, highest)


def held_out_error(weights: np.ndarray, losses: np.ndarray, groups: np.ndarray) -> float:
    """Returns the typical error in the mean of `losses` [trials, sets], when each group is predicted by the others."""
    errors = []
    for group in np.unique(groups):
        held = groups == group
        laws = [MixingLaw.fit(weights[~held], own) for own in losses[~held].T]
        errors += list(np.mean([law.loss(weights[held]) for law in laws], axis=0) - losses[held].mean(axis=1))
    return float(np.sqrt(np.mean(np.square(errors))))
