"""Reads facts from the text of a compiled program."""

import collections
import functools
import math
import re
from typing import Any

import jax

_COLLECTIVE = re.compile(
    r" = (?P<result>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)"
    r"(?P<start>-start)?\("
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEE = re.compile(r"(?:calls|to_apply|body|(?:true|false)_computation)=%?([\w.\-]+)|branch_computations=\{(.*?)\}")


def peak_bytes(compiled: Any) -> int:
    """On one device. The CPU compiler's own peak leaves out its scratch space."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    on_tpu = _platform(compiled) == "tpu"
    return memory.peak_memory_in_bytes if on_tpu else max(memory.peak_memory_in_bytes, held + memory.temp_size_in_bytes)


def collective_bytes(text: str) -> dict[str, int]:
    """For each kind, about what one device sends in a step: the whole array, or twice that for an all-reduce."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}$", text, re.MULTILINE | re.DOTALL))
    entry = re.findall(r"^ENTRY %?([\w.\-]+)", text, re.MULTILINE)[0]
    moved: dict[Any, tuple[str, int]] = {}

    @functools.cache
    def visit(name: str, times: int, loop: str) -> None:
        for line in bodies.get(name, "").splitlines():
            if match := _COLLECTIVE.search(line):
                kind, size = _collective(match, line, name)
                # An asynchronous one appears in each of the fusions that it spans.
                channel = re.search(r"channel_id=(\d+)", line)
                source = re.search(r'op_name="(.*?)"', line)
                identity = (channel[1], source and source[1], size) if channel and "fus" in name else (name, line)
                # A chain that starts outside a loop may make progress inside it, and still runs once.
                chain = re.search(r'chain_id="(\d+)"', line)
                key, sent = (chain[0] if chain else loop, identity), (kind, size * times)
                moved[key] = min(moved.get(key, sent), sent) if chain else sent
            looping = " while(" in line
            for single, several in _CALLEE.findall(line):
                for callee in re.findall(r"[\w.\-]+", single or several):
                    visit(callee, times * _trips(line, bodies) if looping else times, callee if looping else loop)

    visit(entry, 1, entry)
    totals: collections.Counter[str] = collections.Counter()
    for kind, size in moved.values():
        totals[kind] += size
    return dict(totals.most_common())


def kernels(text: str) -> list[str]:
    marks = {"splash": "splash_m", "megablox": "gmm", "cuDNN attention": "__cudnn$fmha"}
    calls = [line for line in text.splitlines() if "custom_call_target" in line]
    return [name for name, mark in marks.items() if any(mark in line.partition("backend_config")[0] for line in calls)]


def _platform(compiled: Any) -> str:
    return jax.tree.leaves(compiled.input_shardings)[0].mesh.devices.flat[0].platform


def _collective(match: re.Match[str], line: str, computation: str) -> tuple[str, int]:
    sizes = [
        math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8
        for _, bits, shape in _ARRAY.findall(match["result"])
    ]
    kind, size = match["kind"], max(sizes) if match["start"] and match["kind"] != "all-reduce" else sum(sizes)
    if kind == "reduce-scatter":
        return kind, size * _group_size(line)
    # The TPU compiler writes a reduce-scatter as a fusion of an all-reduce and a slice.
    if computation.startswith("all-reduce-scatter"):
        return "reduce-scatter", size
    return kind, size * (2 if kind == "all-reduce" else 1)


def _group_size(line: str) -> int:
    if listed := re.search(r"replica_groups=\{\{(.*?)\}", line):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(iota[1])
    mesh, axes = re.findall(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line)[0]
    return math.prod(int(size) for axis, size in re.findall(r"('\w+')=(\d+)", mesh) if axis in axes)


def _trips(line: str, bodies: dict[str, str]) -> int:
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
        return int(known[1])
    condition = bodies[re.findall(r"condition=%?([\w.\-]+)", line)[0]]
    return max(map(int, re.findall(r"s32\[\]\S* constant\((\d+)\)", condition)), default=1)
