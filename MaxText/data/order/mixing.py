"""Which source each sequence of a mixture comes from, as a function of the sequence's number."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

_WEIGHT_SCALE = 2**40  # Weights become integers, so that every machine rounds alike.


class _Phase(NamedTuple):
    """A stretch of the mixture in which the same sources take part."""

    start: int  # The number of its first sequence.
    before: list[int]  # How many sequences each source gave in earlier phases.
    weights: list[int]  # 0 for a source that has dropped out.

    def counts(self, number: int) -> list[int]:
        """Returns how many of the sequences before `number` each source gave.

        The first source takes its share of the sequences, the second its share of those that are left, and so on.
        """
        counts = []
        sequences_left = number - self.start
        weight_left = sum(self.weights)
        for before, weight in zip(self.before, self.weights, strict=True):
            taken = _share(sequences_left, weight, weight_left)
            counts.append(before + taken)
            sequences_left -= taken
            weight_left -= weight
        return counts

    def locate(self, number: int) -> tuple[int, int]:
        """Returns the source whose count rises with sequence `number`, and that count."""
        sequences_left = number - self.start
        weight_left = sum(self.weights)
        for source, weight in enumerate(self.weights):
            taken = _share(sequences_left, weight, weight_left)
            if _share(sequences_left + 1, weight, weight_left) > taken:
                return source, self.before[source] + taken
            sequences_left -= taken
            weight_left -= weight
        raise IndexError(number)


class Interleaving:
    """A mixture in which the sources alternate, so that any stretch of it has their weights.

    A source that reaches its limit drops out, and the others go on.
    """

    def __init__(self, weights: Sequence[float], limits: Sequence[int] | None, before: Sequence[int] = ()) -> None:
        """`limits` has the sequences that each source may give in all, and `before` those that it has given already."""
        before = list(before) or [0] * len(weights)
        scaled = [max(round(weight / sum(weights) * _WEIGHT_SCALE), 1) for weight in weights]
        self._phases = [_Phase(sum(before), before, scaled)]
        self.total = 2**62  # The number of sequences.
        if limits:
            limits = [max(limit, given) for limit, given in zip(limits, before, strict=True)]
            self.total = sum(limits)
            while self._phases[-1].start < self.total:
                self._phases.append(_next_phase(self._phases[-1], limits))
        self._starts = [phase.start for phase in self._phases]

    def counts(self, number: int) -> list[int]:
        """Returns how many of the sequences before `number` each source gave."""
        return self._phase_of(number).counts(number)

    def locate(self, number: int) -> tuple[int, int]:
        """Returns the source of a sequence, and the sequence's number within that source."""
        if len(self._phases[0].weights) == 1:
            return 0, number
        return self._phase_of(number).locate(number)

    def _phase_of(self, number: int) -> _Phase:
        return self._phases[bisect.bisect_right(self._starts, number) - 1]


def _next_phase(phase: _Phase, limits: Sequence[int]) -> _Phase:
    """Returns the phase that begins when a source of this one reaches its limit."""

    def is_over(number: int) -> bool:
        sources = zip(phase.counts(number), limits, phase.weights, strict=True)
        return any(weight > 0 and count >= limit for count, limit, weight in sources)

    end = bisect.bisect_left(range(sum(limits) + 1), True, lo=phase.start, key=is_over)
    counts = phase.counts(end)
    sources = zip(counts, limits, phase.weights, strict=True)
    return _Phase(end, counts, [weight if count < limit else 0 for count, limit, weight in sources])


def _share(sequences: int, weight: int, total_weight: int) -> int:
    """Returns sequences * weight / total_weight, rounded half up."""
    if not weight:
        return 0
    return (2 * sequences * weight + total_weight) // (2 * total_weight)
