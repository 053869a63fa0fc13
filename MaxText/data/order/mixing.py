"""Which source each row of a mixture comes from, as a function of the row's number."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple


class _Phase(NamedTuple):
    start: int
    before: list[int]  # Rows that each source gave in earlier phases.
    weights: list[int]


class Interleaving:
    """Sources take turns, so any stretch of rows has their weights. One that reaches its limit drops out."""

    def __init__(self, weights: Sequence[float], limits: Sequence[int] | None, before: Sequence[int] = ()) -> None:
        """`before` has the rows that each source has given already."""
        before = list(before) or [0] * len(weights)
        limits = limits and list(map(max, limits, before))
        self.total = sum(limits) if limits else 2**62
        whole = [max(round(weight / sum(weights) * 2**40), 1) for weight in weights]
        self._phases = [_Phase(sum(before), before, whole)]
        while limits and (phase := self._phases[-1]).start < self.total:

            def is_over(row: int, phase: _Phase = phase) -> bool:
                counts = zip(_counts(phase, row), limits, phase.weights, strict=True)
                return any(weight and count >= limit for count, limit, weight in counts)

            end = bisect.bisect_left(range(self.total + 1), True, phase.start, key=is_over)
            before = _counts(phase, end)
            left = [weight * (count < limit) for weight, count, limit in zip(whole, before, limits, strict=True)]
            self._phases.append(_Phase(end, before, left))
        self._starts = [phase.start for phase in self._phases]

    def counts(self, row: int) -> list[int]:
        """How many of the rows before `row` each source gave."""
        return _counts(self._phases[bisect.bisect_right(self._starts, row) - 1], row)

    def locate(self, row: int) -> tuple[int, int]:
        """The source of a row, and the row's number there."""
        phase = self._phases[bisect.bisect_right(self._starts, row) - 1]
        row, rest = row - phase.start, sum(phase.weights)
        for source, weight in enumerate(phase.weights):
            taken = _share(row, weight, rest)
            if _share(row + 1, weight, rest) > taken:
                return source, phase.before[source] + taken
            row, rest = row - taken, rest - weight
        raise IndexError(row)


def _counts(phase: _Phase, row: int) -> list[int]:
    """Each source takes its share of the rows that those before it left."""
    counts, row, rest = [], row - phase.start, sum(phase.weights)
    for before, weight in zip(phase.before, phase.weights, strict=True):
        taken = _share(row, weight, rest)
        counts.append(before + taken)
        row, rest = row - taken, rest - weight
    return counts


def _share(rows: int, weight: int, total: int) -> int:
    return weight and (2 * rows * weight + total) // (2 * total)
