"""Finds a layout that fits: ranks them by a rough estimate, then compiles the best and prices their programs."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax

from MaxText import console
from MaxText.data.batch import plan_batches
from MaxText.errors import Refusal
from MaxText.kernels.compiler import CompilerError, OutOfMemory
from MaxText.model.build import build_model
from MaxText.parallel import hardware as accelerators
from MaxText.parallel.hardware import GIB
from MaxText.parallel.mesh import build_layout, count_slices
from MaxText.parallel.topology import Topology
from MaxText.planning import hlo, kernel_choice, preview, tuning
from MaxText.planning.estimates import Candidate, Hardware, MeshSizes, Workload, candidates
from MaxText.planning.hlo import Program
from MaxText.planning.step_time import Speeds
from MaxText.planning.target import Target
from MaxText.pyconfig import Config
from MaxText.pyconfig.phases import BATCH_SIZE_KEYS
from MaxText.training import phases
from MaxText.training.job import build_job, compile_step, rows_are_packed

_MOST_COMPILES = 4
_DOUBT = 1.1  # A layout this far over the limit, by estimate, is still worth compiling.
_CLOSE = 1.05  # A layout this much slower than one that fits, by estimate, is still worth compiling.
_PLANNED_KEYS = [f"ici_{axis}_parallelism" for axis in MeshSizes._fields]
_OF_A_PHASE = ("remat_policy", "per_device_batch_size", "gradient_accumulation_steps")


class _Compiled(NamedTuple):
    """What the compiler has made of a layout."""

    overrides: dict[str, Any]
    memory: float
    seconds: float


def choose_layout(config: Config, target: Target) -> dict[str, Any]:
    """Returns the overrides of the fastest layout that the compiler confirms. What the user sets stays."""
    hardware = _hardware(config, target)
    for key, value in config.changed().items():
        if key == "dcn_sequence_parallelism" and value == hardware.slices:
            hardware = dataclasses.replace(hardware, splits_rows=True)
        elif key.endswith("_parallelism") and key not in _PLANNED_KEYS and value != 1:
            raise Refusal(
                f"Plans cover the ici {', '.join(MeshSizes._fields)} axes. With {key} set, use train_compile."
            )
    work = _workload(config, target)
    ranked = _allowed(config, work, hardware)
    if not ranked:
        raise Refusal(
            f"No layout of {hardware.name} divides this model and a global batch of {work.sequences} sequences. "
            f"Make the batch a multiple of {len(target.devices)}, or free the mesh sizes."
        )
    console.say(
        f"planning {work.sequences} sequences of {work.length} on {hardware.name}, "
        f"within {hardware.memory / GIB:.2f} GiB each"
    )
    compiled: dict[Candidate, _Compiled] = {}
    rejections: list[CompilerError] = []
    correction = 1 / _DOUBT  # From estimated to compiled bytes.
    fitting: list[Candidate] = []
    for attempt in range(1, _MOST_COMPILES + 1):
        hopeful = [each for each in ranked if each not in compiled and each.memory * correction <= hardware.memory]
        if fitting:
            hopeful = _rivals(hopeful, fitting)
        if not hopeful:
            break
        choice = hopeful[0] if attempt < _MOST_COMPILES or fitting else min(hopeful, key=lambda each: each.memory)
        overrides = _overrides(config, target, choice.overrides(work, hardware))
        console.say(f"compiling {_mesh_name(choice)}, remat_policy={choice.remat_policy}, {_batch_name(choice, work)}")
        try:
            compiled[choice] = _compile(config, overrides, target)
        except CompilerError as error:
            console.warn(f"that layout is left out. {str(error).splitlines()[0]}")
            rejections.append(error)
            ranked = [each for each in ranked if not _are_alike(each, choice, work)]
            continue
        if compiled[choice].memory <= hardware.memory:
            fitting.append(choice)
        else:
            console.say(f"  it needs {compiled[choice].memory / GIB:.2f} GiB")
            correction = max(compiled[choice].memory / choice.memory, correction)
    if fitting:
        best = min(fitting, key=lambda each: compiled[each].seconds)
        _show(compiled, best, work)
        return compiled[best].overrides
    peaks = {each: own.memory for each, own in compiled.items()}
    if rejections and not peaks:
        raise rejections[0]
    least = min(peaks.get(each, each.memory * max(correction, 1)) for each in [*ranked, *peaks])
    raise Refusal(
        f"Nothing fits {hardware.name}: the leanest layout needs about {least / GIB:.2f} GiB on each device, "
        f"{(least - hardware.memory) / GIB:.2f} GiB more than the {hardware.memory / GIB:.2f} GiB that "
        f"auto_config_memory_fraction allows.\n{_larger_topology(config, work, target, hardware)}"
    )


def _overrides(config: Config, target: Target, layout: dict[str, Any]) -> dict[str, Any]:
    try:
        build_layout(config.replace(**layout).mesh, target.devices)
    except Refusal:
        return layout | {"allow_split_physical_axes": True}
    return layout


def _compile(config: Config, overrides: dict[str, Any], target: Target) -> _Compiled:
    job = build_job(config.replace(**overrides), target.devices, rows_are_packed(config))
    kernels = kernel_choice.likely(job, kernel_choice.open_keys(job))
    job = job.tuned(tuning.candidates(job, kernels)[0])
    try:
        step = compile_step(job)
    except OutOfMemory as error:
        return _Compiled(overrides, error.needed, math.inf)
    return _Compiled(overrides, hlo.peak_bytes(step), preview.estimate_step(job, Program(step.as_text())).total)


def _rivals(hopeful: list[Candidate], fitting: list[Candidate]) -> list[Candidate]:
    """Returns the layouts on other meshes that the rough estimate cannot tell from the first that fits."""
    meshes = {each.mesh for each in fitting}
    return [each for each in hopeful if each.mesh not in meshes and each.seconds <= _CLOSE * fitting[0].seconds]


def _are_alike(first: Candidate, second: Candidate, work: Workload) -> bool:
    """Tells whether the compiler would probably reject both: they have one mesh, and both accumulate or neither."""
    return first.mesh == second.mesh and (first.micro_batch < work.sequences) == (second.micro_batch < work.sequences)


def _allowed(config: Config, work: Workload, hardware: Hardware) -> list[Candidate]:
    sizes = config.flat("mesh")
    set_by_user = config.given | config.changed().keys()
    fixed = {key: sizes[key] for key in _PLANNED_KEYS if key in set_by_user and sizes[key] != -1}
    policy = config.memory.remat_policy
    ranked = candidates(work, hardware, () if policy == "auto" else (policy,), fixed.get("ici_sequence_parallelism", 0))
    return [each for each in ranked if fixed.items() <= each.overrides(work, hardware).items()]


def _workload(config: Config, target: Target) -> Workload:
    batch = config.batch
    sequences = batch.global_batch_size or plan_batches(batch, len(target.devices)).rows
    any_mesh = dict.fromkeys(_PLANNED_KEYS, 1) | {"ici_data_parallelism": -1}
    work = Workload.of(build_model(config.replace(**any_mesh), target.devices), sequences, batch.max_target_length)
    return dataclasses.replace(work, keeps_average=config.optimizer.ema_decay > 0)


def _hardware(config: Config, target: Target) -> Hardware:
    if target.topology:
        return _described_hardware(config, target.topology)
    device = jax.local_devices()[0]
    memory = accelerators.device_memory(device)
    if device.platform == "cpu":
        memory /= jax.local_device_count()
    slices = count_slices(config.mesh, target.devices)
    devices = len(target.devices) // slices
    allowed = config.planning.auto_config_memory_fraction * memory
    return Hardware(str(target), device.platform, devices, slices, allowed, Speeds.of_device(device, devices))


def _described_hardware(config: Config, topology: Topology) -> Hardware:
    return Hardware(
        name=str(topology),
        platform=topology.platform,
        devices=topology.devices_per_slice,
        slices=topology.slices,
        memory=config.planning.auto_config_memory_fraction * accelerators.usable_bytes(topology.accelerator),
        speeds=Speeds.of_topology(topology),
    )


def _larger_topology(config: Config, work: Workload, target: Target, hardware: Hardware) -> str:
    """Tries larger slices of the same kind, then those of a kind with more memory."""
    own_kind = target.topology.kind if target.topology else "v5e"
    kinds = dict.fromkeys([own_kind, "gb200" if hardware.platform == "gpu" else "v5p"])
    for topology in (size for kind in kinds for size in Topology.sizes(kind)):
        other = _described_hardware(config, topology)
        if other.devices * other.memory <= hardware.devices * hardware.memory:
            continue
        rounded_up = math.ceil(work.sequences / other.devices) * other.devices
        for sequences in dict.fromkeys([work.sequences, rounded_up]):
            layouts = candidates(dataclasses.replace(work, sequences=sequences), other)
            if any(layout.memory <= other.memory for layout in layouts):
                batch = "" if sequences == work.sequences else f", with global_batch_size={sequences}"
                return f"By estimate, the smallest topology that would do is {topology}{batch}."
    return "By estimate, no single slice would do. Use pipeline stages across slices, or a smaller model."


def _mesh_name(candidate: Candidate) -> str:
    sizes = candidate.mesh._asdict() | {"sequence": candidate.mesh.sequence * candidate.sequence_slices}
    return " ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "one device"


def _batch_name(candidate: Candidate, work: Workload) -> str:
    return f"{candidate.micro_batch} x {work.sequences // candidate.micro_batch}"


def _show(compiled: dict[Candidate, _Compiled], choice: Candidate, work: Workload) -> None:
    console.say(f"  {'mesh':28}{'remat_policy':34}{'micro x accum':15}{'step':>10}  memory")
    for each, own in sorted(compiled.items(), key=lambda item: item[1].seconds):
        mark = "*" if each == choice else " "
        layout = f"{_mesh_name(each):28}{each.remat_policy:34}{_batch_name(each, work):15}"
        console.say(f"{mark} {layout}{own.seconds:8.3f} s  {own.memory / GIB:.2f} GiB compiled")
    console.say("Step times are estimates from the compiled programs, not measurements.")


def choose_layouts(config: Config, target: Target) -> dict[str, Any]:
    """Returns the overrides of the whole run. With several phases, they include `phases`, written anew."""
    reached, plans, steps = phases.plan_phases(config, len(target.devices), micro_is_open=True)
    if len(reached) == 1:
        return choose_layout(config, target)

    # The longest rows need the most from the mesh, and the fewest rows leave it the least choice.
    shapes = [
        (-plan.length, plan.rows, phase.config.memory.remat_policy) for phase, plan in zip(reached, plans, strict=True)
    ]
    mesh: dict[str, Any] = {}
    chosen = {}
    for shape in sorted(set(shapes)):
        phase = reached[shapes.index(shape)]
        console.say(f"the phase from step {phase.start}:")
        try:
            layout = choose_layout(phase.config.override(**mesh).replace(max_train_tokens=0, steps=steps), target)
        except Refusal as refusal:
            raise phases.of_phase(refusal, phase.start) from None
        mesh |= {key: value for key, value in layout.items() if key not in _OF_A_PHASE}
        chosen[shape] = {key: layout[key] for key in _OF_A_PHASE}

    entries = {entry["start_step"]: entry for entry in config.flat("phases")["phases"]}
    for phase, shape in zip(reached, shapes, strict=True):
        if phase.start or phase.start in entries:
            own = entries.get(phase.start, {"start_step": phase.start})
            entries[phase.start] = {key: own[key] for key in own if key not in BATCH_SIZE_KEYS} | chosen[shape]
    without_rampup = {"enable_rampup_batch_size": False} if config.phases.enable_rampup_batch_size else {}
    return mesh | chosen[shapes[0]] | without_rampup | {"phases": [entries[start] for start in sorted(entries)]}
