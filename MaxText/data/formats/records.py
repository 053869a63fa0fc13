"""What the readers of all formats take and give."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from MaxText import storage
from MaxText.data.formats.files import File
from MaxText.errors import Refusal

MAX_RECORD_BYTES = 2**27
_LARGEST_VOCABULARY = 2**24

# A document as Python code gives it: a text, token ids, or a mapping of columns. None is passed over.
Item = str | bytes | Sequence[int] | np.ndarray | Mapping[str, Any] | None
ReadFile = Callable[[str], Iterable[Item]]  # From a file's path to its documents.


class Cursor(NamedTuple):
    """A place between two records of a file."""

    offset: int = 0  # In bytes of the uncompressed file, where the format has such a thing.
    number: int = 0  # Of the records before it.


class Record(NamedTuple):
    """One row of a file."""

    cells: list[Any]  # One for each column; None where it is empty.
    after: Cursor
    progress: float = 0.0  # The share of the file that lies before `after`, where that is known.


class Columns(NamedTuple):
    """The columns to read."""

    names: tuple[str, ...]
    key: str  # The key that names them, for messages.
    optional: tuple[str, ...] = ()  # Their cells follow the others.
    other_fix: str = ""  # What else may help where a column is absent, as the end of a sentence.
    alternatives: tuple[str, ...] = ()  # Optional columns, any of which makes up for the lack of the first one.
    # A record's only cell is then a dict of all its columns. The names serve to find a CSV file's header.
    takes_all: bool = False

    @property
    def hold_ids(self) -> bool:
        """Whether token ids are wanted. Only those come with a loss mask."""
        return "loss_mask" in self.optional

    def match(self, present: Iterable[str], place: str) -> list[str | None]:
        """Returns the file's own spelling of each column. Letter case and surrounding space do not matter."""
        present = list(present)
        if self.takes_all:
            if twice := [name for name in present if name.strip() and present.count(name) > 1]:
                raise Refusal(f"{place} has the column {twice[0]} {present.count(twice[0])} times. Rename all but one.")
            return list(present)
        is_replaced = not set(map(fold, present)).isdisjoint(map(fold, self.alternatives))
        matched: list[str | None] = []
        for name in (*self.names, *self.optional):
            found = [own for own in present if own == name] or [own for own in present if fold(own) == fold(name)]
            if len(found) > 1:
                raise Refusal(f"{place} has the column {name} {len(found)} times. Rename all but one.")
            if not found and name in self.names and not is_replaced:
                raise self.absent(name, present, place)
            matched.append(found[0] if found else None)
        return matched

    def cells(self, matched: Sequence[str | None], values: Sequence[Any]) -> list[Any]:
        """Returns a record's cells, from the result of `match` and the value of each of those columns."""
        return [dict(zip(matched, values, strict=True))] if self.takes_all else list(values)

    def absent(self, name: str, present: Sequence[str], place: str) -> Refusal:
        """Returns the refusal for a column that the file lacks."""
        listed = ", ".join(own[:40] for own in present[:30]) or "none"
        return Refusal(f"{place} has no column {name}. Its columns: {listed}.\nSet {self.key}{self.other_fix}.")

    def cells_of(self, row: Any, place: Callable[[], str]) -> list[Any]:
        """Returns the cells of a row that is a dict. `place` may have to count lines, so only a fault calls it."""
        if not isinstance(row, dict):
            raise Refusal(f'{place()} holds {row!r:.40}, not an object such as {{"{self.names[0]}": "..."}}. Mend it.')
        if self.takes_all:
            return [row]
        try:
            return [row[name] for name in self.names] + [row.get(name) for name in self.optional]
        except KeyError:
            pass
        try:
            return [row.get(name) for name in self.match(row, "")]
        except Refusal as refusal:
            raise Refusal(f"{place()}{refusal}") from None

    def cells_of_item(self, item: Item, place: Callable[[], str]) -> list[Any]:
        """Returns the cells of an `Item`. One that is no mapping is the cell of the only column."""
        if isinstance(item, Mapping):
            return self.cells_of(dict(item), place)
        if len(self.names) > 1:
            raise Refusal(f"{place()} holds {item!r:.40}, not a mapping with {', '.join(self.names)}. Mend it.")
        return self.only(item)

    def only(self, cell: Any) -> list[Any]:
        """Returns the cells of a record that has nothing but its one column."""
        if self.takes_all:
            return [{self.names[0]: cell}]
        return [cell] + [None] * len(self.optional)


