"""Remembers where a run has diverged, so that a scheduler does not replay the same divergence again and again."""

import contextlib
import json
from collections.abc import Iterator, Sequence

import xxhash

from MaxText.data.build.loaders import Data
from MaxText.errors import Divergence, Refusal, RepeatedDivergence
from MaxText.parallel import hosts
from MaxText.store.run_store import Record, RunStore
from MaxText.training.job import Job
from MaxText.training.loop import Progress


class _Diverged(Record):
    """The steps at which a run has diverged, and a digest of the settings that it had."""

    FILE = "divergences.json"
    IF_REMOVED = "a restart is tried again"

    settings: str
    steps: list[int]


class Divergences:
    """The steps at which the run has diverged with today's keys, data and devices. The first host keeps the file."""

    def __init__(self, folder: RunStore, job: Job, data: Sequence[Data]) -> None:
        self._folder = folder
        settings = [job.config.flat(), [dict(own.identity) for own in data], len(job.devices)]
        self._digest = xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())

    def check(self) -> None:
        """Refuses a run that has diverged twice at the same step."""
        steps = hosts.from_first(self._steps)
        if twice := [step for step in steps if steps.count(step) > 1]:
            raise hosts.known_to_all(RepeatedDivergence(self._message(twice[0])))

    @contextlib.contextmanager
    def recording(self, progress: Progress) -> Iterator[None]:
        """Notes a divergence. The second at one step ends the run as a refusal, which no scheduler restarts."""
        try:
            yield
        except Divergence as divergence:
            step = progress.steps - 1
            if hosts.from_first(self._add, step) > 1:
                raise RepeatedDivergence(f"{divergence}\n{self._message(step)}") from None
            raise

    def _steps(self) -> list[int]:
        with contextlib.suppress(Refusal):  # Without the file, a restart is merely tried.
            record = self._folder.read(_Diverged)
            if record and record.settings == self._digest:
                return record.steps
        return []

    def _add(self, step: int) -> int:
        steps = [*self._steps(), step]
        with contextlib.suppress(OSError):  # The divergence is what has to be told.
            self._folder.write(_Diverged(settings=self._digest, steps=steps))
        return steps.count(step)

    def _message(self, step: int) -> str:
        return (
            f"This run has diverged twice at step {step} with the same keys, so a restart would too. "
            f"Change a key, such as learning_rate, or remove {self._folder.path / _Diverged.FILE} to try again."
        )
