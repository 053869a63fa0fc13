"""Puts batches on the devices ahead of the step that needs them."""

import collections
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from MaxText.data.batch import Batch, BatchWithState, HostShard, Source, State

_AHEAD = 2


class Prefetcher:
    """An iterator of deliveries whose batch is global. A source's error is raised at the batch that it spoils."""

    def __init__(self, source: Source, rows: int, sharding: NamedSharding, states: Sequence[State] = ()) -> None:
        every = getattr(source, "hosts_per_reader", 1) if jax.process_count() > 1 else 1
        self._route = _Relayed(rows, sharding, every) if every > 1 else _Direct(rows, sharding)
        self._deliveries = source.batches(self._route.share, states)
        self._thread = ThreadPoolExecutor(1, "feeder")
        self._pending = collections.deque(self._thread.submit(self._fetch) for _ in range(_AHEAD))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BatchWithState:
        delivery = self._pending.popleft().result()
        self._pending.append(self._thread.submit(self._fetch))
        return delivery._replace(batch=self._route.finish(delivery.batch))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        getattr(self._deliveries, "close", lambda: None)()

    def _fetch(self) -> BatchWithState:
        delivery = next(self._deliveries)
        return delivery._replace(batch=Batch(*map(self._route.place, delivery.batch)))


class _Direct:
    """Each host reads the rows that its own devices hold."""

    def __init__(self, rows: int, sharding: NamedSharding) -> None:
        held = sharding.addressable_devices_indices_map((rows,)).values()
        self.share = HostShard(rows, tuple(sorted({row for index in held if index for row in range(rows)[index[0]]})))
        self._sharding = sharding

    def place(self, own: np.ndarray) -> jax.Array:
        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            wanted = range(self.share.total)[index[0] if index else slice(None)]
            first = self.share.rows.index(wanted.start)
            return own[first : first + len(wanted)]

        return jax.make_array_from_callback((self.share.total, *own.shape[1:]), self._sharding, shard)

    def finish(self, batch: Batch) -> Batch:
        return batch


class _Relayed:
    """One host in `every` reads. It puts its rows on its own devices, and those pass them on."""

    def __init__(self, rows: int, sharding: NamedSharding, every: int) -> None:
        devices = list(sharding.mesh.devices.flat)
        readers = sorted((d for d in devices if d.process_index % every == 0), key=lambda d: d.process_index)
        self._each = each = -(-rows // len(readers))
        self._slots = each * len(devices)
        slots = np.array([devices.index(readers[row // each]) * each + row % each for row in range(rows)])
        own = tuple(row for row in range(rows) if readers[row // each].process_index == jax.process_index())
        self.share, self._own_slots = HostShard(rows, own), slots[list(own)]
        self._spread = NamedSharding(sharding.mesh, PartitionSpec(sharding.mesh.axis_names))
        # A collective, so it is launched from the caller's thread, in the same order as the steps on every host.
        self.finish = jax.jit(lambda batch: Batch(*(array[slots] for array in batch)), out_shardings=sharding)

    def place(self, own: np.ndarray) -> jax.Array:
        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            places = self._own_slots - (index[0].start or 0 if index else 0)
            here, block = (places >= 0) & (places < self._each), np.zeros((self._each, own.shape[1]), own.dtype)
            block[places[here]] = own[here]
            return block

        return jax.make_array_from_callback((self._slots, own.shape[1]), self._spread, shard)
