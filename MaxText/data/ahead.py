"""Work done by threads ahead of its use, with the results and errors in the order of a plain loop."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], pool: Executor | None, depth: int
) -> Iterator[Result]:
    if pool is None:
        yield from map(work, items)
        return
    pending: collections.deque[Future[Result]] = collections.deque()
    iterator = iter(items)
    while True:
        try:
            item = next(iterator)
        except Exception as error:
            yield from (future.result() for future in pending)
            if isinstance(error, StopIteration):
                return
            raise
        pending.append(pool.submit(work, item))
        if len(pending) > depth:
            yield pending.popleft().result()
