"""A format that a plug-in has registered."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

from MaxText.data.formats.records import Columns, Cursor, Item, Part, Record

ReadFile = Callable[[str], Iterable[Item]]  # From a file's path to its documents.


def read(read_file: ReadFile, part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    """Yields the items of a reader that can only start at the beginning. A position is a count of them."""
    path = part.file.path
    items = itertools.islice(read_file(path), cursor.number, None)
    for number, item in enumerate(items, cursor.number):
        if part.takes(number):
            place = functools.partial("{}, record {}".format, path, number + 1)
            yield Record(columns.cells_of_item(item, place), Cursor(0, number + 1))
