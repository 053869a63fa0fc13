"""The steps of the input pipeline that Grain carries out: host slicing, batching, parallel maps and prefetching.

Grain's own shuffle, mix and saved state are not used, since a release of Grain may change them. The order comes from
the index functions in `order/`, and the position travels with each batch. Grain is imported on first use.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Generic, TypeVar

from MaxText.data.batch import Batches, BatchWithState, HostShard

Item = TypeVar("Item")
Result = TypeVar("Result")

_ENDLESS = 2**40  # More batches than any run has.


def host_batches(
    shard: HostShard, start: int, load: Callable[[int, Sequence[int]], BatchWithState], workers: int = 0
) -> Batches:
    """Yields one host's shard of each batch, where the global batches hold the sequences from number `start` on.

    `load(end, numbers)` makes the shard from the numbers of this host's sequences. `end` is the number of the first
    sequence of the next global batch.
    """
    import grain

    def every_batch(row: int) -> Any:
        """Returns the slice of the sequences' numbers that one row of the global batch gets, step after step."""
        return grain.MapDataset.range(start + row, start + row + _ENDLESS * shard.total, shard.total)

    ends = every_batch(shard.total)
    rows = [every_batch(row) for row in shard.rows]
    batches = grain.experimental.ZipMapDataset([ends, *rows]).map(lambda batch: load(batch[0], batch[1:]))
    yield from _read(batches, workers, ahead=workers)


def parallel_map(work: Callable[[Item], Result], items: Sequence[Item], workers: int) -> Generator[Result, None, None]:
    """Yields `work(item)` for each item, from `workers` threads. Results and errors come in the order of the items."""
    import grain

    results = grain.MapDataset.range(len(items)).map(lambda index: work(items[index]))
    yield from _read(results, workers, ahead=len(items))


def prefetch(items: Iterator[Item], depth: int) -> Any:
    """Returns an iterator over `items`, which a thread starts to make at once, up to `depth` ahead. Close it after use.

    An error is raised in its place: after the items that came before it.
    """
    import grain

    iterator = grain.experimental.ThreadPrefetchDatasetIterator(_Stateless(items), prefetch_buffer_size=depth)
    iterator.start_prefetch()
    return iterator


def _read(dataset: Any, workers: int, ahead: int) -> Iterator[Any]:
    import grain

    # One worker would only take turns with the caller, which is a thread of its own already.
    threads = workers if workers > 1 else 0
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=max(ahead, threads) if threads else 0)
    with contextlib.closing(iter(dataset.to_iter_dataset(options))) as iterator:
        yield from iterator


class _Stateless(Generic[Item]):
    """An iterator in the form that Grain can prefetch from. It gives Grain no state, as each item carries its own."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Item]:
        return self

    def __next__(self) -> Item:
        return next(self._items)

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError("A source is resumed from the states of its batches.")
