"""What `auto` means: the fastest settings that fit, chosen once and kept with the run."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath
from pydantic import Field

from MaxText import console
from MaxText.kernels.attention import AttentionKernel
from MaxText.model.remat import kept_tensors
from MaxText.parallel import compiler_flags, hardware, hosts
from MaxText.parallel.mesh import describe_mesh
from MaxText.planning import estimates, kernel_choice, tpu_tuning
from MaxText.pyconfig.files import defaults
from MaxText.store.run_store import Record, RunStore
from MaxText.training import sharing
from MaxText.training.job import Job, Tuning

_MARKS = "kernel_trials"  # The folder in which a race notes the candidate that is running.
_SHARE_BY_ESTIMATE = 0.9  # Of a device's memory. Nearer the limit, the compiler starts to recompute by itself.
_DEEPEST_UNROLLED = 48  # The time to compile grows with the depth.
_LONG_CPU_STEP = 0.2  # In TFLOP, which take a few cores more than a second.
_ATTENTION = dict.fromkeys(("context", "qkv_proj", "out_proj"), "device")
# From the least recomputation to the least memory. The attention kernel's result spares most for its size.
_REMAT_LADDER: list[dict[str, Any]] = [
    {"remat_policy": "none"},
    {"remat_policy": "minimal"},
    {"remat_policy": "custom", **_ATTENTION, "mlpwi_0": "device"},
    {"remat_policy": "save_dot_with_context_except_mlp"},
    {"remat_policy": "custom", "context": "device", "out_proj": "device"},
    {"remat_policy": "custom", "context": "device"},
    {"remat_policy": "full"},
]


class _Choice(Record):
    """A tuning, and what it was chosen for."""

    circumstances: dict[str, Any] = Field(alias="for")
    keys: dict[str, Any]
    compiler_options: dict[str, Any]


class _Kept(_Choice):
    """The choice of the phase in which the run last started, and those of the phases after it."""

    FILE = "tuning.json"
    IF_REMOVED = "auto chooses anew"

    later_phases: list[_Choice] = []


def candidates(job: Job, kernels: dict[str, str]) -> list[Tuning]:
    """Returns the tunings with these kernels that should fit, fastest first. The last is the leanest in any case."""
    tpu = _tpu_kernels(job)
    return [Tuning(memory | kernels | tpu.keys, tpu.compiler_options) for memory in _memory_settings(job)]


def for_new_job(job: Job, marks: epath.Path | None = None) -> list[Tuning]:
    """As `candidates`, with the kernels that win on the job's device."""
    race = functools.partial(kernel_choice.choose, job, kernel_choice.open_keys(job), marks)
    return candidates(job, sharing.shared(job.config, ("kernels", job.plan, job.refit), race))


def plainest(job: Job) -> Tuning:
    """Returns the settings of `model/build.py` for the keys that are `auto`, with no kernel tuned."""
    settled = job.tuned(Tuning()).model.execution.memory
    return Tuning({key: getattr(settled, key) for key in _open_memory_keys(job)})


def plainer(job: Job, rejected: Tuning) -> Tuning:
    """Returns what to try after the compiler has rejected a tuning: its kernels alone, and then the slow ones."""
    memory = plainest(job).keys
    reserves = kernel_choice.reserves(job, rejected.keys)
    same_kernels = Tuning(memory | {key: rejected.keys[key] for key in reserves})
    return same_kernels if rejected != same_kernels else Tuning(memory | reserves)


def for_run(job: Job, folder: RunStore) -> list[Tuning]:
    """As `for_new_job`, but a run that resumes starts from the tuning that it had."""
    marks = folder.path / _MARKS
    stored = hosts.from_first(_read, folder)
    if not stored:
        return for_new_job(job, marks)
    record = _Kept.model_validate(stored)
    same = [own for own in (record, *record.later_phases) if own.circumstances == _circumstances(job)]
    if not same:
        console.say("note: the devices, the batch or the keys that were auto have changed, so auto chooses anew.")
        return for_new_job(job, marks)

    # A kernel that the user now names wins, and one that is no longer named is raced for.
    open_kernels = kernel_choice.open_keys(job)
    named = kernel_choice.reserves(job, same[0].keys).keys() - set(open_kernels)
    keys = {key: value for key, value in same[0].keys.items() if key not in named}
    keys |= kernel_choice.choose(job, [key for key in open_kernels if key not in keys], marks)
    kept = Tuning(keys, same[0].compiler_options)
    fresh = candidates(job, {key: kept.keys[key] for key in open_kernels if key in kept.keys})
    later = fresh[fresh.index(kept) + 1 :] if kept in fresh else fresh[-1:]
    return [kept, *later]


