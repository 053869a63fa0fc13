"""A rough model of memory and step time. It only orders the choices; the compiler decides what fits."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax

from MaxText.kernels.cross_entropy import CHUNK_LOGITS
from MaxText.model import cost
from MaxText.model.remat import kept_on_device, kept_tensors
from MaxText.model.spec import BlockSpec, ModelSpec, TensorCost
from MaxText.model.transformer import Transformer
from MaxText.planning.step_time import Speeds
from MaxText.pyconfig.sections.execution import MemoryKeys

# Those that `plan` chooses from.
_POLICIES = ("none", "minimal", "save_dot_with_context_except_mlp", "save_qkv_proj", "full")
_LARGEST_TENSOR_AXIS = 16
_BEST_UTILISATION = 0.75
_TOKENS_FOR_HALF_OF_IT = 300
_ELEMENTWISE_SHARE = 0.03  # Of a step, spent on norms and activations that every policy but `none` computes again.
_LEAST_PIECE = 1024  # Tokens of a row on each device of the sequence axis. With fewer, attention waits for the links.
LAYER_INPUT = "decoder_layer_input"


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What a plan is made for."""

    name: str
    platform: str
    devices: int  # In one slice.
    slices: int
    memory: float  # Bytes that one device may use.
    speeds: Speeds
    splits_rows: bool = False  # Whether the slices are to split each row, even where they could split the batch.


@dataclasses.dataclass(frozen=True)
class Workload:
    """One step of one model."""

    spec: ModelSpec
    parameters: int
    expert_parameters: int  # Those of them that are in routed experts.
    sequences: int  # In the global batch.
    length: int
    value_bytes: int  # Of the compute type.
    memory_keys: MemoryKeys
    keeps_average: bool = False  # Of the weights, for `ema_decay`.

    @classmethod
    def of(cls, model: Transformer, sequences: int, length: int) -> "Workload":
        spec = model.spec
        routed = [block.moe for block in spec.blocks if block.moe]
        in_experts = sum(moe.experts * cost.expert_weights(moe, spec.embed) for moe in routed)
        execution = model.execution
        return cls(
            spec, model.parameter_count, in_experts, sequences, length, execution.dtype.itemsize, execution.memory
        )


class MeshSizes(NamedTuple):
    """The axes that `plan` chooses, within a slice."""

    data: int
    fsdp: int
    tensor: int
    expert: int
    sequence: int = 1


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A layout, with its estimated step time and bytes on each device."""

    mesh: MeshSizes
    remat_policy: str
    micro_batch: int  # Sequences, over all devices.
    seconds: float
    memory: float
    sequence_slices: int = 1  # The slices split each row where they cannot split the batch.

    def overrides(self, work: Workload, hardware: Hardware) -> dict[str, Any]:
        sizes = {f"ici_{axis}_parallelism": size for axis, size in self.mesh._asdict().items()}
        if self.sequence_slices > 1:
            sizes |= {"dcn_data_parallelism": 1, "dcn_sequence_parallelism": self.sequence_slices}
        return sizes | {
            "remat_policy": self.remat_policy,
            "per_device_batch_size": self.micro_batch / (hardware.devices * hardware.slices),
            "gradient_accumulation_steps": work.sequences // self.micro_batch,
        }


def candidates(
    work: Workload, hardware: Hardware, policies: Collection[str] = (), sequence: int = 0
) -> list[Candidate]:
    """Returns every layout that divides the model and the batch, fastest first. `sequence` is the user's, if any."""
    found = []
    sequence_slices = hardware.slices if hardware.splits_rows or work.sequences % hardware.slices else 1
    for mesh in _meshes(work, hardware.devices):
        pieces = mesh.sequence * sequence_slices
        if pieces > 1 and mesh.sequence != sequence and not _is_worth_splitting(work, pieces):
            continue
        batch_shards = hardware.slices * hardware.devices // (mesh.tensor * pieces)
        micro_batches = [size for size in _divisors(work.sequences) if size % batch_shards == 0]
        for micro_batch, policy in itertools.product(micro_batches, policies or _POLICIES):
            found.append(_estimate(work, hardware, mesh, policy, micro_batch, sequence_slices))
    return sorted(found, key=lambda candidate: (round(candidate.seconds, 6), candidate.memory))


