"""What every source of real data does around its batches."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from MaxText import console
from MaxText.data.batch import Batch, BatchWithState, HostShard, Source, State
from MaxText.data.usage import by_source
from MaxText.errors import Refusal, RunFailure

_FORMAT = 1


@dataclasses.dataclass
class TrainingLoader:
    """A run goes on in the way that it began, streamed or not, even if a token cache has come or gone since."""

    fresh: Source
    resumed: Mapping[str, Callable[[], Source]]  # By a field that only its kind of state has.
    passes: int = 0
    hosts_per_reader: int = 1

    def __post_init__(self) -> None:
        self.packed = self.fresh.packed

    def batches(self, share: HostShard, states: Sequence[State] = ()) -> Iterator[BatchWithState]:
        source, states = self.fresh, [state for state in states if state]  # A host that reads nothing saves nothing.
        if states:
            if states[0].get("format", 0) > _FORMAT:
                raise Refusal("The checkpoint's data position was written by a newer maxloom. Upgrade maxloom.")
            if not (kind := next((kind for kind in self.resumed if kind in states[0]), None)):
                raise Refusal(
                    "The checkpoint's data position does not belong to this kind of data. Use a new run_name."
                )
            source = self.resumed[kind]()
        with _closing(source.batches(share, states)) as deliveries:
            yield (delivery := next(deliveries))
            told = {name: int(passes) for name, passes in by_source(delivery.metrics, "passes").items()}
            with _failing_the_run():
                for delivery in deliveries:
                    for name, passes in by_source(delivery.metrics, "passes").items():
                        if passes >= told[name] + 1:
                            told[name], of = int(passes), f" over {name}" if name else ""
                            then = "it was the last" if told[name] == self.passes else "the next one begins"
                            console.say(f"data: pass {told[name]}{of} is read; {then}")
                    yield delivery


@dataclasses.dataclass
class EvaluationLoader:
    """Gives the first `max_tokens` targets of a source, or all if that is 0. They are the same for any batch size."""

    source: Source
    max_tokens: int
    hosts_per_reader: int = 1

    def __post_init__(self) -> None:
        self.packed = self.source.packed

    def batches(self, share: HostShard, states: Sequence[State] = ()) -> Iterator[BatchWithState]:
        read = HostShard.whole(share.total) if self.max_tokens else share
        with _closing(self.source.batches(read)) as deliveries, _failing_the_run():
            if not self.max_tokens:
                yield from deliveries
            left = self.max_tokens
            for batch, _, _ in deliveries:
                counted = np.cumsum(batch.loss_weights > 0).reshape(batch.loss_weights.shape)
                batch.loss_weights[counted > left] = 0
                left -= min(int(counted[-1, -1]), left)
                yield BatchWithState(Batch(*(array[list(share.rows)] for array in batch)), {}, {})


def _closing(deliveries: Iterator[BatchWithState]) -> contextlib.closing[Generator[BatchWithState, None, None]]:
    return contextlib.closing(cast(Generator[BatchWithState, None, None], deliveries))


@contextlib.contextmanager
def _failing_the_run() -> Iterator[None]:
    """Readers refuse bad data. Once training has begun, that is a failure of the run."""
    try:
        yield
    except Refusal as refusal:
        raise RunFailure(str(refusal)) from None
    except OSError as error:
        raise RunFailure(f"The data can no longer be read: {error}. Restore it, and start again to resume.") from None
