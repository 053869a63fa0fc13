"""The interval around a difference in loss. It counts two kinds of noise: of the seeds, and of the documents."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

# With one run a side, nothing measures the seeds' noise. These cover what tiny models show, which have the most.
# docs/reference/performance.md has the figures.
_LEAST_DEVIATION = 0.015  # As a share of the loss.
_SHARE_OF_LATE_GAIN = 0.12
_QUANTILE = 0.975


class Paired(NamedTuple):
    """One evaluation set, as both sides have scored it."""

    first: np.ndarray  # The summed losses, [runs of A, documents].
    second: np.ndarray  # [runs of B, documents].
    sizes: np.ndarray  # [documents], in tokens or in bytes.

    def losses(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each run's loss, for each side."""
        return self.first.sum(axis=1) / self.sizes.sum(), self.second.sum(axis=1) / self.sizes.sum()


def assumed_deviation(late_gain: float) -> float:
    """Returns the seeds' noise as a share of the loss. A seed puts a run ahead or behind, so a steep curve has more."""
    return max(_LEAST_DEVIATION, _SHARE_OF_LATE_GAIN * late_gain)


def seed_margin(first: np.ndarray, second: np.ndarray, assumed: float) -> float:
    """Returns half the 95% interval that the seeds leave around the difference of two sides' mean losses.

    The `assumed` deviation serves only where neither side has a second run.
    """
    freedom = len(first) + len(second) - 2
    shares = 1 / len(first) + 1 / len(second)
    if not freedom:
        deviation = assumed * (first[0] + second[0]) / 2
        return stats.norm.ppf(_QUANTILE) * deviation * math.sqrt(shares)
    variance = shares * sum(len(side) * side.var() for side in (first, second)) / freedom
    if min(len(first), len(second)) > 1:  # Pooling would hide a side that has fewer seeds and more noise.
        variance = max(variance, sum(side.var(ddof=1) / len(side) for side in (first, second)))
    return stats.t.ppf(_QUANTILE, freedom) * math.sqrt(variance)


def document_margin(sets: Sequence[Paired]) -> float:
    """Returns half the 95% interval that the choice of documents leaves around the mean difference over the sets.

    Both sides find the same documents hard, so only the scatter of each document's difference counts.
    """
    squares = 0.0
    for first, second, sizes in sets:
        if (count := len(sizes)) > 1:
            differences = second.mean(axis=0) - first.mean(axis=0)
            residuals = differences - sizes * differences.sum() / sizes.sum()
            variance = count / (count - 1) * np.square(residuals).sum() / sizes.sum() ** 2
            squares += stats.t.ppf(_QUANTILE, count - 1) ** 2 * variance
    return math.sqrt(squares) / max(len(sets), 1)