def keep(jobs: Sequence[Job], folder: RunStore) -> None:
    """Writes the tunings of the current phase and of those after it into the run's folder."""
    first, *later = ({"for": _circumstances(job)} | dataclasses.asdict(job.tuning) for job in jobs)
    folder.write(_Kept.model_validate(first | {"later_phases": later}))


def may_fit(job: Job) -> bool:
    """Returns whether the job's leanest setting fits an accelerator by estimate. A CPU is not judged."""
    device = job.model.execution.layout.device
    return device.platform == "cpu" or _estimated_bytes(job, _memory_settings(job)[-1]) <= hardware.device_memory(
        device
    )


def announce(job: Job) -> None:
    if not str(job.tuning):
        return
    console.say(f"auto: {job.tuning}")
    keys = job.model.execution.memory
    if "remat_policy" in job.tuning.keys and keys.remat_policy not in ("none", "full"):
        spec = job.model.spec
        length = job.config.batch.max_target_length
        own = estimates.recomputed_flops(spec, length, kept_tensors(keys))
        full = estimates.recomputed_flops(spec, length, ())
        console.say(f"auto: that recomputes {own / full:.0%} of the FLOPs that remat_policy=full would")


def _read(folder: RunStore) -> dict[str, Any]:
    """Returns what a run that resumes has kept, as plain values that can be sent to the other hosts."""
    record = folder.read(_Kept) if folder.has_checkpoints() else None
    return record.model_dump(by_alias=True) if record else {}


def _circumstances(job: Job) -> dict[str, Any]:
    """Returns what a tuning was chosen for."""
    layout = job.model.execution.layout
    return {
        "devices": f"{layout.device.device_kind}: {describe_mesh(layout.mesh)}",
        "micro_batch": [job.plan.micro, job.plan.length],
        "attention": AttentionKernel(job.config.attention, layout).name,
        "auto": [*_open_memory_keys(job), *_open_tpu_settings(job)],
    }


def _open_memory_keys(job: Job) -> list[str]:
    return [key for key in ("scan_layers", "remat_policy") if getattr(job.config.memory, key) == "auto"]


def _open_tpu_settings(job: Job) -> list[str]:
    """Blocks work as a set, and so do flags. So one that the user gives leaves all the others of its set alone."""
    execution = job.model.execution
    if execution.layout.platform != "tpu":
        return []
    settings = []
    set_by_user = job.config.given | job.config.changed().keys()
    if execution.attention.name == "splash" and not any(key.startswith("sa_") for key in set_by_user):
        settings.append("splash")
    if not any(name.startswith("xla_") for name in compiler_flags.in_environment("tpu")):
        settings.append("compiler_flags")
    return settings


def _memory_settings(job: Job) -> list[dict[str, Any]]:
    open_keys = _open_memory_keys(job)
    if job.model.execution.layout.platform == "cpu":
        ladder = [_on_a_cpu(job)]
    else:
        limit = _SHARE_BY_ESTIMATE * hardware.device_memory(job.model.execution.layout.device)
        ladder = [keys for keys in _accelerator_ladder(job) if _estimated_bytes(job, keys) <= limit]
    leanest = {"scan_layers": True, "remat_policy": "full"}
    ladder.append({key: leanest[key] for key in open_keys})
    has_fewer_devices = len(job.devices) < job.planned_devices
    if has_fewer_devices and job.config.memory.remat_policy not in ("auto", "full") and not _offloads(job):
        # The user's policy was meant for devices that each hold less of the state.
        usual = {key: defaults()[key] for key in job.config.memory.placements()}
        ladder.append(ladder[-1] | usual | {"remat_policy": "full"})
    return [keys for index, keys in enumerate(ladder) if keys not in ladder[:index]]


