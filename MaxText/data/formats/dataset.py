"""A user's data set: a Grain `MapDataset`, or any other sequence. It is read as one file with random access."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from MaxText.data.formats.files import File
from MaxText.data.formats.records import Columns, Cursor, Item, Part, Record
from MaxText.errors import Refusal

_SAMPLES = 1024  # Items that stand for the others in the size of a data set, and in the digest of a large one.
_HASHED_WHOLE = 2**26  # Bytes. Each item may cost a call of the user's code, so this is less than for files.
_ITEM_BYTES = 16  # What an item counts for besides its content, as the syntax around it does in a file.


class Dataset(Protocol):
    """A finite collection with random access. An index must give the same item every time, on every host."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item: ...


class DescribedDataset(NamedTuple):
    """What a corpus needs to know about a data set."""

    file: File
    digest: str
    has_ids: bool  # Its items are token ids, not texts.


def describe(dataset: Dataset, columns: Columns, for_cache: bool) -> DescribedDataset:
    """Samples a data set for its size and kind, and hashes it.

    The digest of a large one rests on the samples. It has no time of change to show a difference elsewhere, so
    `for_cache` hashes all of it, as the file's version.
    """
    count = _checked_length(dataset)
    sampled = range(0, count, -(-count // _SAMPLES))
    samples = [_cells(dataset, index, columns) for index in sampled]
    contents = slice(None) if columns.alternatives else slice(1)
    sample_bytes = sum(_ITEM_BYTES + sum(map(_size, cells[contents])) for cells in samples)
    size = sample_bytes * count // len(samples)

    everything = (_cells(dataset, index, columns) for index in range(count))
    if size <= _HASHED_WHOLE:
        digest = _digest(count, everything)
        version = ""
    else:
        digest = _digest(count, samples)
        version = _digest(count, everything) if for_cache else ""

    firsts = (_cells(dataset, index, columns)[0] for index in range(count))
    first = next((content for content in firsts if _size(content)), "")
    return DescribedDataset(File("dataset", size, "dataset", version, dataset), digest, not _is_text(first))


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    dataset = part.file.detail
    count = len(dataset)
    for index in part.numbers(count, cursor):
        yield Record(_cells(dataset, index, columns), Cursor(0, index + 1), part.progress(count, index + 1))


def place(index: int) -> str:
    return f"dataset[{index}]"


def _checked_length(dataset: Any) -> int:
    has_random_access = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not has_random_access or isinstance(dataset, str | bytes | Mapping):
        raise Refusal(
            f"dataset is a {type(dataset).__name__}. Give a Grain MapDataset, a list or another sequence of documents; "
            "files are named by grain_train_files."
        )
    if len(dataset) >= sys.maxsize:
        raise Refusal("dataset has no end. Leave out its repeat(): num_epoch says how often it is read.")
    if not len(dataset):
        raise Refusal("dataset is empty. Give it at least one document.")
    return len(dataset)


def _cells(dataset: Dataset, index: int, columns: Columns) -> list[Any]:
    return columns.cells_of_item(dataset[index], functools.partial(place, index))


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str | bytes) or (isinstance(cell, list) and any(isinstance(x, str | bytes) for x in cell))


def _size(cell: Any) -> int:
    """Returns roughly the bytes that a cell would take in a file."""
    if cell is None:
        return 0
    return len(_as_bytes(cell)) if _is_text(cell) else len(_as_bytes(cell)) // 2


def _digest(count: int, rows: Iterable[list[Any]]) -> str:
    hasher = xxhash.xxh3_128(str(count).encode())
    for cells in rows:
        for cell in cells:
            content = _as_bytes(cell)
            hasher.update(len(content).to_bytes(8, "little") + content)
    return hasher.hexdigest()


def _as_bytes(cell: Any) -> bytes:
    """Returns a cell's content in a form that does not depend on its container: a list equals an array."""
    if cell is None:
        return b""
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, str):
        return cell.encode(errors="surrogatepass")
    if not _is_text(cell):
        try:
            return np.asarray(cell, "<f8").tobytes()
        except (ValueError, TypeError):
            pass  # It is refused when it is read, with its place.
    return ascii(cell).encode()
