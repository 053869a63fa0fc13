"""The loaders of real data: what training and evaluation each add around a source."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from MaxText import console
from MaxText.data import usage
from MaxText.data.batch import Batch, Batches, BatchWithState, HostShard, Source, State
from MaxText.errors import Refusal, RunFailure

_NEWEST_STATE_FORMAT = 1


@dataclasses.dataclass
class TrainingLoader(Source):
    """The training data. It reports each epoch, and turns bad data in the middle of a run into a failure.

    A run goes on in the way that it began, streamed or cached, even if a token cache has come or gone since.
    """

    fresh: Source  # For a run that has no saved state.
    resumed: Mapping[str, Callable[[], Source]]  # Opens the source of a saved state, by a field that only it has.
    epochs: int = 0  # 0 repeats for ever.
    hosts_per_reader: int = 1
    has_mask_columns: bool = False  # Its states then say so, as `masks`, since earlier releases did not read them.

    def __post_init__(self) -> None:
        self.packed = self.fresh.packed
        # Whether the data is streamed shows only with the saved states, so any data that ends may end unevenly.
        self.ends_unevenly = self.epochs > 0

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        states = [state for state in states if state]  # A host that reads nothing saves nothing.
        source = self._source_of(states[0]) if states else self.fresh
        if states and self.has_mask_columns and "masks" not in states[0]:
            console.warn(
                "This run began before attention_mask and labels were read. They count from here on, "
                "so some sequences of this epoch may come again, and others not at all."
            )
        with contextlib.closing(source.batches(shard, states)) as batches:
            first = next(batches)
            yield self._marked(first)
            reported = {name: int(epochs) for name, epochs in usage.by_source(first.metrics, usage.EPOCHS).items()}
            with _failing_the_run():
                for loaded in batches:
                    for name, epochs in usage.by_source(loaded.metrics, usage.EPOCHS).items():
                        if epochs >= reported[name] + 1:
                            reported[name] = int(epochs)
                            self._report_epoch(name, int(epochs))
                    yield self._marked(loaded)

    def _marked(self, loaded: BatchWithState) -> BatchWithState:
        if self.has_mask_columns and loaded.state:
            return loaded._replace(state=loaded.state | {"masks": True})
        return loaded

    def _source_of(self, state: State) -> Source:
        if state.get("format", 0) > _NEWEST_STATE_FORMAT:
            raise Refusal("The checkpoint's data position was written by a newer maxloom. Upgrade maxloom.")
        for field, open_source in self.resumed.items():
            if field in state:
                return open_source()
        raise Refusal("The checkpoint's data position does not belong to this kind of data. Use a new run_name.")

    def _report_epoch(self, name: str, epoch: int) -> None:
        of_source = f" of {name}" if name else ""
        then = "it was the last" if epoch == self.epochs else "the next one begins"
        console.say(f"data: epoch {epoch}{of_source} is read; {then}")


@dataclasses.dataclass
class EvaluationLoader(Source):
    """The evaluation data: the first `max_tokens` targets of a source, which are the same for any batch size."""

    source: Source
    max_tokens: int  # 0 takes them all.
    hosts_per_reader: int = 1

    def __post_init__(self) -> None:
        self.packed = self.source.packed
        self.ends_unevenly = self.source.ends_unevenly and not self.max_tokens

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        with _failing_the_run():
            yield from self._limited(shard) if self.max_tokens else self.source.batches(shard)

    def _limited(self, shard: HostShard) -> Batches:
        """Every host reads the whole batch, so that all count the same targets."""
        left = self.max_tokens
        with contextlib.closing(self.source.batches(HostShard.whole(shard.total))) as batches:
            while left:
                whole, _, _, ended = next(batches)
                if ended:
                    break
                targets_so_far = np.cumsum(whole.loss_weights > 0).reshape(whole.loss_weights.shape)
                whole.loss_weights[targets_so_far > left] = 0
                left = max(left - int(targets_so_far[-1, -1]), 0)
                yield BatchWithState(Batch(*(array[list(shard.rows)] for array in whole)), {}, {})
        while True:
            yield BatchWithState(Batch.padding(len(shard.rows), whole.inputs.shape[1]), {}, {}, ended=True)


@contextlib.contextmanager
def _failing_the_run() -> Iterator[None]:
    """Readers refuse bad data. Once training has begun, that is a failure of the run."""
    try:
        yield
    except Refusal as refusal:
        raise RunFailure(str(refusal)) from None
    except OSError as error:
        raise RunFailure(f"The data can no longer be read: {error}. Restore it, and start again to resume.") from None
