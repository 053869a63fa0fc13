"""The batches of a run whose data or batch size changes: each phase's source takes over from the one before."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

from MaxText import activity
from MaxText.data import places
from MaxText.data.batch import BatchWithState, State

PHASE = "learning/phase"  # The metric that counts the phases from 0, in a run that has several.


class Batches(Protocol):
    """Batches that are read until they are closed."""

    def __next__(self) -> BatchWithState: ...

    def close(self) -> None: ...


class PhaseData(NamedTuple):
    """How one phase reads."""

    start: int  # Its first step.
    open: Callable[[Sequence[State]], Batches]  # From each host's state.
    restarts: bool = False  # Its sources start afresh.


class PhasedBatches:
    """An iterator over the batches from `step` on. At a new phase, all hosts must ask for the next one together.

    A phase starts from just the states that a checkpoint would hold, so a resume there reads what the unbroken run did.
    """

    def __init__(
        self,
        phases: Sequence[PhaseData],
        step: int,
        states: Sequence[State],
        gather: Callable[[State], Sequence[State]],
    ) -> None:
        self._phases = phases
        self._step = step
        self._gather = gather
        self._index = max(index for index, phase in enumerate(phases) if phase.start <= step)
        self._states = states  # From which the current phase starts.
        self._batches: Batches | None = None
        self._last: BatchWithState | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BatchWithState:
        if self._last and any(phase.start == self._step for phase in self._phases):
            self._states = self._gather(self._last.state_to_save())
            self.close()
            self._index += 1
            with activity.doing(activity.SETTING_UP):
                self._last = next(self.open())
        else:
            self._last = next(self.open())
        self._step += 1
        if len(self._phases) == 1:
            return self._last
        return self._last._replace(metrics=self._last.metrics | {PHASE: self._index})

    def open(self) -> Batches:
        """Starts to read the current phase, unless that has begun."""
        if self._batches is None:
            phase = self._phases[self._index]
            restarts = phase.restarts and phase.start == self._step
            self._batches = phase.open(places.restarted(self._states) if restarts else self._states)
        return self._batches

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None
