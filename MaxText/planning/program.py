"""Reads facts from the text of a compiled program."""

import re
from typing import Any

import jax

from MaxText import private
from MaxText.planning.hlo import Program, known_trips

_KERNEL_MARKS = {
    "splash": "splash_m",
    "megablox": r"jit\(t?gmm\)",
    "cuDNN attention": rf"__cudnn\$fmha|{private.CUDNN_STAND_IN}",
    "tokamax attention": "mosaic_gpu.*attention",
    "tokamax grouped matmul": "mosaic_gpu.*ragged_.*dot",
    "Pallas grouped matmul": r"mosaic_gpu.*grouped_matmul_of_\d+_flops(?!.*ragged)",
}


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
