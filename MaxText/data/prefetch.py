"""Puts batches on the devices ahead of the step that needs them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Self, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from MaxText.data import grain_ops
from MaxText.data.batch import Batch, Batches, BatchWithState, HostShard, Source, State

_BATCHES_AHEAD = 2

_Index = tuple[slice, ...] | None  # The part of a global array that one device holds.


class Prefetcher:
    """An iterator over a source's batches as global arrays on the devices, with an `ended` that all hosts share.

    Every host must take its batches at the same points among its other device programs, since `next` may launch a
    collective. A source's error is raised at the batch that it spoils.
    """

    def __init__(
        self, source: Source, rows: int, sharding: NamedSharding, states: Sequence[State] = (), padding: int = 0
    ) -> None:
        """Each batch has `rows` of the source, and then `padding` empty ones."""
        several_hosts = jax.process_count() > 1
        self._mesh = cast(Mesh, sharding.mesh)
        self._must_agree_on_end = several_hosts and source.ends_unevenly
        self._placement: _DirectPlacement | _RelayedPlacement
        if several_hosts and source.hosts_per_reader > 1:
            self._placement = _RelayedPlacement(rows + padding, sharding, source.hosts_per_reader)
        else:
            self._placement = _DirectPlacement(rows + padding, sharding)
        if padding:
            self._on_host = _padded(source, self._placement.shard, rows, states)
        else:
            self._on_host = source.batches(self._placement.shard, states)
        placed = (self._place(loaded) for loaded in self._on_host)
        self._on_devices = grain_ops.prefetch(placed, _BATCHES_AHEAD) if source.reads_files else placed

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BatchWithState:
        placed = next(self._on_devices)
        ended = _ended_on_all_hosts(placed.ended, self._mesh) if self._must_agree_on_end else placed.ended
        return placed._replace(batch=self._placement.distribute(placed.batch), ended=ended)

    def close(self) -> None:
        self._on_devices.close()
        self._on_host.close()

    def _place(self, loaded: BatchWithState) -> BatchWithState:
        return loaded._replace(batch=jax.tree.map(self._placement.place, loaded.batch))


def _padded(source: Source, shard: HostShard, rows: int, states: Sequence[State]) -> Batches:
    """Yields a host's shard of batches in which only the first `rows` have data."""
    real = tuple(row for row in shard.rows if row < rows)
    # A host that has only padding reads one row anyway, since it has to know where the data stands.
    read = real or ((rows - 1,) if shard.rows else ())
    widths = ((0, len(shard.rows) - len(real)), (0, 0))
    with contextlib.closing(source.batches(HostShard(rows, read), states)) as batches:
        for loaded in batches:
            yield loaded._replace(batch=jax.tree.map(lambda array: np.pad(array[: len(real)], widths), loaded.batch))


def _ended_on_all_hosts(ended_here: bool, mesh: Mesh) -> bool:
    """Returns whether every host's shard of the data has ended.

    All hosts launch the reduction, but one that still has data knows the answer and does not wait for it. So only a
    host without data waits for the step before, which its devices have to finish first.
    """
    one_for_each_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    flags = jax.make_array_from_callback((mesh.size,), one_for_each_device, lambda _: np.array([ended_here], np.int32))
    ended_everywhere = _smallest(mesh)(flags)
    return ended_here and bool(ended_everywhere)


@functools.cache
def _smallest(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda flags: flags.min(), out_shardings=NamedSharding(mesh, PartitionSpec()))


class _DirectPlacement:
    """Each host reads the rows that its own devices hold."""

    def __init__(self, rows: int, sharding: NamedSharding) -> None:
        held: set[int] = set()
        for index in sharding.addressable_devices_indices_map((rows,)).values():
            held.update(_rows_of(index, rows))
        self.shard = HostShard(rows, tuple(sorted(held)))
        self._sharding = sharding

    def place(self, own: np.ndarray) -> jax.Array:
        """Turns this host's [own rows, length] into its part of the global [rows, length]."""

        def for_device(index: _Index) -> np.ndarray:
            wanted = _rows_of(index, self.shard.total)
            first = self.shard.rows.index(wanted.start)
            return own[first : first + len(wanted)]

        return jax.make_array_from_callback((self.shard.total, own.shape[1]), self._sharding, for_device)

    def distribute(self, batch: Batch) -> Batch:
        return batch


class _RelayedPlacement:
    """Only some hosts read. They put the rows on their own devices, which then pass them on.

    The rows first go into a staging array with the same number of slots on every device. The slots of hosts that do
    not read stay empty.
    """

    def __init__(self, rows: int, sharding: NamedSharding, hosts_per_reader: int) -> None:
        devices = list(sharding.mesh.devices.flat)
        readers = [device for device in devices if device.process_index % hosts_per_reader == 0]
        readers.sort(key=lambda device: device.process_index)
        per_device = -(-rows // len(readers))
        reader_of_row = [readers[row // per_device] for row in range(rows)]
        slot_of_row = np.array(
            [devices.index(reader_of_row[row]) * per_device + row % per_device for row in range(rows)]
        )
        own_rows = [row for row in range(rows) if reader_of_row[row].process_index == jax.process_index()]

        self.shard = HostShard(rows, tuple(own_rows))
        self._own_slots = slot_of_row[own_rows]
        self._slots = per_device * len(devices)
        self._staging = NamedSharding(sharding.mesh, PartitionSpec(sharding.mesh.axis_names))
        # This is a collective, so it is launched from the caller's thread, in the same order on every host.
        self.distribute = jax.jit(lambda batch: Batch(*(array[slot_of_row] for array in batch)), out_shardings=sharding)

    def place(self, own: np.ndarray) -> jax.Array:
        """Turns this host's [own rows, length] into its part of the staging array, [slots, length]."""

        def for_device(index: _Index) -> np.ndarray:
            slots = _rows_of(index, self._slots)
            is_here = (self._own_slots >= slots.start) & (self._own_slots < slots.stop)
            block = np.zeros((len(slots), own.shape[1]), own.dtype)
            block[self._own_slots[is_here] - slots.start] = own[is_here]
            return block

        return jax.make_array_from_callback((self._slots, own.shape[1]), self._staging, for_device)


def _rows_of(index: _Index, total: int) -> range:
    return range(total)[index[0]] if index else range(total)
