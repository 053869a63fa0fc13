"""Puts batches on the devices ahead of the step that needs them."""

import collections
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import jax
import numpy as np
from jax.sharding import NamedSharding

from MaxText.data.batch import Batch, Delivery, Share, Source, State

_AHEAD = 2


class Feeder:
    """An iterator of deliveries whose batch is global. A source's error is raised at the batch that it spoils."""

    def __init__(self, source: Source, rows: int, sharding: NamedSharding, states: Sequence[State] = ()) -> None:
        held = sharding.addressable_devices_indices_map((rows,)).values()
        self._share = Share(rows, tuple(sorted({row for index in held if index for row in range(rows)[index[0]]})))
        self._sharding, self._deliveries = sharding, source.batches(self._share, states)
        self._thread = ThreadPoolExecutor(1, "feeder")
        self._pending = collections.deque(self._thread.submit(self._fetch) for _ in range(_AHEAD))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delivery:
        delivery = self._pending.popleft().result()
        self._pending.append(self._thread.submit(self._fetch))
        return delivery

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        getattr(self._deliveries, "close", lambda: None)()

    def _fetch(self) -> Delivery:
        delivery = next(self._deliveries)
        return delivery._replace(batch=Batch(*map(self._place, delivery.batch)))

    def _place(self, own: np.ndarray) -> jax.Array:
        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            wanted = range(self._share.total)[index[0] if index else slice(None)]
            first = self._share.rows.index(wanted.start)
            return own[first : first + len(wanted)]

        return jax.make_array_from_callback((self._share.total, *own.shape[1:]), self._sharding, shard)
