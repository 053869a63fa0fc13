"""Reads facts from the text of a compiled program."""

import collections
import math
import re
from typing import Any

import jax

from MaxText import private

_COLLECTIVE = re.compile(
    r" = (?P<result>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)"
    r"(?P<start>-start)?\("
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEE = re.compile(r"(?:calls|to_apply|body|(?:true|false)_computation)=%?([\w.\-]+)|branch_computations=\{(.*?)\}")
_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_KERNEL_MARKS = {
    "splash": "splash_m",
    "megablox": r"jit\(t?gmm\)",
    "cuDNN attention": rf"__cudnn\$fmha|{private.CUDNN_STAND_IN}",
    "tokamax attention": "(?i)mosaic_gpu.*attention|attention.*mosaic_gpu",
    "tokamax grouped matmul": "(?i)mosaic_gpu.*ragged|ragged.*mosaic_gpu",
}


def peak_bytes(compiled: Any) -> int:
    """Returns the peak on one device. Off a TPU, the compiler's own figure leaves out some of the scratch space."""
    memory = compiled.memory_analysis()
    if _platform(compiled) == "tpu":
        return memory.peak_memory_in_bytes
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return max(memory.peak_memory_in_bytes, held + memory.temp_size_in_bytes)


def kernels(text: str) -> list[str]:
    """Returns the names of the hand-written kernels in a program."""
    calls = [line.partition("backend_config")[0] for line in text.splitlines() if "custom_call_target" in line]
    return [name for name, mark in _KERNEL_MARKS.items() if any(re.search(mark, call) for call in calls)]


def data_dependent_loops(text: str) -> list[str]:
    """Returns the source of each loop of a GPU program whose condition the host must read on every trip."""
    loops = [line for line in text.splitlines() if " while(" in line and not _TRIP_COUNT.search(line)]
    return [_source(line) for line in loops]


def collective_bytes(text: str) -> dict[str, int]:
    """Returns, for each kind, about what one device sends in a step: the array, or twice that for an all-reduce."""
    walk = _Walk(dict(_COMPUTATION.findall(text)))
    entry = re.findall(r"^ENTRY %?([\w.\-]+)", text, re.MULTILINE)[0]
    walk.visit(entry, times=1, loop=entry)
    totals: collections.Counter[str] = collections.Counter()
    for kind, size in walk.sent.values():
        totals[kind] += size
    return dict(totals.most_common())


class _Walk:
    """Follows the calls of a program, and notes each collective once, with its bytes over all trips of its loops."""

    def __init__(self, bodies: dict[str, str]) -> None:
        self.sent: dict[Any, tuple[str, int]] = {}
        self._bodies = bodies
        self._visited: set[tuple[str, int, str]] = set()

    def visit(self, computation: str, times: int, loop: str) -> None:
        """`times` is how often the computation runs, and `loop` the body of the innermost loop around it."""
        if (computation, times, loop) in self._visited:
            return
        self._visited.add((computation, times, loop))
        for line in self._bodies.get(computation, "").splitlines():
            if match := _COLLECTIVE.search(line):
                self._note(match, line, computation, times, loop)
            for single, several in _CALLEE.findall(line):
                for callee in re.findall(r"[\w.\-]+", single or several):
                    if " while(" in line:
                        self.visit(callee, times * self._trips(line), callee)
                    else:
                        self.visit(callee, times, loop)

    def _note(self, match: re.Match[str], line: str, computation: str, times: int, loop: str) -> None:
        kind, size = _kind_and_bytes(match, line, computation)
        # An asynchronous collective appears in each of the fusions that it spans.
        channel = re.search(r"channel_id=(\d+)", line)
        identity = (channel[1], _source(line), size) if channel and "fus" in computation else (computation, line)
        sent = kind, size * times
        # A chain that starts outside a loop may make progress inside it, and still runs once.
        if chain := re.search(r'chain_id="(\d+)"', line):
            self.sent[chain[0], identity] = min(self.sent.get((chain[0], identity), sent), sent)
        else:
            self.sent[loop, identity] = sent

    def _trips(self, line: str) -> int:
        if known := _TRIP_COUNT.search(line):
            return int(known[1])
        condition = self._bodies[re.findall(r"condition=%?([\w.\-]+)", line)[0]]
        return max(map(int, re.findall(r"s32\[\]\S* constant\((\d+)\)", condition)), default=1)


def _source(line: str) -> str:
    named = re.search(r'op_name="(.*?)"', line)
    return named[1] if named else ""


def _platform(compiled: Any) -> str:
    return jax.tree.leaves(compiled.input_shardings)[0].mesh.devices.flat[0].platform


def _kind_and_bytes(match: re.Match[str], line: str, computation: str) -> tuple[str, int]:
    kind = match["kind"]
    sizes = [
        math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8
        for _, bits, shape in _ARRAY.findall(match["result"])
    ]
    size = sum(sizes)
    if match["start"] and kind == "all-gather":  # It returns its operands too, before as many results.
        size = sum(sizes[len(sizes) // 2 :])
    elif match["start"] and kind != "all-reduce":
        size = max(sizes)
    if kind == "reduce-scatter":
        return kind, size * _group_size(line)
    # The TPU compiler writes a reduce-scatter as a fusion of an all-reduce and a slice.
    if computation.startswith("all-reduce-scatter"):
        return "reduce-scatter", size
    return kind, 2 * size if kind == "all-reduce" else size


def _group_size(line: str) -> int:
    if listed := re.search(r"replica_groups=\{\{(.*?)\}", line):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(iota[1])
    mesh, axes = re.findall(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line)[0]
    return math.prod(int(size) for axis, size in re.findall(r"('\w+')=(\d+)", mesh) if axis in axes)
