"""lingua's loader, continued token for token. Each of its ranks is one logical stream."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from MaxText.data.batch import State
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.formats import decoding
from MaxText.data.lingua.state import RankState, generator
from MaxText.data.order.packing import Packing, Shard, TokenRows
from MaxText.data.order.permutation import hash_seed
from MaxText.data.order.streaming import Buffer
from MaxText.errors import Refusal


class _Document(NamedTuple):
    tokens: np.ndarray
    source: int
    before: State  # Draws this document again.


@dataclasses.dataclass(frozen=True)
class LinguaStreams:
    ranks: Sequence[RankState]
    root: str
    sizes: dict[str, int]  # Of the files, by path.
    encoder: Encoder
    members: Sequence[int | None]  # Each source's own in a superset.

    @property
    def names(self) -> list[str]:
        return list(self.ranks[0].weights)

    def count(self, rows: int, saved: int | None) -> int:
        ranks, batch = len(self.ranks), self.ranks[0].batch
        if rows % (ranks * batch):
            raise Refusal(
                f"The lingua run had {ranks} ranks of {batch} rows, but a step here has {rows}.\n"
                f"Set per_device_batch_size so that all devices together get {ranks * batch} rows, and "
                "gradient_accumulation_steps as it was in lingua."
            )
        return ranks

    def open(self, index: int, count: int, origin: State | None, pool: Executor | None) -> tuple[Iterator[Buffer], int]:
        rank = self.ranks[index]
        return self._buffers(rank, origin or rank.origin), rank.served_batches * rank.batch

    def _buffers(self, rank: RankState, origin: State) -> Iterator[Buffer]:
        size, shuffler = rank.buffer_batches * rank.batch, generator(origin["shuffler"])
        documents, waiting = self._documents(rank, origin), list[_Document]()
        while True:
            # The token after a buffer's inputs is its last target, and the next buffer's first input.
            end, count = origin["skip"] + size * rank.length, sum(len(document.tokens) for document in waiting)
            while count <= end:
                waiting.append(next(documents))
                count += len(waiting[-1].tokens)
            bounds = np.cumsum([0, *(len(document.tokens) for document in waiting)])
            shard = Shard(np.concatenate([document.tokens for document in waiting]), bounds)
            rows = TokenRows([shard], Packing(rank.length, masked=False), origin["skip"])
            order, sources = shuffler.permutation(size).tolist(), [document.source for document in waiting]
            following = waiting[-1].before | {"shuffler": shuffler.bit_generator.state, "skip": int(end - bounds[-2])}
            yield Buffer(origin, rows, order, sources, (self._passes(rank, origin), self._passes(rank, following)))
            origin, waiting = following, waiting[-1:]

    def _documents(self, rank: RankState, origin: State) -> Iterator[_Document]:
        chooser, router = generator(origin["chooser"]), origin["router"] and generator(origin["router"])
        positions, weights = list(origin["positions"]), np.array([*rank.weights.values()], float)
        cumulative = np.cumsum(weights / weights.sum())
        cumulative /= cumulative[-1]
        readers = [self._lines(rank, source, *position) for source, position in enumerate(positions)]
        superset, chance = self.encoder.superset, self.encoder.keys.suitable_tokenizer_probability
        while True:
            routed = router and router.bit_generator.state
            before = {"positions": list(positions), "chooser": chooser.bit_generator.state, "router": routed}
            source, member = int(cumulative.searchsorted(chooser.random(), "right")), 0
            text, positions[source] = next(readers[source])
            if superset:
                own = self.members[source]
                member = (
                    own if own is not None and router.random() < chance else int(router.integers(len(superset.names)))
                )
            yield _Document(
                self.encoder.encode_one(text, member, hash_seed(source, *positions[source])), source, before
            )

    def _lines(self, rank: RankState, source: int, offset: int, passes: int) -> Iterator[tuple[str, list[int]]]:
        """Every `block_size`-th line, for ever, each with the position after it."""
        path, reader = rank.file(source, self.root), rank.readers[source]
        for turn in itertools.count(passes):
            first, fruitful = reader["block_size"] - 1 if offset else reader["offset"], offset > 0
            with decoding.open_text(path) as file:
                for line in itertools.islice(file.lines(offset), first, None, reader["block_size"]):
                    try:
                        record = json.loads(line)
                        text = record["text"] if "text" in record else record["content"]
                        text.encode()
                    except (ValueError, KeyError, TypeError, AttributeError):
                        place = decoding.place(path, file.offset)
                        raise Refusal(f"{place} is not JSON with text under `text` or `content`. Mend it.") from None
                    fruitful = True
                    yield text, [file.offset, turn]
            if not fruitful:
                raise Refusal(f"{path} has no line for the rank of {rank.path}. Use the very same files.")
            offset = 0

    def _passes(self, rank: RankState, origin: State) -> list[float]:
        sizes = (max(self.sizes[rank.file(source, self.root)], 1) for source in range(len(rank.weights)))
        return [passes + offset / size for (offset, passes), size in zip(origin["positions"], sizes, strict=True)]
