"""A batch, its size, and the contract of a source of batches."""

import dataclasses
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from MaxText.data.formats.files import File
from MaxText.data.formats.records import Cursor
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.run import BatchKeys

_COST_OF_A_PASS = 0.5  # Of gathering the weights and adding the gradients, in rows on one device.

State = dict[str, Any]  # A position in the data. It survives JSON unchanged, and is saved with each checkpoint.


class Batch(NamedTuple):
    """The model's input for one step: one sequence in each row.

    Every array is [rows, length]. Targets are already shifted by one. Segment 0 is padding; no token id is.
    """

    inputs: Any  # int32
    targets: Any  # int32
    positions: Any  # int32
    segment_ids: Any  # int32
    loss_weights: Any  # float32. It is 0 for padding, and for a target that the data's loss mask leaves out.

    @classmethod
    def padding(cls, rows: int, length: int) -> "Batch":
        """Returns a batch on the host that is all padding, to be filled in."""
        ids = np.zeros((4, rows, length), np.int32)
        return cls(ids[0], ids[1], ids[2], ids[3], np.zeros((rows, length), np.float32))


class TaughtBatch(NamedTuple):
    """A `Batch`, and then a teacher's k likeliest tokens for each target, side by side as [rows, length * k]."""

    inputs: Any
    targets: Any
    positions: Any
    segment_ids: Any
    loss_weights: Any
    top_ids: Any  # int32
    top_log_probs: Any  # float32
    rest: Any  # float32 [rows, length]: the probability of all other tokens.

    @classmethod
    def padding(cls, rows: int, length: int, k: int) -> "TaughtBatch":
        wide = (rows, length * k)
        return cls(
            *Batch.padding(rows, length),
            np.zeros(wide, np.int32),
            np.zeros(wide, np.float32),
            np.zeros((rows, length), np.float32),
        )


class Origin(NamedTuple):
    """Where one document of a sequence comes from."""

    source: str  # Its name in a mixture.
    targets: int  # That it has in the sequence.
    file: File | None = None
    after: Cursor | None = None  # The place after its record.


class BatchWithState(NamedTuple):
    """A batch, with the position in the data that follows it.

    `ended` alone tells the end of the data. A batch whose loss weights are all 0 may be an ordinary one, in which the
    loss mask leaves out every target. From a `Prefetcher`, `ended` is a Python bool that is the same on all hosts for
    the same step, so a loop can leave on it before it dispatches the step.
    """

    batch: Any  # A `Batch`, or a `TaughtBatch`.
    state: State  # A source that is given this state continues after the batch.
    metrics: dict[str, float]
    ended: bool = False  # The data ran out before this batch, which is all padding. It stays true from then on.
    # Gives what `data/places.py` needs. That takes a while, so it is called only for a checkpoint or a new phase.
    places: Callable[[], Any] | None = None
    origins: Callable[[], list[list[Origin]]] | None = None  # Gives each row's documents, in their order.

    def state_to_save(self) -> State:
        """Returns the state, with each source's place if the reader can tell that."""
        return self.state | {"places": self.places()} if self.places and self.state else self.state


Batches = Generator[BatchWithState, None, None]


class HostShard(NamedTuple):
    """The rows of every global batch that one host loads. Hosts whose devices hold the same rows overlap."""

    total: int  # Rows of the global batch.
    rows: tuple[int, ...]  # Ascending.

    @classmethod
    def whole(cls, total: int) -> "HostShard":
        return cls(total, tuple(range(total)))


class Source:
    """Anything that gives one host its shard of each global batch."""

    reads_files: bool = True  # False if the batches cost nothing to make, so that no thread has to prefetch them.
    hosts_per_reader: int = 1  # Above 1, only one host in this many reads, and the devices pass the rows on.
    # True if a host's `ended` speaks only for its own shard, as with streamed data, where some streams run out before
    # others. The `Prefetcher` then reduces the hosts' flags on the devices.
    ends_unevenly: bool = False

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        """Yields for ever: after the data come batches of padding, with `ended` set.

        `states` has the last state of each host that saved, however many there were. The global batches depend
        on neither that number of hosts nor today's.
        """
        raise NotImplementedError


class MixedSource(Source):
    """A mixture whose sources can start anywhere. The `places` of its batches give a position for each of them."""

    kind: str  # A field that only its states have.

    def state_at(self, positions: Sequence[State | None], rows: int) -> State:
        """Returns a state from which each source goes on at its position, or starts. It counts tokens from 0."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class BatchPlan:
    """The sizes of a run's batches. Each counts the rows of all devices together."""

    micro: int  # Rows of one forward and backward pass.
    accumulation: int  # Micro batches in a step.
    evaluation: int  # Rows of an evaluation batch.
    length: int  # Tokens in a row.
    # Empty rows at the end of a batch, with which any number of devices can share it. `micro` counts them.
    padding: int = 0
    evaluation_padding: int = 0

    @property
    def rows(self) -> int:
        """The global batch, without padding."""
        return self.micro * self.accumulation - self.padding

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    def shared_by(self, shards: int, largest_micro: float) -> "BatchPlan":
        """Returns the same batches as micro batches that `shards` divides, and that are no larger than need be."""
        needed = math.ceil(self.rows / shards)

        def cost(rows_per_shard: int) -> float:
            return math.ceil(needed / rows_per_shard) * (rows_per_shard + _COST_OF_A_PASS)

        rows_per_shard = min(range(1, max(int(largest_micro / shards + 1e-9), 1) + 1), key=cost)
        micro = rows_per_shard * shards
        accumulation = math.ceil(needed / rows_per_shard)
        padding = micro * accumulation - self.rows
        return BatchPlan(micro, accumulation, self.evaluation, self.length, padding, -self.evaluation % shards)


def plan_batches(keys: BatchKeys, devices: int) -> BatchPlan:
    """Returns the batch sizes that the keys give on this number of devices."""
    micro = _global_rows(keys, "per_device_batch_size", devices)
    accumulation = keys.gradient_accumulation_steps
    if wanted := keys.global_batch_size:
        if wanted % micro or accumulation not in (1, wanted // micro):
            raise Refusal(
                f"global_batch_size={wanted} is not made of {accumulation if accumulation > 1 else 'whole'} micro "
                f"batches of {micro} sequences (per_device_batch_size={keys.per_device_batch_size:g} on {devices} "
                "device(s)).\nChange per_device_batch_size, and leave gradient_accumulation_steps at 1."
            )
        accumulation = wanted // micro
    evaluation = micro
    if keys.eval_per_device_batch_size > 0:
        evaluation = _global_rows(keys, "eval_per_device_batch_size", devices)
    return BatchPlan(micro, accumulation, evaluation, keys.max_target_length)


def _global_rows(keys: BatchKeys, key: str, devices: int) -> int:
    per_device = getattr(keys, key)
    rows = int(per_device * devices + 1e-9)  # A fraction such as 1/3 is not exact.
    if not rows:
        raise Refusal(f"{key}={per_device} gives no whole sequence on {devices} device(s). Raise it.")
    return rows
