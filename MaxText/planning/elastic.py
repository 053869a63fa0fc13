"""Fits a run to another number of devices than its keys were meant for. Its global batch stays the same."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from MaxText import console
from MaxText.errors import Refusal
from MaxText.parallel.hardware import Gpu
from MaxText.parallel.mesh import count_slices, describe_mesh
from MaxText.parallel.topology import Topology
from MaxText.planning import fit, tuning
from MaxText.pyconfig import Config
from MaxText.pyconfig.phases import BATCH_SIZE_KEYS
from MaxText.pyconfig.sections.cluster import AXES, MeshKeys, axis_key
from MaxText.store import migrate, trees
from MaxText.store.run_store import RunStore
from MaxText.training import phases
from MaxText.training.job import Job, Refit

_MOST_MESHES = 24  # Each takes a moment to try.


def planned_devices(config: Config, devices: int, folder: RunStore) -> int:
    """Returns the number of devices for which the batch keys count: those that give the run's own global batch."""
    if config.recovery.planned_devices:
        return config.recovery.planned_devices
    saved = folder.newest_metadata() if RunStore.resumed(config.run) else {}
    may_change = BATCH_SIZE_KEYS.intersection(config.checkpoint.allow_resume_changes)
    if "global_batch" not in saved or may_change or config.planning.auto_config:
        return devices
    before = migrate.planned_devices(saved)
    if before in (0, devices):
        return devices
    try:
        reached, plans, _ = phases.plan_phases(config, before)
    except Refusal:  # The user has written the keys anew, for today's devices.
        return devices
    step = trees.saved_steps(folder.checkpoints)[-1]
    rows = [plan.rows for phase, plan in zip(reached, plans, strict=True) if phase.start <= step][-1]
    return before if rows == saved["global_batch"] else devices


def build_jobs(config: Config, devices: Sequence[Any], planned: int = 0) -> list[Job]:
    """Returns each phase's job, on the keys' own mesh if that fits these devices, and else on the nearest that does."""
    planned = planned or config.recovery.planned_devices
    if planned in (0, len(devices)):
        return phases.build_jobs(config, devices)
    if config.planning.auto_config:
        raise Refusal("auto_config chooses the layout for any number of devices. Leave planned_devices out.")
    phases.plan_phases(config, planned)  # A fault of the batch keys is no fault of a mesh.

    refusals = []
    doubtful: list[Job] = []  # The estimate is rough, so where it passes no mesh, the compiler gets to judge one.
    for mesh in itertools.islice(_meshes(config.mesh, devices), _MOST_MESHES):
        try:
            jobs = phases.build_jobs(config, devices, Refit(planned, mesh))
            fit.check_sizes(jobs)
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        if all(map(tuning.may_fit, jobs)):
            return jobs
        doubtful = doubtful or jobs
    if doubtful:
        return doubtful
    raise Refusal(f"The run was planned for {planned} devices, and no mesh fits it to {len(devices)}.\n{refusals[-1]}")


def fewer_hosts(config: Config, topology: Topology, least: int) -> list[int]:
    """Returns the smaller numbers of a topology's hosts, down to `least`, to which the job can be fitted."""
    assert isinstance(topology.accelerator, Gpu)
    name = topology.accelerator.full_name  # By which their memory is known.
    devices = [dataclasses.replace(device, device_kind=name) for device in topology.stand_ins()]
    hosts = topology.hosts_per_slice * topology.slices
    planned = config.recovery.planned_devices or len(devices)
    counts = []
    for count in range(hosts - 1, least - 1, -1):
        with contextlib.suppress(Refusal):
            if all(map(tuning.may_fit, build_jobs(config, devices[: count * len(devices) // hosts], planned))):
                counts.append(count)
    return counts


def announce(job: Job) -> None:
    """Says what was chosen for a job whose keys were meant for other devices."""
    if not job.refit:
        return
    plan = job.plan
    padding = f", of which {plan.padding} are padding" if plan.padding else ""
    console.say(
        f"note: the run was planned for {job.refit.planned_devices} devices, and has {len(job.devices)}. It keeps its "
        f"global batch of {plan.rows} sequences, as {plan.accumulation} x {plan.micro}{padding}, on the mesh "
        f"{describe_mesh(job.model.execution.layout.mesh)}."
    )


def _meshes(keys: MeshKeys, devices: Sequence[Any]) -> Iterator[dict[str, int]]:
    """Yields overrides of the mesh keys: none, and then all others from the nearest to the farthest."""
    yield {}
    slices = count_slices(keys, devices)
    within = _splits(keys, "ici", len(devices) // slices)
    across = _splits(keys, "dcn", slices)
    meshes = [ici | dcn for ici, dcn in itertools.product(within, across)]
    yield from sorted(meshes, key=lambda mesh: _distance(keys, mesh, len(devices)))


def _splits(keys: MeshKeys, network: str, count: int) -> list[dict[str, int]]:
    """Returns the sizes of a network's axes that multiply to `count`. Only data and fsdp may be new or grow."""
    splits: list[dict[str, int]] = [{}]
    for axis in AXES:
        if axis == "data":
            continue
        key = axis_key(network, axis)
        asked = getattr(keys, key)
        splits = [
            split | {key: size}
            for split in splits
            for size in _divisors(count // math.prod(split.values()))
            if axis == "fsdp" or asked == -1 or asked % size == 0
        ]
    return [split | {axis_key(network, "data"): count // math.prod(split.values())} for split in splits]


def _distance(keys: MeshKeys, mesh: Mapping[str, int], devices: int) -> tuple[float, float]:
    """Returns how far the axes that split a layer are from the keys, and then how far fsdp is. -1 asks for the most."""
    of_layers = 0.0
    of_fsdp = 0.0
    for key, size in mesh.items():
        asked = getattr(keys, key)
        distance = abs(math.log(size / (devices if asked == -1 else asked)))
        if key.endswith("_fsdp_parallelism"):
            of_fsdp += distance
        elif not key.endswith("_data_parallelism"):
            of_layers += distance
    return round(of_layers, 6), of_fsdp


def _divisors(count: int) -> list[int]:
    return [size for size in range(count, 0, -1) if count % size == 0]
