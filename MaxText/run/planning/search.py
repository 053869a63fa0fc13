"""Finds a layout that fits: ranks them by estimate, then asks the compiler."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import psutil

from MaxText import console
from MaxText.cluster import program
from MaxText.cluster.estimates import Candidate, Hardware, Workload, candidates
from MaxText.data.batch import plan_batches
from MaxText.errors import Refusal
from MaxText.kernels.devices import compiler_options, peak_tflops
from MaxText.parallel import compiler_flags, runtime
from MaxText.parallel.mesh import build_layout, count_slices
from MaxText.parallel.topology import Topology
from MaxText.pyconfig import Config, Request, load
from MaxText.run.config import config_for_training
from MaxText.run.execution import build_model
from MaxText.run.job import Job, build_job

GIB = 2**30
_COMPILES = 4
_DOUBT = 1.1  # A layout this far over the limit, by estimate, is still worth compiling.
_PLANNED_AXES = ("data", "fsdp", "tensor", "expert")


class Target(NamedTuple):
    devices: list[Any]
    topology: Topology | None  # None: this machine.


class Fit(NamedTuple):
    compiled: Any  # None if it does not fit the device at all.
    peak: float


def for_planning(request: Request) -> Config:
    """As for training, but no data is needed, so there is no demo."""
    config = load(request)
    shaped_elsewhere = config.checkpoint.load_parameters_path or config.model.vocab_size == -1
    return config_for_training(request) if shaped_elsewhere else config


def find_target(config: Config) -> Target:
    if not config.planning.compile_topology:
        return Target(runtime.start(config.runtime), None)
    topology = Topology.from_keys(config.planning)
    compiler_flags.add(config.runtime.compiler_flags, "tpu")
    alone = {"hardware": "cpu", "skip_jax_distributed_system": True, "compiler_flags": (), "jax_cache_dir": ""}
    runtime.start(config.runtime.model_copy(update=alone))
    return Target(topology.compiler_devices(), topology)


def job_without_data(config: Config, devices: Sequence[Any]) -> Job:
    return build_job(config, devices, packed=config.data.dataset_type != "synthetic")


def try_to_fit(compile_job: Any) -> Fit:
    try:
        compiled = compile_job()
    except jax.errors.JaxRuntimeError as error:
        if not (used := re.search(r"RESOURCE_EXHAUSTED.*?([\d.]+) ?([MGT])", str(error), re.DOTALL)):
            raise
        return Fit(None, float(used[1]) * {"M": 2**20, "G": GIB, "T": 2**40}[used[2]])
    return Fit(compiled, program.peak_bytes(compiled))


def choose_layout(config: Config, target: Target) -> dict[str, Any]:
    """The overrides of the fastest layout that the compiler confirms. Mesh sizes and a policy that are set stay."""
    changed = config.changed()
    for key in changed:
        if re.fullmatch(r"[id]c[in]_\w+_parallelism", key) and key[4:-12] not in _PLANNED_AXES * key.startswith("ici"):
            raise Refusal(f"Plans cover the ici {', '.join(_PLANNED_AXES)} axes. With {key} set, use train_compile.")
    work, hardware = _workload(config, target), _hardware(config, target)
    ranked = _allowed(config, work, hardware)
    if not ranked:
        raise Refusal(
            f"No layout of {hardware.name} divides this model and a global batch of {work.rows} rows. "
            f"Make the batch a multiple of {len(target.devices)}, or free the mesh sizes."
        )
    console.say(
        f"planning {work.rows} rows of {work.length} on {hardware.name}, within {hardware.memory / GIB:.2f} GiB each"
    )
    peaks: dict[Candidate, float] = {}
    correction = 1 / _DOUBT
    for _ in range(_COMPILES):
        hopeful = [each for each in ranked if each not in peaks and each.memory * correction <= hardware.memory]
        if not hopeful:
            break
        choice = hopeful[0] if len(peaks) < _COMPILES - 1 else min(hopeful, key=lambda each: each.memory)
        overrides = choice.overrides(work, hardware)
        if target.devices[0].platform == "gpu" and choice.remat_policy == "none" and "scan_layers" not in changed:
            overrides["scan_layers"] = False  # A loop would copy every kept tensor in and out of a stack.
        try:
            build_layout(config.replace(**overrides).mesh, target.devices)
        except Refusal:
            overrides["allow_split_physical_axes"] = True
        peaks[choice] = _peak(job_without_data(config.replace(**overrides), target.devices))
        if peaks[choice] <= hardware.memory:
            _show([*peaks, *hopeful[1:4]], peaks, choice, work)
            return overrides
        correction = max(peaks[choice] / choice.memory, correction)
    least = min(peaks.get(each, each.memory * (correction if peaks else 1)) for each in ranked)
    raise Refusal(
        f"Nothing fits {hardware.name}: the leanest layout needs about {least / GIB:.2f} GiB on each device, "
        f"{(least - hardware.memory) / GIB:.2f} GiB more than the {hardware.memory / GIB:.2f} GiB that "
        f"auto_config_memory_fraction allows.\n{_larger(config, work, target, hardware)}"
    )


def _peak(job: Job) -> float:
    return try_to_fit(lambda: job.lower().compile(compiler_options(job.model.execution.layout.platform))).peak


def _allowed(config: Config, work: Workload, hardware: Hardware) -> list[Candidate]:
    fixed = {key: value for key, value in config.changed().items() if key.startswith("ici_") and value != -1}
    policy = config.memory.remat_policy
    ranked = candidates(work, hardware, () if policy == "auto" else (policy,))
    return [each for each in ranked if fixed.items() <= each.overrides(work, hardware).items()]


def _workload(config: Config, target: Target) -> Workload:
    model, batch = build_model(config, target.devices), config.batch
    rows = batch.global_batch_size or plan_batches(batch, len(target.devices)).rows
    size = jnp.dtype(config.precision.dtype).itemsize
    return Workload(model.spec, model.parameter_count, config.experts.num_experts, rows, batch.max_target_length, size)


def _hardware(config: Config, target: Target) -> Hardware:
    share = config.planning.auto_config_memory_fraction
    if topology := target.topology:
        family = topology.family
        speeds = family.tflops * 1e12, family.link_gb_per_s * 1e9
        return Hardware(str(topology), topology.chips, topology.slices, share * family.memory_gib * GIB, *speeds)
    device, slices = jax.local_devices()[0], count_slices(config.mesh, target.devices)
    memory = (device.memory_stats() or {}).get(
        "bytes_limit"
    ) or psutil.virtual_memory().total / jax.local_device_count()
    on_cpu = device.platform == "cpu"
    speeds = (peak_tflops(device.device_kind) or (0.3 if on_cpu else 100)) * 1e12, 5e9 if on_cpu else 200e9
    name = f"{len(target.devices)} x {device.device_kind}"
    return Hardware(name, len(target.devices) // slices, slices, share * memory, *speeds)


def _larger(config: Config, work: Workload, target: Target, hardware: Hardware) -> str:
    """Tries larger slices of the same kind, then the kind with the most memory."""
    kinds = dict.fromkeys([target.topology.kind if target.topology else "v5e", "v5p"])
    for topology in (size for kind in kinds for size in Topology.sizes(kind)):
        other = _hardware(config, Target([], topology))
        rows = -(-work.rows // topology.chips) * topology.chips
        for each in dict.fromkeys([work, dataclasses.replace(work, rows=rows)]):
            larger = other.chips * other.memory > hardware.chips * hardware.memory
            if larger and any(layout.memory <= other.memory for layout in candidates(each, other)):
                batch = "" if each == work else f", with global_batch_size={rows}"
                return f"By estimate, the smallest topology that would do is {topology}{batch}."
    return "By estimate, no single slice would do. Use pipeline stages across slices, or a smaller model."


def _show(shown: list[Candidate], peaks: dict[Candidate, float], choice: Candidate, work: Workload) -> None:
    console.say(f"  {'mesh':28}{'remat_policy':34}{'micro x accum':15}{'step':>10}  memory")
    for each in dict.fromkeys(shown):
        mesh = " ".join(f"{axis}={size}" for axis in _PLANNED_AXES if (size := getattr(each, axis)) > 1) or "one device"
        memory = f"{peaks[each] / GIB:.2f} GiB compiled" if each in peaks else f"{each.memory / GIB:.2f} GiB estimated"
        batch = f"{each.micro} x {work.rows // each.micro}"
        console.say(
            f"{'*' if each == choice else ' '} {mesh:28}{each.remat_policy:34}{batch:15}{each.seconds:8.3f} s  {memory}"
        )
    console.say("Step times are estimates from FLOPs and bytes, not measurements.")
