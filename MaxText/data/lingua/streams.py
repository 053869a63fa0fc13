"""lingua's loader, continued token for token. Each of its ranks is one logical stream.

The origin of a buffer, which is saved, has each source's `positions` (a byte and an epoch), the states of lingua's
three generators (`chooser` of the source, `router` to a superset's member, `shuffler` of the buffer), and `skip`, the
tokens of the next document that were served already.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from MaxText.data.batch import State
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.formats import decoding
from MaxText.data.formats.files import File
from MaxText.data.formats.records import TokenShard
from MaxText.data.lingua.state import RankState, generator
from MaxText.data.order.packing import PackedSequences, Packing
from MaxText.data.order.streaming import Buffer
from MaxText.data.permutation import hash_seed
from MaxText.errors import Refusal


class _Document(NamedTuple):
    """A document that a rank has drawn."""

    tokens: np.ndarray
    source: int
    before: State  # The positions and generators that draw it again.


@dataclasses.dataclass(frozen=True)
class LinguaStreams:
    """The `Streams` of a lingua run."""

    ranks: Sequence[RankState]
    root: str  # Where the corpus is now. Empty: where the states say.
    sizes: dict[str, int]  # Of the files, by path.
    encoder: Encoder
    members: Sequence[int | None]  # Each source's own member of a superset.

    @property
    def names(self) -> list[str]:
        return list(self.ranks[0].weights)

    def count(self, rows: int, saved: int | None) -> int:
        ranks = len(self.ranks)
        batch = self.ranks[0].batch
        if rows % (ranks * batch):
            raise Refusal(
                f"The lingua run had {ranks} ranks of {batch} rows, but a step here has {rows}.\n"
                f"Set per_device_batch_size so that all devices together get {ranks * batch} rows, and "
                "gradient_accumulation_steps as it was in lingua."
            )
        return ranks

    def first_served(self, index: int) -> int:
        return self.ranks[index].served_batches * self.ranks[index].batch

    def origin_at(self, positions: Sequence[State | None]) -> State:
        raise Refusal("A lingua run's data keeps lingua's order, so it cannot go on from another run's data positions.")

    def buffers(self, index: int, count: int, origin: State | None, workers: int) -> Iterator[Buffer]:
        rank = self.ranks[index]
        origin = origin or rank.origin
        size = rank.buffer_batches * rank.batch
        shuffler = generator(origin["shuffler"])
        documents = self._documents(rank, origin)
        waiting: list[_Document] = []
        following: State
        while True:
            # The token after a buffer's inputs is its last target, and the next buffer's first input.
            end = origin["skip"] + size * rank.length
            tokens = sum(len(document.tokens) for document in waiting)
            while tokens <= end:
                waiting.append(next(documents))
                tokens += len(waiting[-1].tokens)
            bounds = np.cumsum([0, *(len(document.tokens) for document in waiting)])
            shard = TokenShard(np.concatenate([document.tokens for document in waiting]), bounds)
            sequences = PackedSequences([shard], Packing(rank.length, separate=False), origin["skip"])
            order = shuffler.permutation(size).tolist()
            sources = [document.source for document in waiting]
            following = waiting[-1].before | {"shuffler": shuffler.bit_generator.state, "skip": int(end - bounds[-2])}
            yield Buffer(origin, sequences, order, sources, self._epochs(rank, origin), self._epochs(rank, following))
            origin = following
            waiting = waiting[-1:]

    def _documents(self, rank: RankState, origin: State) -> Iterator[_Document]:
        chooser = generator(origin["chooser"])
        router = generator(origin["router"]) if origin["router"] else None
        positions = list(origin["positions"])
        weights = np.array([*rank.weights.values()], float)
        cumulative = np.cumsum(weights / weights.sum())
        cumulative /= cumulative[-1]
        readers = [self._texts(rank, source, offset, epoch) for source, (offset, epoch) in enumerate(positions)]
        while True:
            before = {
                "positions": list(positions),
                "chooser": chooser.bit_generator.state,
                "router": router.bit_generator.state if router else origin["router"],
            }
            source = int(cumulative.searchsorted(chooser.random(), "right"))
            text, positions[source] = next(readers[source])
            tokens = self.encoder.encode_one(text, self._member(source, router), hash_seed(source, *positions[source]))
            yield _Document(tokens, source, before)

    def _member(self, source: int, router: np.random.Generator | None) -> int:
        """Draws the member of the superset that encodes a source's next document."""
        if not self.encoder.superset:
            return 0
        if router is None:
            raise Refusal(f"{self.ranks[0].path} has a supertokenizer without its rng_state. Use lingua's own files.")
        own = self.members[source]
        if own is not None and router.random() < self.encoder.keys.suitable_tokenizer_probability:
            return own
        return int(router.integers(len(self.encoder.superset.names)))

    def _texts(self, rank: RankState, source: int, offset: int, first_epoch: int) -> Iterator[tuple[str, list[int]]]:
        """Yields the text of every `block_size`-th line for ever, each with the position after it."""
        path = rank.file(source, self.root)
        reader = rank.readers[source]
        stride = reader["block_size"]
        for epoch in itertools.count(first_epoch):
            first_line = stride - 1 if offset else reader["offset"]
            has_lines = offset > 0
            with decoding.open_text(File.at(path)) as file:
                for line in itertools.islice(file.lines(offset), first_line, None, stride):
                    try:
                        record = json.loads(line)
                        text = record["text"] if "text" in record else record["content"]
                        text.encode()  # It fails for what is no text.
                    except (ValueError, KeyError, TypeError, AttributeError):
                        place = decoding.place(file.file, file.offset)
                        raise Refusal(f"{place} is not JSON with text under `text` or `content`. Mend it.") from None
                    has_lines = True
                    yield text, [file.offset, epoch]
            if not has_lines:
                raise Refusal(f"{path} has no line for the rank of {rank.path}. Use the very same files.")
            offset = 0

    def _epochs(self, rank: RankState, origin: State) -> list[float]:
        return [
            epoch + offset / max(self.sizes[rank.file(source, self.root)], 1)
            for source, (offset, epoch) in enumerate(origin["positions"])
        ]
