"""Lets an evaluation show its progress, and be cut short."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from MaxText import activity
from MaxText.parallel import hosts
from MaxText.training.stopping import Stop

Item = TypeVar("Item")


class CutShort(Exception):
    """The run has to stop, so the evaluation ends without a result. It is raised on all hosts."""


@dataclasses.dataclass(frozen=True)
class EvalProgress:
    """Hands out the batches of an evaluation. All hosts must take them together."""

    stop: Stop | None = None  # None outside training, where a signal simply ends the command.

    def __call__(self, batches: Iterable[Item], title: str, total: int | None = None) -> Iterator[Item]:
        hidden = None if hosts.is_first() else True  # With None, tqdm shows the bar on a terminal only.
        allowed = self.stop.until_asked(iter(batches)) if self.stop else batches
        for batch in tqdm(allowed, title, total, leave=False, unit="batch", disable=hidden):
            activity.advance()
            yield batch
        if self.stop and self.stop.agreed:
            raise CutShort
