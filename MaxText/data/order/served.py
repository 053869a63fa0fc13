"""The tokens that a stream has served out of their order, so that a new mixture serves just the others.

A stream shuffles a buffer of sequences. If the mixture changes in the middle of one, each corpus has served some
tokens that lie past its saved position. They are kept as spans, which count its tokens from that position on.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from MaxText.data.corpus.documents import Document
from MaxText.data.order.packing import Packing

Span = Sequence[int]  # [start, stop)


def merged(spans: Iterable[Span]) -> list[list[int]]:
    """Returns the same places as the fewest spans, in rising order."""
    result: list[list[int]] = []
    for start, stop in sorted(map(list, spans)):
        if result and start <= result[-1][1]:
            result[-1][1] = max(result[-1][1], stop)
        elif start < stop:
            result.append([start, stop])
    return result


def within(spans: Sequence[Span], start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yields what merged spans cover of the places from `start` to `stop`, counted from `start`."""
    for index in range(bisect.bisect_right(spans, start, key=lambda span: span[1]), len(spans)):
        low, high = spans[index]
        if max(low, start) >= stop:
            return
        yield max(low, start) - start, min(high, stop) - start


def after(spans: Sequence[Span], tokens: int) -> list[list[int]]:
    """Returns the spans as they count once the position has moved on by this many tokens."""
    return [[max(start - tokens, 0), stop - tokens] for start, stop in spans if stop > tokens]


def as_tokens(units: tuple[int, int], all_units: int, size: int, packing: Packing) -> tuple[int, int]:
    """Returns the tokens of a document that some of its units have as targets.

    Its first unit stands for its first token too, and its last for any that truncation leaves out.
    """
    first, last = units
    if packing.joined:
        return first, size if last == all_units else last
    per_unit = 1 if packing.packing else packing.length
    return first * per_unit + 1 if first else 0, size if last == all_units else last * per_unit + 1


def unserved(document: Document, served: Sequence[Span], packing: Packing) -> Iterator[tuple[int, Document]]:
    """Yields what is left of a document, in parts, each with its place in it. `served` counts from its start.

    A part begins with the token before its first target.
    """
    size = min(len(document.tokens), packing.length + 1) if packing.truncated else len(document.tokens)
    starts = [0, *(stop for _, stop in served)]
    stops = [*(start for start, _ in served), size]
    for start, stop in zip(starts, stops, strict=True):
        if start >= min(stop, size):
            continue
        first = max(start - 1, 0)
        part = document.part(slice(first, min(stop, size)))
        if start and packing.joined:  # There every token is a target, and this one has been.
            mask = np.ones(len(part.tokens), bool) if part.loss_mask is None else part.loss_mask.copy()
            mask[0] = False
            part = part._replace(loss_mask=mask)
        yield first, part
