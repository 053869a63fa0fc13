"""The hardware that a job is for: this machine, or a topology that is only described."""

from typing import Any, NamedTuple

from MaxText.parallel import compiler_flags, heap, runtime
from MaxText.parallel.topology import Topology
from MaxText.pyconfig import Config


class Target(NamedTuple):
    """The devices to compile for."""

    devices: list[Any]
    topology: Topology | None  # None: this machine.

    def __str__(self) -> str:
        return str(self.topology or f"{len(self.devices)} x {self.devices[0].device_kind}")


def find_target(config: Config) -> Target:
    if not config.planning.compile_topology:
        return Target(runtime.start(config.runtime), None)
    topology = Topology.from_keys(config.planning)
    start_alone(config, topology)
    return Target(topology.compiler_devices(), topology)


def start_alone(config: Config, topology: Topology | None) -> None:
    """Starts JAX on this machine's CPU, ready to compile for the topology. Nothing may have used a device before."""
    runtime.keep_libtpu_local()
    runtime.mute_compiler_warnings()
    if topology and not topology.missing_compiler:
        compiler_flags.add_checked(config.runtime.compiler_flags, topology.platform)
    alone = {"hardware": "cpu", "skip_jax_distributed_system": True, "compiler_flags": (), "jax_cache_dir": ""}
    with heap.left_alone():  # No step will run here, and the compiler's threads would queue for one arena.
        runtime.start(config.runtime.model_copy(update=alone))