class Part(NamedTuple):
    """A run of a file's bytes. Parts that tile the bytes share out the records, in whichever way suits the format."""

    file: File
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def numbers(self, count: int, cursor: Cursor) -> range:
        """Returns this part's records from the cursor on, in a file of `count` records that has random access."""
        records = self._records(count)
        first = records.start + len(records) * self.start // self.file.size
        stop = records.start + len(records) * self.stop // self.file.size
        return range(max(first, cursor.number), stop)

    def progress(self, count: int, number: int) -> float:
        """Returns the share of such a file that is read after its first `number` records."""
        records = self._records(count)
        return (number - records.start) / len(records)

    def progress_at(self, offset: int, total: int) -> float:
        """Returns the progress of a reader that goes through all of the file, and is at `offset` of its `total`.

        This part's records lie all over the file, so it is as far through its own bytes. A `total` of 0 is unknown.
        """
        if not total:
            return 0.0
        return (self.start + self.size * min(offset, total) / total) / self.file.size

    def takes(self, number: int) -> bool:
        """Returns whether a record is this part's, in a file that can only be read from its start."""
        if self.file.records is not None and number not in self.file.records:
            return False
        fraction = number * 0x9E3779B97F4A7C15 % 2**64  # Steps of the golden ratio fall evenly on any interval.
        return self.start <= (fraction * self.file.size) >> 64 < self.stop

    def _records(self, count: int) -> range:
        if self.file.records is None:
            return range(count)
        if self.file.records.stop > count:
            raise damaged(self.file.path)
        return self.file.records


class TokenShard(NamedTuple):
    """Documents laid end to end. The arrays need only a length and slices, so they may lie in a file."""

    tokens: Any  # Integers, [tokens].
    bounds: Any  # int64 [documents + 1]: the place of each document's first token, and the end of the last.
    loss_mask: Any = None  # bool [tokens], true where a token has a loss as a target. None: all have.
    name: str = ""  # For messages.
    keeps: Callable[[np.ndarray], np.ndarray] | None = None  # From documents' first places to whether each counts.
    watch: Callable[[], None] | None = None  # Is called before its files are read, and raises if they have changed.
    verify: Callable[[int, int], None] | None = None  # Is called with each range of tokens before it is used.
    is_remote: bool = False  # Each slice is a request to a bucket.

    def sizes(self, bounds: np.ndarray) -> np.ndarray:
        """Returns the sizes of the documents between some of the bounds. One that does not count has size 0."""
        sizes = bounds[1:] - bounds[:-1]
        return np.where(self.keeps(bounds[:-1]), sizes, 0) if self.keeps else sizes


def check_ids(ids: np.ndarray, vocab_size: int, place: str) -> None:
    """Refuses an id that is out of range, which a gather in JAX would take without a word."""
    if not len(ids):
        return
    if ids.dtype.kind == "i" and ids.min() < 0:
        raise Refusal(f"{place} has the token id {ids.min()}, but vocab_size={vocab_size}. Ids cannot be negative.")
    if (largest := int(ids.max())) >= vocab_size:
        advice = f"Set vocab_size={largest + 1} or more."
        if largest >= _LARGEST_VOCABULARY:
            advice = "No vocabulary is that large: the file is damaged, or token_file_dtype must give the ids' type."
        raise Refusal(f"{place} has the token id {largest}, but vocab_size={vocab_size}. {advice}")


def fold(name: str) -> str:
    """Returns a column's name in the form in which names are compared."""
    return name.strip().casefold()


def too_large(place: str) -> Refusal:
    return Refusal(f"{place} is over the limit of {MAX_RECORD_BYTES >> 20} MiB for one record. Split it into several.")


@contextlib.contextmanager
def naming_faults(path: str) -> Iterator[None]:
    """Turns any error in reading a file into a refusal that names it."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # Decompressors, storage clients and users' readers share no base class.
        cause = f"{type(error).__name__}: {storage.reason(error)}"
        raise Refusal(f"{path} cannot be read: {cause}. Copy it again, mend it, or leave it out.") from error


def damaged(place: str) -> Refusal:
    return Refusal(f"{place} is damaged, cut short or of another format. Copy the file again, or leave it out.")


def read_items(read_file: ReadFile, part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    """Yields the items of a reader that can only start at the beginning. A position is a count of them."""
    path = part.file.path
    items = itertools.islice(read_file(path), cursor.number, None)
    for number, item in enumerate(items, cursor.number):
        if part.takes(number):
            place = functools.partial("{}, record {}".format, path, number + 1)
            yield Record(columns.cells_of_item(item, place), Cursor(0, number + 1))
