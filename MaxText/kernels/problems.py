"""Collects the shapes at which a traced model calls its kernels, so that they can be tried at exactly those."""

import collections
import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import Any

_collected: contextvars.ContextVar[collections.Counter[Any] | None] = contextvars.ContextVar("problems", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[collections.Counter[Any]]:
    """Yields how often each problem is traced. Meanwhile the plainest kernels stand in, which need no device."""
    counts: collections.Counter[Any] = collections.Counter()
    token = _collected.set(counts)
    try:
        yield counts
    finally:
        _collected.reset(token)


def are_collected() -> bool:
    return _collected.get() is not None


def note(problem: Hashable) -> None:
    if (counts := _collected.get()) is not None:
        counts[problem] += 1
