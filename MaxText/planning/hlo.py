"""Parses the text of a compiled program into its instructions, and reads its kernels, loops and peak memory."""

import dataclasses
import math
import re
from typing import Any, NamedTuple

import jax

from MaxText import private

_HEADER = re.compile(r"(?P<entry>ENTRY )?%?(?P<name>[\w.\-]+) .*\{")
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<opcode>[a-z][\w\-]*)\((?P<operands>.*?)\)(?=, [a-z_]+=|$)"
)
_TYPE_TOKEN = re.compile(r"\{[^}]*\}|(?P<dtype>pred|[a-z]+\d\w*|token)\[(?P<shape>[\d,]*)\]|(?P<bracket>[()])")
_CALLEES = re.compile(r"(?:calls|to_apply|body|(?:true|false)_computation)=%?([\w.\-]+)|branch_computations=\{(.*?)\}")
_KERNEL_MARKS = {
    "splash": "splash_m",
    "megablox": r"jit\(t?gmm\)",
    "cuDNN attention": rf"__cudnn\$fmha|{private.CUDNN_STAND_IN}",
    "tokamax attention": "mosaic_gpu.*attention",
    "tokamax grouped matmul": "mosaic_gpu.*ragged_.*dot",
    "Pallas grouped matmul": r"mosaic_gpu.*grouped_matmul_of_\d+_flops(?!.*ragged)",
}


class Array(NamedTuple):
    """The type of an array."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        width = re.search(r"\d+", self.dtype)
        return int(width[0]) if width else 8


def total_bytes(arrays: list[Array]) -> int:
    return sum(array.size * array.bits // 8 for array in arrays)


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a computation."""

    name: str
    elements: list[list[Array]]  # The arrays in each element of its result, which has one element unless it is a tuple.
    opcode: str
    operands: list[str]  # Names. One that ends in #N stands for an element of a tuple.
    arguments: str  # What stands between its brackets, such as a constant's value.
    attributes: str

    @property
    def arrays(self) -> list[Array]:
        return [array for element in self.elements for array in element]

    @property
    def source(self) -> str:
        """The JAX scopes and the primitive that it comes from."""
        return self.find(r'op_name="(.*?)"')

    @property
    def callees(self) -> list[str]:
        found = _CALLEES.findall(self.attributes)
        return [name for single, several in found for name in re.findall(r"[\w.\-]+", single or several)]

    def find(self, pattern: str) -> str:
        """Returns the pattern's first group in the attributes, or nothing."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""


class Computation(dict[str, Instruction]):
    """Instructions by their names, in the order in which they run. The last is the result."""

    def arrays_of(self, operand: str) -> list[Array]:
        name, _, element = operand.partition("#")
        if name not in self:
            return []
        return self[name].elements[int(element.partition("#")[0])] if element else self[name].arrays

    def inputs_of(self, instruction: Instruction) -> list[Array]:
        return [array for operand in instruction.operands for array in self.arrays_of(operand)]


class Program:
    """A whole module."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        self.entry = ""
        current = Computation()
        for line in text.splitlines():
            if match := _INSTRUCTION.match(line):
                operands = re.findall(r"%([^\s,)]+)", match["operands"])
                fields = _elements(match["type"]), match["opcode"], operands, match["operands"], line[match.end() :]
                current[match["name"]] = Instruction(match["name"], *fields)
            elif header := _HEADER.fullmatch(line):
                current = self.computations[header["name"]] = Computation()
                self.entry = header["name"] if header["entry"] else self.entry

    def instructions(self) -> list[Instruction]:
        return [own for computation in self.computations.values() for own in computation.values()]

    def trips(self, loop: Instruction) -> int:
        """Returns how often a loop runs. Where the compiler does not say, a constant in its condition does."""
        if known := known_trips(loop):
            return known
        condition = self.computations[loop.find(r"condition=%?([\w.\-]+)")]
        constants = [own.arguments for own in condition.values() if own.opcode == "constant"]
        return max((int(value) for value in constants if value.isdigit()), default=1)


def known_trips(loop: Instruction) -> int:
    return int(loop.find(r'"known_trip_count":\{"n":"(\d+)"') or 0)


def _elements(text: str) -> list[list[Array]]:
    elements: list[list[Array]] = []
    depth = 0
    for token in _TYPE_TOKEN.finditer(text):
        if depth <= 1 and (token["dtype"] or (token["bracket"] == "(" and depth == 1)):
            elements.append([])
        if token["dtype"]:
            elements[-1].append(Array(token["dtype"], tuple(map(int, filter(None, token["shape"].split(","))))))
        depth += {"(": 1, ")": -1}.get(token["bracket"], 0)
    return elements


def peak_bytes(compiled: Any) -> int:
    """Returns the peak on one device. Off a TPU, the compiler's own figure leaves out some of the scratch space."""
    memory = compiled.memory_analysis()
    if _platform(compiled) == "tpu":
        return memory.peak_memory_in_bytes
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return max(memory.peak_memory_in_bytes, held + memory.temp_size_in_bytes)


def kernels(program: Program) -> list[str]:
    """Returns the names of the hand-written kernels in a program."""
    custom_calls = [own for own in program.instructions() if own.opcode == "custom-call"]
    calls = [own.name + own.attributes.partition("backend_config")[0] for own in custom_calls]
    return [name for name, mark in _KERNEL_MARKS.items() if any(re.search(mark, call) for call in calls)]


def data_dependent_loops(program: Program) -> list[str]:
    """Returns the source of each loop of a GPU program whose condition the host must read on every trip."""
    return [own.source for own in program.instructions() if own.opcode == "while" and not known_trips(own)]


def _platform(compiled: Any) -> str:
    return jax.tree.leaves(compiled.input_shardings)[0].mesh.devices.flat[0].platform
