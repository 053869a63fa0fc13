"""Estimates how long a compiled step takes, by going through its schedule with two clocks.

A kernel takes a launch, and then the longer of its FLOPs and its bytes, each at a share of the device's peak. A
collective runs on the links' own clock, and costs only the time that the device has to wait for it.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from MaxText.kernels.devices import stated_flops
from MaxText.parallel import hardware
from MaxText.parallel.hardware import ACCELERATORS
from MaxText.parallel.topology import Topology
from MaxText.planning import traffic
from MaxText.planning.hlo import Array, Computation, Instruction, Program, total_bytes

# The shares of the peaks that kernels reach. docs/reference/performance.md compares them with steps on an H100.
_MATMUL_SHARE = 0.70
_HAND_WRITTEN_SHARE = {"attention": 0.45, "grouped_matmul": 0.55, "fp8_grouped_matmul": 0.9}
_MATMUL_RATE_BY_BITS = {8: 1.8, 16: 1.0}  # Wider operands run at half the rate.
_MEMORY_SHARE = 0.85
_LINK_SHARE = 0.8
_LAUNCH_SECONDS = 2e-6
_COLLECTIVE_SECONDS = 15e-6
_NO_KERNEL = (
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "partition-id",
    "after-all",
    "opt-barrier",
)
_SLICES = ("dynamic-slice", "slice", "gather")
_UPDATED_OPERAND = {"dynamic-update-slice": 1, "scatter": -1}

MATMULS = "matmuls"
MEMORY_BOUND = "norms, activations, copies and the optimizer"
UNSEEN = "kernels and loops that do not show their FLOPs"


class Speeds(NamedTuple):
    """All are per second."""

    flops: float
    memory: float  # Bytes, as are the next two.
    link: float  # Within a slice.
    network: float  # Between slices.

    @classmethod
    def of_topology(cls, topology: Topology) -> "Speeds":
        accelerator = topology.accelerator
        link = topology.link_gb_per_s * 1e9
        return cls(
            accelerator.tflops * 1e12, accelerator.memory_tb_per_s * 1e12, link, accelerator.network_gb_per_s * 1e9
        )

    @classmethod
    def of_device(cls, device: Any, devices_per_slice: int) -> "Speeds":
        """A CPU, and an accelerator that the table lacks, get round figures."""
        accelerator = hardware.identify(device.device_kind)
        if not accelerator:
            return _CPU if device.platform == "cpu" else _UNKNOWN
        kind = next(kind for kind, entry in ACCELERATORS.items() if entry is accelerator)
        chips = max(devices_per_slice // getattr(accelerator, "devices_per_chip", 1), 1)
        return cls.of_topology(Topology(kind, chips))


_CPU = Speeds(0.3e12, 30e9, 5e9, 5e9)
_UNKNOWN = Speeds(100e12, 1e12, 200e9, 6e9)


@dataclasses.dataclass
class Cost:
    """What a part of the program takes."""

    seconds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # By cause.
    flops: float = 0.0
    launches: int = 0

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def add(self, other: "Cost", times: int = 1) -> None:
        self.seconds.update({cause: times * seconds for cause, seconds in other.seconds.items()})
        self.flops += times * other.flops
        self.launches += times * other.launches


def estimate(program: Program, speeds: Speeds, slices: Sequence[int], least_flops: float = 0.0) -> Cost:
    """`slices` has the slice of each place in the mesh. `least_flops` are those that the model is known to need."""
    pricer = _Pricer(program, speeds, slices)
    cost = pricer.computation(program.entry)
    if least_flops > cost.flops:
        cost.add(_spent(UNSEEN, (least_flops - cost.flops) / (_MATMUL_SHARE * speeds.flops)))
    # A TPU hides collectives inside its kernels, but no step is shorter than its traffic.
    on_the_links = sum(times * pricer.seconds_to_send(each) for each, times in traffic.collectives(program))
    if on_the_links > cost.total:
        cost.add(_spent("waiting for the links", on_the_links - cost.total))
    return cost


def _spent(cause: str, seconds: float, flops: float = 0.0, launches: int = 0) -> Cost:
    cost = Cost(flops=flops, launches=launches)
    cost.seconds[cause] = seconds  # type: ignore[assignment]
    return cost


@dataclasses.dataclass(frozen=True)
class _Pricer:
    program: Program
    speeds: Speeds
    slices: Sequence[int]

    def computation(self, name: str) -> Cost:
        computation = self.program.computations[name]
        cost = Cost()
        links_free = 0.0
        under_way: dict[str, tuple[str, float]] = {}  # The kind and the end of each collective that has started.

        def wait_for(started: str) -> None:
            kind, end = under_way.pop(started)
            cost.add(_spent(f"waiting for {kind}", max(end - cost.total, 0.0)))

        for instruction in computation.values():
            if collective := self._collective(instruction, computation):
                links_free = max(links_free, cost.total) + self.seconds_to_send(collective)
                under_way[instruction.name] = collective.kind, links_free
                if not instruction.opcode.endswith("-start"):
                    wait_for(instruction.name)
            elif instruction.opcode.endswith("-done"):
                if instruction.operands[0] in under_way:
                    wait_for(instruction.operands[0])
            elif instruction.opcode == "while":
                if trips := traffic.usual_trips(self.program, instruction):
                    cost.add(self.computation(instruction.callees[0]), trips)
            elif instruction.opcode in ("call", "conditional", "async-start"):
                cost.add(max(map(self.computation, instruction.callees), key=lambda branch: branch.total))
            elif instruction.opcode not in _NO_KERNEL:
                cost.add(self._kernel(instruction, computation))
        for started in list(under_way):
            wait_for(started)
        return cost

    def seconds_to_send(self, collective: traffic.Collective) -> float:
        """Within a slice and between slices, data moves at the same time."""
        groups = collective.groups or [list(range(len(self.slices)))]
        members = len(groups[0])
        slices = max(len({self.slices[place] for place in group}) for group in groups)
        if collective.kind == "collective-permute":
            within, across = 1.0, slices - 1.0
        elif collective.kind.endswith("all-to-all"):
            within, across = 1 / slices - 1 / members, 1 - 1 / slices
        else:  # Each part enters a slice once, and the slice's devices share that work.
            within, across = 1 - slices / members, (slices - 1) / members
        seconds_per_byte = max(within / self.speeds.link, across / self.speeds.network) / _LINK_SHARE
        return _COLLECTIVE_SECONDS + collective.size * seconds_per_byte

    def _collective(self, instruction: Instruction, computation: Computation) -> traffic.Collective | None:
        callee = instruction.callees[0] if instruction.callees else ""
        if instruction.opcode != "async-start" and not callee.startswith("all-reduce-scatter"):
            return traffic.as_collective(instruction, computation)
        wrapped = self.program.computations[callee]
        return next(filter(None, (traffic.as_collective(own, wrapped, callee) for own in wrapped.values())), None)

    def _kernel(self, instruction: Instruction, computation: Computation) -> Cost:
        if instruction.opcode.startswith("fusion"):
            fused = self.program.computations[instruction.callees[0]]
            moved = _bytes_read(fused) + _bytes_written(fused, list(fused)[-1])
            work = [self._arithmetic(own, fused) for own in fused.values()]
        else:
            moved = _bytes_read(computation, instruction) + _bytes_written(computation, instruction.name)
            work = [self._arithmetic(instruction, computation)]
        arithmetic = Cost()
        for own in filter(None, work):
            arithmetic.add(own)
        seconds = _LAUNCH_SECONDS + max(arithmetic.total, moved / (_MEMORY_SHARE * self.speeds.memory))
        return _spent(next(iter(arithmetic.seconds), MEMORY_BOUND), seconds, arithmetic.flops, launches=1)

    def _arithmetic(self, instruction: Instruction, computation: Computation) -> Cost | None:
        """Returns the time in the matrix units, if the instruction uses them."""
        if instruction.opcode in ("dot", "convolution") or "__cublas" in instruction.find(r'call_target="(.*?)"'):
            left = computation.arrays_of(instruction.operands[0])[0]
            right = computation.arrays_of(instruction.operands[1])[0]
            flops = 2 * instruction.arrays[0].size * _terms_of_a_sum(instruction, left, right)
            rate = _MATMUL_SHARE * _MATMUL_RATE_BY_BITS.get(left.bits, 0.5)
            return _spent(MATMULS, flops / (rate * self.speeds.flops), flops)
        if instruction.opcode == "custom-call" and (stated := stated_flops(instruction.source)):
            flops = int(stated["flops"])
            cause = "attention" if stated["kind"] == "attention" else "the experts' matmuls"
            return _spent(cause, flops / (_HAND_WRITTEN_SHARE[stated["kind"]] * self.speeds.flops), flops)
        return None


def _terms_of_a_sum(product: Instruction, left: Array, right: Array) -> int:
    if product.opcode != "convolution":
        summed = product.find(r'lhs_contracting_dim\w*"?[=:][\[{](.*?)[\]}]')
        return math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", summed))
    # A TPU writes every matmul as a convolution. It uses windows for further axes, padded or dilated with zeros.
    left_axes, right_axes = product.find(r"dim_labels=(\w+)->").split("_")
    dilations = product.find(r"lhs_dilate=([\dx]+)").split("x")
    terms = right.shape[right_axes.index("i")]
    for axis in filter(str.isdigit, right_axes):
        window = right.shape[right_axes.index(axis)] / int(dilations[int(axis)] if dilations[0] else 1)
        terms *= math.ceil(min(window, left.shape[left_axes.index(axis)]))
    return terms


def _bytes_read(computation: Computation, alone: Instruction | None = None) -> int:
    """Counts what a fusion reads of its parameters, or what an instruction that stands `alone` reads of its operands.

    An array that is only sliced is read in part, and one that is only updated in place is not read.
    """
    readers = [alone] if alone else list(computation.values())
    inputs = alone.operands if alone else [own.name for own in readers if own.opcode == "parameter"]
    views = {name: name for name in inputs}  # For each name of an input or of a view of one, that input.
    read = dict.fromkeys(inputs, 0)
    for reader in readers:
        for position, operand in enumerate(reader.operands):
            if operand not in views:
                continue
            source = views[operand]
            if reader.opcode == "bitcast":
                views[reader.name] = source
            elif position == 0 and reader.opcode in _SLICES:
                read[source] += total_bytes(reader.arrays)
            elif position > 0 or reader.opcode not in _UPDATED_OPERAND:
                read[source] += total_bytes(computation.arrays_of(source))
    return sum(min(size, total_bytes(computation.arrays_of(name))) for name, size in read.items())


def _bytes_written(computation: Computation, name: str) -> int:
    instruction = computation.get(name)
    if instruction and instruction.opcode in ("tuple", "bitcast"):
        return sum(_bytes_written(computation, operand) for operand in instruction.operands)
    if instruction and instruction.opcode in _UPDATED_OPERAND:
        return total_bytes(computation.arrays_of(instruction.operands[_UPDATED_OPERAND[instruction.opcode]]))
    arrays = computation.arrays_of(name)
    if instruction and "__cublas" in instruction.attributes:  # Its last result is only a workspace.
        arrays = arrays[:1]
    return total_bytes(arrays)
