"""A rough model of memory and step time. It only orders layouts; the compiler decides what fits."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from MaxText.model import cost
from MaxText.model.spec import ModelSpec

# For each policy: values kept for one token of one layer, in units of (width, query channels, key and value channels,
# hidden width); and the share of a layer's forward pass that runs again.
_POLICIES = {
    "none": ((8, 4, 2, 5), 0.0),
    "minimal": ((2, 2, 1, 2), 0.08),
    "save_dot_with_context_except_mlp": ((2, 2, 1, 0), 0.48),
    "save_qkv_proj": ((1, 1, 1, 0), 0.62),
    "full": ((1, 0, 0, 0), 0.8),
}
_BEST_UTILISATION, _TOKENS_FOR_HALF_OF_IT = 0.75, 300
_ACROSS_SLICES_BYTES_PER_S, _SCRATCH_BYTES = 6e9, 0.4e9


@dataclasses.dataclass(frozen=True)
class Hardware:
    name: str
    chips: int  # In one slice.
    slices: int
    memory: float  # Bytes that one device may use.
    flops: float
    link: float  # Bytes per second.


@dataclasses.dataclass(frozen=True)
class Workload:
    spec: ModelSpec
    parameters: int
    experts: int
    rows: int
    length: int
    value_bytes: int


@dataclasses.dataclass(frozen=True)
class Candidate:
    data: int
    fsdp: int
    tensor: int
    expert: int
    remat_policy: str
    micro: int  # Rows, over all devices.
    seconds: float
    memory: float

    def overrides(self, work: Workload, hardware: Hardware) -> dict[str, Any]:
        sizes = {f"ici_{axis}_parallelism": getattr(self, axis) for axis in ("data", "fsdp", "tensor", "expert")}
        return sizes | {
            "remat_policy": self.remat_policy,
            "per_device_batch_size": self.micro / (hardware.chips * hardware.slices),
            "gradient_accumulation_steps": work.rows // self.micro,
        }


def candidates(work: Workload, hardware: Hardware, policies: tuple[str, ...] = ()) -> list[Candidate]:
    """Every layout that divides the model and the batch, fastest first."""
    found = [
        _estimate(work, hardware, mesh, policy, micro)
        for mesh in _meshes(work, hardware.chips)
        for micro in _divisors(work.rows)
        if micro % (hardware.slices * hardware.chips // mesh[2]) == 0
        for policy in policies or _POLICIES
    ]
    return sorted(found, key=lambda candidate: (round(candidate.seconds, 6), candidate.memory))


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _meshes(work: Workload, chips: int) -> Iterator[tuple[int, int, int, int]]:
    block = work.spec.blocks[-1]
    splittable = (
        block.attention.kv_heads,
        work.spec.padded_vocab_size,
        *(part.hidden for part in (block.mlp, block.moe) if part),
    )
    for fsdp, tensor, expert in itertools.product(_divisors(chips), _divisors(chips), _divisors(work.experts)):
        fits = work.spec.embed % (fsdp * expert) == 0 and not any(size % tensor for size in splittable)
        if fits and tensor <= 16 and chips % (fsdp * tensor * expert) == 0:
            yield chips // (fsdp * tensor * expert), fsdp, tensor, expert


def _estimate(
    work: Workload, hardware: Hardware, mesh: tuple[int, int, int, int], policy: str, micro: int
) -> Candidate:
    spec, (data, fsdp, tensor, expert), size = work.spec, mesh, work.value_bytes
    (kept, again), layers, attention = (
        _POLICIES.get(policy, _POLICIES["full"]),
        len(spec.blocks),
        spec.blocks[-1].attention,
    )
    tokens, accumulation = micro * work.length / (hardware.slices * data * fsdp * expert), work.rows // micro
    channels = (attention.heads * attention.head_dim, 2 * attention.kv_heads * attention.head_dim)
    hidden = (
        max((cost.weight_flops(spec) / 6 / spec.embed - spec.vocab_size) / layers - channels[0] * 2 - channels[1], 0)
        / 3
    )
    widths = (spec.embed, *channels, hidden)

    def per_layer(units: tuple[int, ...]) -> float:
        return size * tokens * sum(count * width for count, width in zip(units, widths, strict=True)) / tensor

    shard, gathered = work.parameters / (fsdp * tensor * expert), work.parameters * size / (tensor * expert)
    memory = (
        shard * (16 + 4 * (accumulation > 1))
        + layers * per_layer(kept)
        + 0.7 * per_layer(_POLICIES["none"][0])
        + 3 * gathered / layers
        + 2 * size * spec.embed * spec.vocab_size / tensor
        + min(_SCRATCH_BYTES, 8 * tokens * spec.vocab_size)
    )

    flops = (cost.weight_flops(spec) + cost.attention_flops(spec, work.length)) * (1 + again / 3) * tokens / tensor
    compute = flops / (hardware.flops * _BEST_UTILISATION * tokens / (tokens + _TOKENS_FOR_HALF_OF_IT))
    weights = 3 * gathered * (1 - 1 / fsdp) / hardware.link  # Hidden behind the compute, as far as that lasts.
    activations = 10 * layers * size * tokens * spec.embed * (2 - 1 / tensor - 1 / expert) / hardware.link
    replicas = (
        2 * size * shard * ((1 - 1 / data) / hardware.link + (1 - 1 / hardware.slices) / _ACROSS_SLICES_BYTES_PER_S)
    )
    seconds = accumulation * (max(compute, weights) + 0.1 * min(compute, weights) + activations + replicas)
    return Candidate(data, fsdp, tensor, expert, policy, micro, seconds, memory)
