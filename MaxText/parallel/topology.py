"""Named hardware, such as v5e-256, and devices that stand for it on a machine that has none."""

import dataclasses
import importlib.util
import itertools
import math
import re
from typing import Any, NamedTuple

from MaxText.errors import Refusal
from MaxText.parallel.runtime import keep_libtpu_local
from MaxText.pyconfig.sections.cluster import PlanningKeys


class Family(NamedTuple):
    """Sizes and speeds are one chip's, from the makers' documents."""

    compiler_name: str  # Empty for GPUs, whose compiler needs the hardware.
    gke_name: str
    xpk_name: str
    dimensions: int  # Of the torus.
    memory_gib: float
    tflops: float
    link_gb_per_s: float  # One way, over all links within a slice.
    largest: int  # Chips in a slice.


FAMILIES = {
    "v4": Family("v4", "tpu-v4-podslice", "v4", 3, 30.75, 275, 270, 4096),
    "v5e": Family("v5e", "tpu-v5-lite-podslice", "v5litepod", 2, 15.75, 197, 180, 256),
    "v5p": Family("v5", "tpu-v5p-slice", "v5p", 3, 95.7, 459, 540, 6144),
    "v6e": Family("v6e", "tpu-v6e-slice", "v6e", 2, 31.25, 918, 360, 256),
    "h100": Family("", "nvidia-h100-80gb", "h100-80gb", 1, 79.6, 989, 450, 8),
}


@dataclasses.dataclass(frozen=True)
class StandIn:
    """Enough of a device to check a mesh against."""

    id: int
    process_index: int
    slice_index: int
    device_kind: str
    platform: str = "gpu"


@dataclasses.dataclass(frozen=True)
class Topology:
    kind: str
    chips: int  # In one slice. A slice of GPUs is one host.
    slices: int = 1

    @classmethod
    def from_keys(cls, keys: PlanningKeys) -> "Topology":
        text = keys.compile_topology.replace("v5litepod", "v5e").replace("-80gb", "")
        match = re.fullmatch(rf"({'|'.join(FAMILIES)})-(\d+)", "h100-8" if text == "a3" else text)
        if not match:
            raise Refusal(
                f"compile_topology={text} is not of the form KIND-SIZE, with a KIND of {', '.join(FAMILIES)}."
            )
        named = {size.name: size for size in cls.sizes(match[1])}
        if match[0] not in named:
            nearest = sorted(named, key=lambda name: abs(int(name.partition("-")[2]) - int(match[2])))[:3]
            raise Refusal(f"There is no {match[0]}. The nearest sizes are {', '.join(nearest)}.")
        return dataclasses.replace(named[match[0]], slices=max(keys.compile_topology_num_slices, 1))

    @classmethod
    def sizes(cls, kind: str) -> list["Topology"]:
        family = FAMILIES[kind]
        counts = {
            1: [8],
            2: [1, 4, 8, 16, 32, 64, 128, 256],
            3: [4, 8, 16, 32, *range(64, family.largest + 1, 64)],
        }
        return [cls(kind, chips) for chips in counts[family.dimensions]]

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    @property
    def name(self) -> str:
        """v4 and v5p count cores, of which a chip has two."""
        return f"{self.kind}-{self.chips * (2 if self.family.dimensions == 3 else 1)}"

    def __str__(self) -> str:
        return self.name if self.slices == 1 else f"{self.slices} x {self.name}"

    @property
    def is_tpu(self) -> bool:
        return bool(self.family.compiler_name)

    @property
    def can_compile(self) -> bool:
        return self.is_tpu and importlib.util.find_spec("libtpu") is not None

    @property
    def chips_per_host(self) -> int:
        return self.chips if self.chips <= 8 and self.family.dimensions < 3 else 4

    @property
    def shape(self) -> str:
        """The most compact torus. Large three-dimensional ones are made of cubes of 4 x 4 x 4."""
        if self.family.dimensions == 3 and self.chips == 4:
            return "2x2x1"
        unit = 4 if self._wraps else 1
        count = self.chips // unit**self.family.dimensions
        divisors = [size for size in range(1, count + 1) if count % size == 0]
        shapes = itertools.combinations_with_replacement(divisors, self.family.dimensions)
        return "x".join(str(unit * side) for side in min((s for s in shapes if math.prod(s) == count), key=sum))

    def compiler_devices(self) -> list[Any]:
        """Devices that the real TPU compiler compiles for."""
        if not self.is_tpu:
            raise Refusal(f"Compiling for {self.name} needs the GPU itself. Run there, without compile_topology.")
        if not self.can_compile:
            raise Refusal("Compiling for a TPU needs its compiler, on Linux x86-64: pip install 'maxloom[tpu]'")
        from jax.experimental import topologies

        keep_libtpu_local()
        return topologies.get_topology_desc(
            f"{self.family.compiler_name}:{self.shape}",
            "tpu",
            chip_config_name="megacore" if self.family.dimensions == 3 else "default",
            chips_per_host_bounds=(1, 1, 1) if self.chips == 1 else (2, 2, 1),
            num_slices=self.slices,
            wrap=(self._wraps,) * 3,
        ).devices

    def stand_ins(self) -> list[Any]:
        indices = range(self.chips * self.slices)
        return [StandIn(index, index // self.chips_per_host, index // self.chips, self.name) for index in indices]

    @property
    def _wraps(self) -> bool:
        return self.family.dimensions == 3 and self.chips >= 64
