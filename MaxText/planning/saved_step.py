"""The file of `compiled_trainstep_file`: a line of JSON that says what the program is for, then the program."""

import json
from typing import Any

import jax
from etils import epath
from jax.experimental import serialize_executable

from MaxText import __version__, console, storage
from MaxText.errors import Refusal
from MaxText.parallel import hardware
from MaxText.pyconfig import Trait, keys_with
from MaxText.training.job import Job, Tuning

_FORMAT = 1
_ADVICE = "Run train_compile again with the same keys, or leave compiled_trainstep_file out."
_DIFFERENCES_SHOWN = 6


def check_savable(job: Job, path: epath.Path) -> None:
    storage.check_replaceable(path, "compiled_trainstep_file", rb'{"format": \d+, "packed": ')
    device = job.model.execution.layout.device
    if device.platform == "gpu" and hardware.is_described(device):
        raise Refusal(
            "A step that is compiled without a GPU cannot run, since it has no cuDNN kernels. "
            "Leave compiled_trainstep_file out, or run on the GPUs without compile_topology."
        )


def save_step(job: Job, compiled: Any, path: epath.Path) -> None:
    header = {"format": _FORMAT, "packed": job.model.execution.packed, "for": _signature(job)}
    header["tuning"] = {"keys": job.tuning.keys, "compiler_options": job.tuning.compiler_options}
    storage.make_folder(path.parent)
    path.write_bytes(json.dumps(header).encode() + b"\n" + serialize_executable.serialize(compiled)[0])


def load_step(job: Job, path: epath.Path) -> tuple[Job, Any]:
    """Returns the job as the program in the file was tuned, and that program."""
    try:
        line, _, program = path.read_bytes().partition(b"\n")
        header = json.loads(line)
        saved = header["for"]
    except (OSError, ValueError, KeyError, TypeError):
        raise Refusal(
            f"compiled_trainstep_file={path} is missing, or train_compile did not write it.\n{_ADVICE}"
        ) from None
    tuning = Tuning(**header.get("tuning", {}))
    # What the user sets now wins, so that the comparison below shows it.
    open_keys = {key: value for key, value in tuning.keys.items() if key not in _set_by_user(job)}
    job = job.tuned(Tuning(open_keys, tuning.compiler_options))

    differences = []
    for key, value in json.loads(json.dumps(_signature(job))).items():
        there = saved.get(key)
        if there != value:
            differences.append(f"  {key}: {there} there, {value} here")
    if job.model.execution.packed and not header["packed"]:
        differences.append("  data: synthetic there, packed documents here")
    if differences:
        raise Refusal("\n".join([f"{path} was compiled for another job:", *differences[:_DIFFERENCES_SHOWN], _ADVICE]))
    lowered = job.lower()
    devices = list(job.model.execution.layout.mesh.devices.flat)
    console.say(f"step: loaded from {path}")
    return job, serialize_executable.deserialize_and_load(
        program, lowered.in_tree, lowered.out_tree, devices[0].client, execution_devices=devices
    )


def _set_by_user(job: Job) -> set[str]:
    keys = job.config.flat()
    settled = {key for key in job.config.given if keys.get(key) not in ("auto", "autoselected", "flash")}
    if keys["remat_policy"] != "auto":  # The placements belong to the policy.
        settled |= job.config.flat("memory").keys() - {"scan_layers"}
    return settled


def _signature(job: Job) -> dict[str, Any]:
    layout = job.model.execution.layout
    compiled_keys = keys_with(Trait.COMPILED)
    keys = job.config.flat() | job.tuning.keys
    return {
        "versions": f"maxloom {__version__}, jax {jax.__version__}",
        "devices": f"{layout.mesh.size} x {layout.device.device_kind}",
        "batch": f"{job.plan.accumulation} x {job.plan.micro} sequences of {job.plan.length}",
        "steps": job.steps,
        **({"rewarmups": job.train_step.rewarmup.of_phases} if job.train_step.rewarmup.of_phases else {}),
        **job.model.execution.memory.model_dump(),
        **{key: value for key, value in keys.items() if key in compiled_keys},
    }
