"""What the readers of all formats take and give."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from MaxText.data.corpus.files import File
from MaxText.errors import Refusal

MAX_RECORD_BYTES = 2**27


class Mark(NamedTuple):
    """A place between two records of a file."""

    offset: int = 0  # In bytes of the uncompressed UTF-8, where the format has such a thing.
    number: int = 0  # Of records before it.


class Record(NamedTuple):
    cells: list[Any]  # One for each column; None where it is empty.
    after: Mark
    through: float = 0.0  # Share of the file that lies before `after`, where that is known.


class Columns(NamedTuple):
    names: tuple[str, ...]
    key: str  # The key that names them.
    optional: tuple[str, ...] = ()  # Their cells follow the others.

    def match(self, present: Iterable[str], place: str) -> list[str | None]:
        """The file's own spelling of each column. Letter case and surrounding space do not matter."""
        present, matched = list(present), list[str | None]()
        for name in (*self.names, *self.optional):
            found = [own for own in present if own == name] or [own for own in present if fold(own) == fold(name)]
            if len(found) > 1:
                raise Refusal(f"{place} has the column {name} {len(found)} times. Rename all but one.")
            if not found and name in self.names:
                raise self.absent(name, present, place)
            matched.append(found[0] if found else None)
        return matched

    def absent(self, name: str, present: Sequence[str], place: str) -> Refusal:
        listed = ", ".join(own[:40] for own in present[:30]) or "none"
        return Refusal(f"{place} has no column {name}. Its columns: {listed}.\nSet {self.key}.")


class Part(NamedTuple):
    """Some of a file. Parts that tile its bytes share out its records, in whichever way suits the format."""

    file: File
    start: int
    stop: int

    def rows(self, count: int, mark: Mark) -> range:
        """For a format with random access."""
        return range(max(count * self.start // self.file.size, mark.number), count * self.stop // self.file.size)

    def takes(self, number: int) -> bool:
        """For a format that is read from its start. Steps of the golden ratio fall evenly on any interval."""
        return self.start <= (number * 0x9E3779B97F4A7C15 % 2**64) * self.file.size >> 64 < self.stop


def fold(name: str) -> str:
    return name.strip().casefold()


def too_large(place: str) -> Refusal:
    return Refusal(f"{place} is over the limit of {MAX_RECORD_BYTES >> 20} MiB for one record. Split it into several.")
