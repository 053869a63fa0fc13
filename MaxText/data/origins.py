"""The documents in a batch, each with the record that it was read from."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from MaxText.data.batch import Batch, BatchWithState, Origin
from MaxText.data.formats import decoding, table
from MaxText.data.formats.records import Cursor


class Part(NamedTuple):
    """What one sequence has of one document."""

    source: str
    file: str | None
    record: int | None  # Counts from 1. In JSON lines, it is the line.
    row: int
    slots: np.ndarray  # Its places in that row.


def parts_of(loaded: BatchWithState) -> list[Part]:
    """Takes a whole batch on the host. Data without records, such as synthetic data, is split at its segments."""
    by_row = loaded.origins() if loaded.origins else list(_segments(loaded.batch))
    numbers = _record_numbers([origin for origins in by_row for origin in origins])
    parts = []
    for row, origins in enumerate(by_row):
        filled = np.flatnonzero(loaded.batch.segment_ids[row])
        bounds = itertools.accumulate((origin.targets for origin in origins), initial=0)
        for origin, (start, stop) in zip(origins, itertools.pairwise(bounds), strict=True):
            if start < stop:
                path = origin.file.path if origin.file else None
                parts.append(Part(origin.source, path, numbers.get((path, origin.after)), row, filled[start:stop]))
    return parts


def _segments(batch: Batch) -> Iterator[list[Origin]]:
    for positions, segment_ids in zip(batch.positions, batch.segment_ids, strict=True):
        filled = positions[segment_ids > 0]
        sizes = np.diff([*np.flatnonzero(filled == 0), len(filled)])
        yield [Origin("", int(size)) for size in sizes]


def _record_numbers(origins: Sequence[Origin]) -> dict[tuple[str | None, Cursor | None], int]:
    """A reader that began in the middle of a text file knows only its offset, so lines are counted, once a file."""
    numbers: dict[tuple[str | None, Cursor | None], int] = {}
    files = {}
    to_count = collections.defaultdict(set)
    for _, _, file, after in origins:
        if file is None or after is None:
            continue
        if after.offset and table.is_read_by_offset(file):
            files[file.path] = file
            to_count[file.path].add(after)
        else:
            numbers[file.path, after] = after.number
    for path, unordered in to_count.items():
        cursors = sorted(unordered)
        lines = decoding.line_numbers(files[path], [cursor.offset for cursor in cursors])
        numbers |= {(path, cursor): line for cursor, line in zip(cursors, lines, strict=True)}
    return numbers
