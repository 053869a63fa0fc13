"""A batch, its size, and the contract of whatever supplies batches."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from MaxText.errors import Refusal
from MaxText.pyconfig.sections.run import BatchKeys

State = dict[str, Any]  # Survives JSON unchanged.


class Batch(NamedTuple):
    """Each is [rows, length]. Targets are already shifted. Segment 0 is padding; no token id is."""

    inputs: Any
    targets: Any
    positions: Any
    segment_ids: Any
    loss_weights: Any  # float32; the others are int32.

    @classmethod
    def padding(cls, rows: int, length: int) -> "Batch":
        inputs, targets, positions, segment_ids = np.zeros((4, rows, length), np.int32)
        return cls(inputs, targets, positions, segment_ids, np.zeros((rows, length), np.float32))


class BatchWithState(NamedTuple):
    batch: Batch
    state: State  # Continues after this batch.
    metrics: dict[str, float]


class HostShard(NamedTuple):
    """The part of every global batch that one host loads. Hosts whose devices hold the same rows overlap."""

    total: int
    rows: tuple[int, ...]  # Ascending.

    @classmethod
    def whole(cls, total: int) -> "HostShard":
        return cls(total, tuple(range(total)))


class Source(Protocol):
    packed: bool  # False promises one document per row, with any padding at its end.

    def batches(self, share: HostShard, states: Sequence[State] = ()) -> Iterator[BatchWithState]:
        """Never ends: after the data come batches of padding, so hosts need not agree on who ran out first.

        `states` has the last state of each host that saved, however many there were. The global batches depend
        on neither their number nor today's.
        """


@dataclasses.dataclass(frozen=True)
class BatchPlan:
    """Sizes in rows, over all devices."""

    micro: int
    accumulation: int
    evaluation: int
    length: int

    @property
    def rows(self) -> int:
        return self.micro * self.accumulation

    @property
    def tokens(self) -> int:
        return self.rows * self.length


def plan_batches(keys: BatchKeys, devices: int) -> BatchPlan:
    def rows(key: str) -> int:
        if not (count := int(getattr(keys, key) * devices + 1e-9)):
            raise Refusal(f"{key}={getattr(keys, key)} gives no whole row on {devices} device(s). Raise it.")
        return count

    micro, accumulation = rows("per_device_batch_size"), keys.gradient_accumulation_steps
    if wanted := keys.global_batch_size:
        if wanted % micro or accumulation not in (1, wanted // micro):
            raise Refusal(
                f"global_batch_size={wanted} is not made of {accumulation if accumulation > 1 else 'whole'} micro "
                f"batches of {micro} rows (per_device_batch_size={keys.per_device_batch_size:g} on {devices} "
                "device(s)).\nChange per_device_batch_size, and leave gradient_accumulation_steps at 1."
            )
        accumulation = wanted // micro
    evaluation = rows("eval_per_device_batch_size") if keys.eval_per_device_batch_size > 0 else micro
    return BatchPlan(micro, accumulation, evaluation, keys.max_target_length)
