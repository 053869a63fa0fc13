"""Named hardware, such as v5e-256 or h100-8, and devices that describe it on a machine that has none."""

import dataclasses
import importlib.util
import itertools
import math
import re
from typing import Any

from MaxText.errors import Refusal
from MaxText.parallel import described_gpu, runtime
from MaxText.parallel.hardware import ACCELERATORS, Gpu, Tpu
from MaxText.pyconfig.sections.cluster import PlanningKeys

_MACHINE_NAMES = {"a3": "h100-8"}
_CUBE_SIDE = 4  # Large three-dimensional tori are made of cubes of 4 x 4 x 4 chips.
_WRAPPING_SIDE = 16  # A two-dimensional slice wraps round only along a side of the whole pod.


@dataclasses.dataclass(frozen=True)
class StandIn:
    """Enough of a device to check a mesh against, where its compiler is not installed."""

    id: int
    process_index: int
    slice_index: int
    device_kind: str
    platform: str = "gpu"  # A mesh of TPUs would be arranged by their coordinates.


@dataclasses.dataclass(frozen=True)
class Topology:
    """Slices of one kind of accelerator."""

    kind: str  # A key of `ACCELERATORS`.
    chips: int  # In one slice.
    slices: int = 1

    @classmethod
    def from_keys(cls, keys: PlanningKeys) -> "Topology":
        text = _MACHINE_NAMES.get(keys.compile_topology, keys.compile_topology.lower())
        kinds = {entry.xpk_name: kind for kind, entry in ACCELERATORS.items()} | {kind: kind for kind in ACCELERATORS}
        match = re.fullmatch(r"(.+)-(\d+)", text)
        if not match or match[1] not in kinds:
            raise Refusal(
                f"compile_topology={text} is not of the form KIND-SIZE, with a KIND of {', '.join(ACCELERATORS)}."
            )
        size = int(match[2])
        slices = max(keys.compile_topology_num_slices, 1)
        known = {topology.size: topology for topology in cls.sizes(kinds[match[1]])}
        largest = known[max(known)]
        if size in known:
            return dataclasses.replace(known[size], slices=slices)
        if not largest.is_tpu and size > largest.size and size % largest.size == 0:
            return dataclasses.replace(largest, slices=slices * size // largest.size)
        nearest = sorted(known, key=lambda other: abs(other - size))[:3]
        raise Refusal(f"There is no {text}. The nearest sizes are {', '.join(known[other].name for other in nearest)}.")

    @classmethod
    def sizes(cls, kind: str) -> list["Topology"]:
        """Returns every single slice of this kind, smallest first."""
        entry = ACCELERATORS[kind]
        if isinstance(entry, Gpu):
            whole_hosts = range(entry.chips_per_host, entry.largest_slice + 1, entry.chips_per_host)
            counts = sorted({1, 2, 4, *whole_hosts})
        elif entry.torus_dimensions == 2:
            counts = [1, 4, 8, 16, 32, 64, 128, 256]
        else:
            single = [1] if entry.devices_per_chip > 1 else []
            counts = [*single, 4, 8, 16, 32, *range(_CUBE_SIDE**3, entry.largest_slice + 1, _CUBE_SIDE**3)]
        return [cls(kind, chips) for chips in counts]

    @property
    def accelerator(self) -> Tpu | Gpu:
        return ACCELERATORS[self.kind]

    @property
    def is_tpu(self) -> bool:
        return isinstance(self.accelerator, Tpu)

    @property
    def platform(self) -> str:
        return "tpu" if self.is_tpu else "gpu"

    @property
    def size(self) -> int:
        """The number in its name. Three-dimensional TPUs count cores, of which a chip has two."""
        return 2 * self.chips if self._dimensions == 3 else self.chips

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.size}"

    def __str__(self) -> str:
        return self.name if self.slices == 1 else f"{self.slices} x {self.name}"

    @property
    def devices_per_slice(self) -> int:
        return self.chips * self.accelerator.devices_per_chip if isinstance(self.accelerator, Tpu) else self.chips

    @property
    def chips_per_host(self) -> int:
        return min(self.chips, self.accelerator.chips_per_host)

    @property
    def hosts_per_slice(self) -> int:
        return self.chips // self.chips_per_host

    @property
    def shape(self) -> str:
        """The most compact torus of a TPU slice, such as 4x4x8."""
        if self._dimensions == 3 and self.chips == 4:
            return "2x2x1"
        unit = _CUBE_SIDE if self._wraps else 1
        count = self.chips // unit**self._dimensions
        divisors = [side for side in range(1, count + 1) if count % side == 0]
        shapes = itertools.combinations_with_replacement(divisors, self._dimensions)
        best = min((shape for shape in shapes if math.prod(shape) == count), key=sum)
        return "x".join(str(unit * side) for side in best)

    @property
    def link_gb_per_s(self) -> float:
        """What a collective over the whole slice gets. Along an axis that does not wrap round, that is half."""
        if not self.is_tpu or self.chips == 1:
            return self.accelerator.link_gb_per_s
        sides = map(int, self.shape.split("x"))
        shares = [1 if self._wraps or side == _WRAPPING_SIDE else 0.5 for side in sides if side > 1]
        return self.accelerator.link_gb_per_s * sum(shares) / self._dimensions

    @property
    def missing_compiler(self) -> str:
        """What to install in order to compile for it here, or nothing."""
        installed = importlib.util.find_spec("libtpu") if self.is_tpu else runtime.has_cuda_plugin()
        if installed:
            return ""
        command = "pip install 'maxloom[gpu-compiler]'"
        if self.is_tpu:
            command = "pip install 'maxloom[tpu]', or TPU_COMPILER=1 ./setup.sh"
        return f"the {self.platform.upper()} compiler, which runs on Linux x86-64: {command}"

    def compiler_devices(self) -> list[Any]:
        """Returns devices that the real compiler compiles for."""
        if self.missing_compiler:
            raise Refusal(f"Compiling for {self.name} needs {self.missing_compiler}")
        entry = self.accelerator
        if isinstance(entry, Gpu):
            return described_gpu.devices(entry, self.slices, self.hosts_per_slice, self.chips_per_host)
        from jax.experimental import topologies

        runtime.keep_libtpu_local()
        cores_act_as_one = entry.torus_dimensions == 3 and entry.devices_per_chip == 1
        return topologies.get_topology_desc(
            f"{entry.compiler_name}:{self.shape}",
            "tpu",
            chip_config_name="megacore" if cores_act_as_one else "default",
            chips_per_host_bounds=(1, 1, 1) if self.chips == 1 else (2, 2, 1),
            num_slices=self.slices,
            wrap=(self._wraps,) * 3,
        ).devices

    def stand_ins(self) -> list[Any]:
        per_slice = self.devices_per_slice
        per_host = per_slice // self.hosts_per_slice
        indices = range(per_slice * self.slices)
        return [StandIn(index, index // per_host, index // per_slice, self.name) for index in indices]

    @property
    def _dimensions(self) -> int:
        return self.accelerator.torus_dimensions if isinstance(self.accelerator, Tpu) else 1

    @property
    def _wraps(self) -> bool:
        return self._dimensions == 3 and self.chips >= _CUBE_SIDE**3