def _offloads(job: Job) -> bool:
    """Returns whether the remat policy keeps tensors on the host, which may need less memory than `full`."""
    memory = job.config.memory
    return "offload" in memory.remat_policy or "offload" in memory.placements().values()


def _on_a_cpu(job: Job) -> dict[str, Any]:
    """A scan copies what it keeps, which is an eighth of a step. Where steps are long, that repays a longer compile."""
    keys = plainest(job).keys
    keeps_all = keys.get("remat_policy", job.config.memory.remat_policy) == "none"
    is_worth_compiling = len(job.model.spec.blocks) <= _DEEPEST_UNROLLED and job.step_cost().tflops >= _LONG_CPU_STEP
    return keys | {"scan_layers": False} if "scan_layers" in keys and keeps_all and is_worth_compiling else keys


def _accelerator_ladder(job: Job) -> Iterator[dict[str, Any]]:
    open_keys = _open_memory_keys(job)
    asked = job.config.memory
    layout = job.model.execution.layout
    is_shallow = len(job.model.spec.blocks) <= _DEEPEST_UNROLLED
    may_unroll = layout.platform == "gpu" and is_shallow and layout.size(["stage"]) == 1
    for remat in _REMAT_LADDER if "remat_policy" in open_keys else [{}]:
        if "mlpwi_0" in remat and layout.platform == "gpu" and job.model.spec.moe:
            continue  # There one matmul makes both of the experts' projections, so keeping one spares nothing.
        keeps_all = remat.get("remat_policy", asked.remat_policy) == "none"
        # A loop copies every kept tensor into a stack and out again. Keeping all pays only without one.
        scanned = not (keeps_all and may_unroll) if "scan_layers" in open_keys else asked.scan_layers
        if remat and keeps_all and (scanned or layout.platform == "tpu"):
            continue
        yield ({"scan_layers": scanned} if "scan_layers" in open_keys else {}) | remat


def _estimated_bytes(job: Job, keys: dict[str, Any]) -> float:
    model = job.model
    layout = model.execution.layout
    plan = job.plan
    mesh = estimates.MeshSizes(
        data=layout.size(["data"]),
        fsdp=layout.size(["fsdp", "fsdp_transpose", "sequence"]),
        tensor=layout.size(layout.offered("activation_mlp")),
        expert=layout.size(["expert"]),
    )
    sequences = plan.micro / layout.size(layout.dividing(layout.offered("activation_batch"), plan.micro))
    tokens = sequences * plan.length / layout.size(layout.offered("activation_length"))
    if (stages := layout.size(["stage"])) > 1:
        tokens *= 2 / stages  # A stage has its share of the layers, but also keeps what it computes in the bubble.
    work = estimates.Workload.of(model, plan.rows, job.config.batch.max_target_length)
    memory = job.config.memory.model_copy(update=keys)
    trainable = job.train_step.freeze.trainable(model.abstract_params())
    gradients = estimates.shard_bytes(trainable) * min(plan.accumulation, 2)
    state = estimates.shard_bytes(job.train_step.abstract_state)
    return state + gradients + estimates.temporary_bytes(work, memory, layout.platform, tokens, mesh)


def _tpu_kernels(job: Job) -> Tuning:
    layout = job.model.execution.layout
    tpu = hardware.identify(layout.device.device_kind)
    if not isinstance(tpu, hardware.Tpu):
        return Tuning()
    open_settings = _open_tpu_settings(job)
    options = {}
    given_vmem = compiler_flags.in_environment("tpu").get(tpu_tuning.VMEM_OPTION, "0")
    vmem_kib = int(given_vmem)
    if "compiler_flags" in open_settings:
        options = tpu_tuning.compiler_options(tpu, layout.mesh.size)
        vmem_kib = tpu_tuning.vmem_limit_kib(tpu)
    keys = {}
    if "splash" in open_settings and job.model.execution.dtype.itemsize == 2:
        length = job.config.batch.max_target_length
        queries = length // layout.size(layout.offered("activation_length"))
        keys = tpu_tuning.splash_keys(job.model.spec, length, queries, vmem_kib)
    if keys and "compiler_flags" in open_settings:
        options[tpu_tuning.VMEM_OPTION] = vmem_kib
    return Tuning(keys, options)
