"""The collectives of a compiled program: what each sends, and between which devices."""

import collections
import math
import re
from typing import Any, NamedTuple

import numpy as np

from MaxText.kernels.exchange import FURTHER_ROUNDS
from MaxText.planning.hlo import Computation, Instruction, Program, total_bytes

_KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all", "collective-permute")


class Collective(NamedTuple):
    """One call."""

    kind: str
    size: int  # Bytes of the whole array on one device, or twice that for an all-reduce.
    groups: list[list[int]]  # Places in the mesh. A permute has a group for each sender and its receiver.


def collective_bytes(program: Program) -> dict[str, int]:
    """Returns, for each kind, about what one device sends in a step."""
    totals: collections.Counter[str] = collections.Counter()
    for collective, times in collectives(program):
        totals[collective.kind] += collective.size * times
    return dict(totals.most_common())


def collectives(program: Program) -> list[tuple[Collective, int]]:
    """Returns each collective with how often it runs in a step, if the router spreads the tokens evenly."""
    walk = _Walk(program)
    walk.visit(program.entry, times=1, loop=program.entry)
    return list(walk.found.values())


def usual_trips(program: Program, loop: Instruction) -> int:
    return 0 if loop.source.endswith(f"{FURTHER_ROUNDS}/while") else program.trips(loop)


def as_collective(instruction: Instruction, computation: Computation, name: str = "") -> Collective | None:
    """Returns the collective that the instruction is or starts. `name` is that of its computation."""
    kind = instruction.opcode.removesuffix("-start")
    if kind not in _KINDS:
        return None
    groups = _groups(instruction)
    size = total_bytes(computation.inputs_of(instruction))
    if kind == "all-gather":
        size = total_bytes(instruction.arrays if kind == instruction.opcode else instruction.elements[1])
    elif kind == "ragged-all-to-all":  # One end's buffer has room to spare, and the other's is full.
        size = min(total_bytes(computation.arrays_of(operand)) for operand in instruction.operands[:2])
    elif name.startswith("all-reduce-scatter"):  # The TPU compiler writes it as a fusion of an all-reduce and a slice.
        kind = "reduce-scatter"
    elif kind == "all-reduce":
        size *= 2
    return Collective(kind, size, groups)


class _Walk:
    """Follows the calls of a program, and notes each collective once, with the trips of the loops around it."""

    def __init__(self, program: Program) -> None:
        self.found: dict[Any, tuple[Collective, int]] = {}
        self._program = program
        self._visited: set[tuple[str, int, str]] = set()

    def visit(self, name: str, times: int, loop: str) -> None:
        """`times` is how often the computation runs, and `loop` the body of the innermost loop around it."""
        if not times or (name, times, loop) in self._visited:
            return
        self._visited.add((name, times, loop))
        computation = self._program.computations[name]
        for instruction in computation.values():
            if collective := as_collective(instruction, computation, name):
                self._note(collective, instruction, name, times, loop)
            for callee in instruction.callees:
                if instruction.opcode == "while":
                    self.visit(callee, times * usual_trips(self._program, instruction), callee)
                else:
                    self.visit(callee, times, loop)

    def _note(self, collective: Collective, instruction: Instruction, name: str, times: int, loop: str) -> None:
        # On a TPU, an asynchronous collective appears in each of the fusions that it spans.
        channel = instruction.find(r"channel_id=(\d+)")
        identity = (
            (channel, instruction.source, collective.size) if channel and "fus" in name else (name, instruction.name)
        )
        # A chain that starts outside a loop may make progress inside it, and still runs once.
        chain = instruction.find(r'chain_id="(\d+)"')
        key = f"chain {chain}" if chain else loop, identity
        if key not in self.found or times < self.found[key][1]:
            self.found[key] = collective, times


def _groups(instruction: Instruction) -> list[list[int]]:
    """XLA lists the groups, or gives them as a transposed range, or as axes of a mesh. None at all means everybody."""
    if listed := instruction.find(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}"):
        return [_numbers(group) for group in re.findall(r"\{(.*?)\}", listed)]
    if ranged := re.search(r"replica_groups=\[([\d,]+)\]<=(\S+)", instruction.attributes):
        return _transposed_range(ranged[2]).reshape(_numbers(ranged[1])).tolist()
    on_mesh = re.search(r"replica_groups=mesh\[(.*?)\](?:,? ?device_ids=\((.*?)\))? ?\{(.*?)\}", instruction.attributes)
    if not on_mesh:
        return []
    sizes = {axis: int(size) for axis, size in re.findall(r"('\w+')=(\d+)", on_mesh[1])}
    order = on_mesh[2] or f"[{math.prod(sizes.values())}]"
    places = _transposed_range(order) if order.startswith("[") else np.array(_numbers(order))
    axes = [index for index, axis in enumerate(sizes) if axis in on_mesh[3]]
    grid = np.moveaxis(places.reshape(list(sizes.values())), axes, range(-len(axes), 0))
    return grid.reshape(-1, math.prod(grid.shape[-len(axes) :])).tolist()


def _transposed_range(text: str) -> np.ndarray:
    """Reads such as [2,8]T(1,0)."""
    shape, _, order = text.partition("T")
    return (
        np.arange(math.prod(_numbers(shape)))
        .reshape(_numbers(shape))
        .transpose(_numbers(order) or range(len(_numbers(shape))))
    )


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
