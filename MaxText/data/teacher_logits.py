"""A teacher's top logits for each sequence, stored beside the token caches. docs/reference/files.md describes them.

A sequence is found by a hash of its tokens, so any run that has the same sequence finds it, in whatever order.
"""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from etils import epath

from MaxText import storage
from MaxText.data.batch import Batch, Batches, HostShard, Source, State, TaughtBatch
from MaxText.errors import RunFailure

_PART_BYTES = 2**28  # An interrupted pass loses no more than this.
_ENTRY = np.dtype([("key", "<u8"), ("checksum", "<u8")])


class Stored(NamedTuple):
    """What is kept of one sequence."""

    ids: np.ndarray  # [length, k]
    log_probs: np.ndarray  # [length, k]
    rest: np.ndarray  # [length]


def key_of(inputs: np.ndarray, positions: np.ndarray, segment_ids: np.ndarray) -> int:
    """Returns a hash of all that the teacher sees of a sequence."""
    return xxhash.xxh3_64_intdigest(np.stack([inputs, positions, segment_ids]).astype("<i4").tobytes())


class TeacherLogits:
    """The sequences of one length in a folder. Any number of runs may add to it at once, each in files of its own."""

    def __init__(self, folder: Path, length: int, k: int, vocab_size: int) -> None:
        self.folder = folder / f"length-{length}"
        self.k = k
        id_type = "<u2" if vocab_size <= 2**16 else "<u4"
        self._row = np.dtype(
            [("ids", id_type, (length, k)), ("log_probs", "<f4", (length, k)), ("rest", "<f4", (length,))]
        )
        self._unfinished: dict[int, int] = {}  # The checksum of each sequence in the part that is being written.
        self._part = ""
        self._parts: list[str] = []
        self._keys = np.empty(0, "<u8")  # Ascending.
        self._places = np.empty((0, 3), np.uint64)  # For each of those: its part, its row in that, and its checksum.
        self._added: set[int] = set()
        self.refresh()

    def refresh(self) -> None:
        """Takes in the parts that have been finished since the last look."""
        keys, places = [self._keys], [self._places]
        for name in sorted({path.stem for path in self.folder.glob("*.index")} - set(self._parts)):
            content = storage.read(epath.Path(self.folder / f"{name}.index"))
            entries = np.frombuffer(content, _ENTRY, len(content) // _ENTRY.itemsize)
            rows = np.arange(len(entries), dtype=np.uint64)
            keys.append(entries["key"])
            places.append(np.stack([np.full_like(rows, len(self._parts)), rows, entries["checksum"]], axis=1))
            self._parts.append(name)
        order = np.argsort(np.concatenate(keys), kind="stable")
        self._keys = np.concatenate(keys)[order]
        self._places = np.concatenate(places)[order]
        self._added.clear()

    def __contains__(self, key: int) -> bool:
        return key in self._added or self._index(key) is not None

    def add(self, key: int, stored: Stored) -> None:
        """Writes a sequence. It can be read after `finish`."""
        if not self._part:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._part = uuid.uuid4().hex
        content = np.array(tuple(stored), self._row).tobytes()
        with open(self.folder / f"{self._part}.bin", "ab") as file:
            file.write(content)
        self._unfinished[key] = xxhash.xxh3_64_intdigest(content)
        self._added.add(key)
        if len(self._unfinished) * self._row.itemsize >= _PART_BYTES:
            self._finish_part()

    def finish(self) -> None:
        self._finish_part()
        self.refresh()

    def read(self, key: int) -> Stored:
        index = self._index(key)
        if index is None:
            raise self._given_up("lack a sequence")
        part, row, checksum = self._places[index].tolist()
        path = self.folder / f"{self._parts[part]}.bin"
        content = b""
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            content = os.pread(file.fileno(), self._row.itemsize, row * self._row.itemsize)
        if xxhash.xxh3_64_intdigest(content) != checksum:
            path.with_suffix(".index").unlink(missing_ok=True)
            path.unlink(missing_ok=True)
            raise self._given_up("are damaged")
        return Stored(*np.frombuffer(content, self._row)[0])

    def mark(self, name: str) -> Path:
        """Returns the file that says that a run has found all its sequences here. Any fault removes all such files."""
        return self.folder / f"{name}.complete"

    def _index(self, key: int) -> int | None:
        index = int(self._keys.searchsorted(np.uint64(key)))
        return index if index < len(self._keys) and self._keys[index] == key else None

    def _finish_part(self) -> None:
        """The index comes last, so a part without one is never read."""
        if self._part:
            storage.write(
                epath.Path(self.folder / f"{self._part}.index"),
                np.array(list(self._unfinished.items()), _ENTRY).tobytes(),
            )
        self._part = ""
        self._unfinished = {}

    def _given_up(self, fault: str) -> RunFailure:
        for path in self.folder.glob("*.complete"):
            path.unlink(missing_ok=True)
        return RunFailure(f"The teacher's logits in {self.folder} {fault}. Start again, and they are computed anew.")


@dataclasses.dataclass
class TaughtSource(Source):
    """A source whose batches have the stored logits of their sequences."""

    source: Source
    logits: TeacherLogits

    def __post_init__(self) -> None:
        self.ends_unevenly = self.source.ends_unevenly

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        with contextlib.closing(self.source.batches(shard, states)) as batches:
            for loaded in batches:
                yield loaded._replace(batch=self._taught(loaded.batch))

    def _taught(self, batch: Batch) -> TaughtBatch:
        rows, length = batch.inputs.shape
        taught = TaughtBatch.padding(rows, length, self.logits.k)._replace(**batch._asdict())
        for row in np.flatnonzero(batch.loss_weights.any(axis=1)):
            stored = self.logits.read(key_of(batch.inputs[row], batch.positions[row], batch.segment_ids[row]))
            taught.top_ids[row] = stored.ids.ravel()
            taught.top_log_probs[row] = stored.log_probs.ravel()
            taught.rest[row] = stored.rest
        return taught
