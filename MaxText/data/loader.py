"""The loaders of real data: what training and evaluation each add around a source."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from MaxText import console
from MaxText.data import usage
from MaxText.data.batch import Batch, Batches, BatchWithState, HostShard, MixedSource, Source, State
from MaxText.data.places import Handover
from MaxText.errors import Refusal, RunFailure

_REMEMBERED_TOKENS = 2**24  # Of one host's rows of streamed evaluation data. Each takes 20 bytes.
_NEWEST_STATE_FORMAT = 3


@dataclasses.dataclass
class TrainingLoader(Source):
    """The training data. It reports each epoch, and turns bad data in the middle of a run into a failure.

    A run goes on in the way that it began, streamed or cached, even if a token cache has come or gone since.
    Given the states of another order of the data, each source goes on from its own place. The states after that have
    `carried`: the tokens of each source until then, and the places of those that are idle.
    """

    fresh: MixedSource  # For a run that has no saved state.
    resumed: Mapping[str, Callable[[], MixedSource]]  # Opens the source of a saved state, by its kind.
    epochs: int = 0  # 0 repeats for ever.
    hosts_per_reader: int = 1
    has_mask_columns: bool = False  # Its states then say so, as `masks`, since earlier releases did not read them.
    order: str = ""  # A digest of all that decides the order of the sequences. Empty: its sources have no places.
    digests: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of each source's tokens, by name.

    def __post_init__(self) -> None:
        # Whether the data is streamed shows only with the saved states, so any data that ends may end unevenly.
        self.ends_unevenly = self.epochs > 0

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        states = [state for state in states if state]  # A host that reads nothing saves nothing.
        if states and states[0].get("format", 0) > _NEWEST_STATE_FORMAT:
            raise Refusal("The checkpoint's data position was written by a newer maxloom. Upgrade maxloom.")
        if states and "places" in states[0] and states[0]["places"]["order"] != self.order:
            source, states = self._take_over(states, shard.total)
        else:
            source = self._source_of(states[0]) if states else self.fresh
            if states and self.has_mask_columns and "masks" not in states[0]:
                console.warn(
                    "This run began before attention_mask and labels were read. They count from here on, "
                    "so some sequences of this epoch may come again, and others not at all."
                )
        carried = states[0].get("carried") if states else None
        with contextlib.closing(source.batches(shard, states)) as batches:
            first = next(batches)
            yield self._completed(first, source.kind, carried)
            reported = {name: int(epochs) for name, epochs in usage.by_source(first.metrics, usage.EPOCHS).items()}
            with _failing_the_run():
                for loaded in batches:
                    for name, epochs in usage.by_source(loaded.metrics, usage.EPOCHS).items():
                        if epochs >= reported[name] + 1:
                            reported[name] = int(epochs)
                            self._report_epoch(name, int(epochs))
                    yield self._completed(loaded, source.kind, carried)

    def _take_over(self, states: Sequence[State], rows: int) -> tuple[MixedSource, list[State]]:
        """Returns the source and the state from which this order goes on where another has stopped."""
        handover = Handover.of(states, self.digests)
        source = self.resumed[handover.kind]() if handover.kind else self.fresh
        positions = handover.positions(source.kind)
        for name, position in zip(self.digests, positions, strict=True):
            if position:
                what = "continues from its data position"
            elif any(place["name"] == name for place in handover.idle):
                what = "has other files, tokens or shuffling than before, so it starts at its beginning"
            else:
                what = "starts at its beginning"
            console.say(f"data: {name or 'the corpus'} {what}")
        carried = {"tokens": handover.tokens, "idle": handover.idle}
        return source, [source.state_at(positions, rows) | {"carried": carried}]

    def _completed(self, loaded: BatchWithState, kind: str, carried: State | None) -> BatchWithState:
        """Adds to a source's batch what only the run as a whole knows."""
        # A host without rows says that its data has ended, and unless it can end, no host would tell it otherwise.
        if loaded.ended and not self.ends_unevenly:
            loaded = loaded._replace(ended=False)
        if not loaded.state:
            return loaded
        state = loaded.state | {"masks": True} if self.has_mask_columns else loaded.state
        metrics = loaded.metrics
        if carried:
            state = state | {"carried": carried}
            metrics = usage.with_earlier_tokens(metrics, carried["tokens"])
        places = functools.partial(self._places, loaded, kind, carried or {}) if self.order else None
        return loaded._replace(state=state, metrics=metrics, places=places)

    def _places(self, loaded: BatchWithState, kind: str, carried: State) -> State:
        tokens = dict(carried.get("tokens", {}))
        for name, count in usage.by_source(loaded.metrics, usage.TOKENS).items():
            tokens[name] = tokens.get(name, 0.0) + count
        positions = loaded.places() if loaded.places else []
        sources = [
            {"name": name, "digest": digest, "kind": kind, "position": position}
            for (name, digest), position in zip(self.digests.items(), positions, strict=True)
        ]
        return {"order": self.order, "tokens": tokens, "sources": [*sources, *carried.get("idle", ())]}

    def _source_of(self, state: State) -> MixedSource:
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
    is_streamed: bool = False

    def __post_init__(self) -> None:
        self._passes: dict[HostShard, list[BatchWithState]] = {}
        self.ends_unevenly = self.source.ends_unevenly and not self.max_tokens

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        with _failing_the_run():
            yield from self._remembered(shard) if self.is_streamed else self._read(shard)

    def _read(self, shard: HostShard) -> Batches:
        return self._limited(shard) if self.max_tokens else self.source.batches(shard)

    def _remembered(self, shard: HostShard) -> Batches:
        """Every host tokenizes all of a stream for its own few rows, so it keeps those for the next evaluation."""
        if shard not in self._passes:
            kept: list[BatchWithState] | None = []
            with contextlib.closing(self._read(shard)) as batches:
                for loaded in batches:
                    if kept is not None and len(kept) * loaded.batch.inputs.size <= _REMEMBERED_TOKENS:
                        kept.append(BatchWithState(loaded.batch, {}, {}, loaded.ended))
                    else:
                        kept = None
                    if loaded.ended and kept:
                        self._passes[shard] = kept
                    yield loaded
        yield from self._passes[shard]
        while True:
            yield self._passes[shard][-1]

    def _limited(self, shard: HostShard) -> Batches:
        """Every host reads the whole batch, so that all count the same targets."""
        left = self.max_tokens
        with contextlib.closing(self.source.batches(HostShard.whole(shard.total))) as batches:
            while left:
                loaded = next(batches)
                whole = loaded.batch
                if loaded.ended:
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
