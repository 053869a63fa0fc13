"""The peak speeds of one device, and of its links to the others."""

from typing import Any, NamedTuple

from MaxText.parallel import hardware
from MaxText.parallel.hardware import ACCELERATORS
from MaxText.parallel.topology import Topology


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