def _is_worth_splitting(work: Workload, pieces: int) -> bool:
    """A recurrent mixer would gather its rows again."""
    stays_split = all(mixer.splits_sequences for mixer in work.spec.mixers)
    return stays_split and work.length % pieces == 0 and work.length // pieces >= _LEAST_PIECE


def shard_bytes(tree: Any) -> int:
    """Returns what one device holds of a tree of abstract arrays. Those in the host's memory do not count."""
    on_device = [leaf for leaf in jax.tree.leaves(tree) if leaf.sharding.memory_kind != "pinned_host"]
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in on_device)


def temporary_bytes(work: Workload, keys: MemoryKeys, platform: str, tokens: float, mesh: MeshSizes) -> float:
    """Estimates what one device needs besides the state and the gradients, if it has this many tokens."""
    spec = work.spec
    size = work.value_bytes
    layers = len(spec.blocks)
    kept = kept_on_device(keys)
    activations = size * tokens * kept_values(spec, work.length, kept) / mesh.tensor

    experts = size * work.expert_parameters / (mesh.tensor * mesh.expert)
    weights = size * (work.parameters - work.expert_parameters) / mesh.tensor + experts
    if kept is None:  # Copies of the weights in the compute type are kept too. Under FSDP, a loop keeps only shards.
        is_sharded = keys.scan_layers is True and mesh.fsdp * mesh.sequence > 1
        activations += experts if is_sharded else weights

    one_layer = 0.7 * size * tokens * cost.activation_values(spec) / (layers * mesh.tensor) + 3 * weights / layers
    logits = min(tokens * spec.vocab_size / mesh.tensor, CHUNK_LOGITS[platform])
    head_grad_size = size if platform == "tpu" else 4
    head = (size + head_grad_size) * spec.embed * spec.vocab_size / mesh.tensor + 8 * logits
    return activations + max(one_layer, head)


def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def _meshes(work: Workload, devices: int) -> Iterator[MeshSizes]:
    spec = work.spec
    split_by_tensor = {spec.padded_vocab_size}
    for block in set(spec.blocks):
        split_by_tensor.update(part.hidden for part in (block.mlp, block.moe) if part)
        split_by_tensor.add(block.mixer.tensor_parallel_heads)
    tensor_sizes = [size for size in _divisors(math.gcd(devices, *split_by_tensor)) if size <= _LARGEST_TENSOR_AXIS]
    expert_sizes = _divisors(spec.moe.experts if spec.moe else 1)
    for fsdp, tensor, expert, sequence in itertools.product(
        _divisors(devices), tensor_sizes, expert_sizes, _divisors(math.gcd(devices, work.length))
    ):
        data, left_over = divmod(devices, fsdp * tensor * expert * sequence)
        if not left_over and spec.embed % (fsdp * expert * sequence) == 0:
            yield MeshSizes(data, fsdp, tensor, expert, sequence)


def _estimate(
    work: Workload, hardware: Hardware, mesh: MeshSizes, policy: str, micro_batch: int, sequence_slices: int
) -> Candidate:
    keys = work.memory_keys.model_copy(update={"remat_policy": policy, "scan_layers": hardware.platform == "tpu"})
    tokens = micro_batch * work.length * mesh.tensor / (hardware.slices * hardware.devices)
    accumulation = work.sequences // micro_batch
    shard = work.parameters / (mesh.fsdp * mesh.tensor * mesh.expert * mesh.sequence * sequence_slices)
    float32_copies = 5 if accumulation > 1 else 4  # The weight, two moments, the gradient, and its running sum.
    float32_copies += work.keeps_average
    memory = 4 * float32_copies * shard + temporary_bytes(work, keys, hardware.platform, tokens, mesh)
    seconds = accumulation * _micro_batch_seconds(work, hardware, mesh, keys, tokens)
    return Candidate(mesh, policy, micro_batch, seconds, memory, sequence_slices)


