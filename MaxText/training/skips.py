"""The steps whose batches make no update."""

import dataclasses
from collections.abc import Iterable, Sequence


@dataclasses.dataclass(frozen=True)
class Skips:
    """A set of steps, as the fewest ranges [first, last] in rising order."""

    ranges: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, ranges: Iterable[Sequence[int]]) -> "Skips":
        """Takes ranges in any order, which may overlap."""
        merged: list[tuple[int, int]] = []
        for first, last in sorted(map(tuple, ranges)):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(merged[-1][1], last))
            else:
                merged.append((first, last))
        return cls(tuple(merged))

    def __contains__(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.ranges)

    def until(self, step: int) -> "Skips":
        """Returns those up to and with this step."""
        return Skips(tuple((first, min(last, step)) for first, last in self.ranges if first <= step))