def _micro_batch_seconds(work: Workload, hardware: Hardware, mesh: MeshSizes, keys: MemoryKeys, tokens: float) -> float:
    spec = work.spec
    size = work.value_bytes
    speeds = hardware.speeds
    flops = cost.weight_flops(spec) + cost.attention_flops(spec, work.length)
    if keys.remat_policy != "none":
        flops += _ELEMENTWISE_SHARE * flops + recomputed_flops(spec, work.length, kept_tensors(keys))
    utilisation = _BEST_UTILISATION * tokens / (tokens + _TOKENS_FOR_HALF_OF_IT)
    compute = flops * tokens / mesh.tensor / (speeds.flops * utilisation)

    weight_shards = mesh.fsdp * mesh.sequence
    gathered = size * work.parameters / (mesh.tensor * mesh.expert)
    weights = 3 * gathered * (1 - 1 / weight_shards) / speeds.link
    exchanged_share = sum(1 - 1 / ways for ways in (mesh.tensor, mesh.expert, mesh.sequence))
    activations = 10 * len(spec.blocks) * size * tokens * spec.embed * exchanged_share / speeds.link
    seconds_per_byte = (1 - 1 / mesh.data) / speeds.link + (1 - 1 / hardware.slices) / speeds.network
    replicas = 2 * gathered / weight_shards * seconds_per_byte
    # The weights' gathers hide behind the compute, as far as that lasts.
    return max(compute, weights) + 0.1 * min(compute, weights) + activations + replicas


def tensor_costs(spec: ModelSpec, length: int) -> dict[str, TensorCost]:
    """Returns the cost of each tensor that the backward pass needs, by its name in `model/remat.py`."""
    totals: dict[str, TensorCost] = collections.defaultdict(lambda: TensorCost(0, 0))
    for block, count in collections.Counter(spec.blocks).items():
        own = _mixer_tensors(block, spec.embed, length) | _feed_forward_tensors(block, spec.embed)
        own[LAYER_INPUT] = TensorCost(spec.embed, 0)
        for name, (values, flops) in own.items():
            totals[name] = TensorCost(totals[name].values + count * values, totals[name].flops + count * flops)
    return dict(totals)


def kept_values(spec: ModelSpec, length: int, kept: Collection[str] | None) -> float:
    """Returns how many values stay on the device for the backward pass. None stands for `remat_policy=none`."""
    if kept is None:
        return cost.activation_values(spec)
    return sum(tensor.values for name, tensor in tensor_costs(spec, length).items() if name in kept)


def recomputed_flops(spec: ModelSpec, length: int, kept: Collection[str] | None) -> float:
    if kept is None:
        return 0.0
    return sum(tensor.flops for name, tensor in tensor_costs(spec, length).items() if name not in kept)


def _mixer_tensors(block: BlockSpec, embed: int, length: int) -> dict[str, TensorCost]:
    tensors = block.mixer.remat_tensors(embed, length)
    if block.residual != "sequential" and not block.post_attention_norm:  # Nothing reads it again.
        tensors.pop("out_proj", None)
    return tensors


def _feed_forward_tensors(block: BlockSpec, embed: int) -> dict[str, TensorCost]:
    first = 0.0
    others = 0.0
    if block.mlp:
        first += block.mlp.hidden
        others += block.mlp.hidden * (len(block.mlp.activations) - 1)
    if block.moe:
        routed = cost.experts_run(block.moe) * block.moe.hidden
        first += routed
        others += routed * (len(block.moe.activations) - 1)
    tensors = {"mlpwi_0": TensorCost(first, 2 * embed * first), "mlpwi_1": TensorCost(others, 2 * embed * others)}
    if block.post_mlp_norm:  # Otherwise nothing reads it again.
        tensors["mlpwo"] = TensorCost(embed, 2 * embed * first)
    return tensors
