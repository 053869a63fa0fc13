"""From keys to devices, and from a job to its compiled step, which may come from a file."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
from etils import epath
from jax.experimental import serialize_executable

from MaxText import __version__, console
from MaxText.errors import Refusal
from MaxText.kernels.devices import compiler_options
from MaxText.parallel import heap, hosts, runtime
from MaxText.pyconfig import Config, Trait, keys_with
from MaxText.run.folder import RunFolder
from MaxText.run.inputs import lingua
from MaxText.run.job import Job

_FORMAT = 1


def start_for_training(config: Config) -> tuple[Config, list[Any]]:
    """Joins the other processes. Returns the keys as settled for this hardware, and the devices of all hosts."""
    devices = runtime.start(config.runtime)
    config = lingua.fit_batch(config, len(devices))
    if config.planning.auto_config:
        from MaxText.run.planning.auto_config import auto_configure

        config = auto_configure(config, devices)
    return config, devices


def compiled_step(job: Job) -> Any:
    path = job.config.planning.compiled_trainstep_file
    step = _load_step(job, epath.Path(path)) if path else compile_step(job)
    if (layout := job.model.execution.layout).platform == "cpu":
        heap.make_room_for(step.memory_analysis().temp_size_in_bytes * len(layout.mesh.local_devices))
    return step


def compile_step(job: Job) -> Any:
    keys, options = job.config.runtime, compiler_options(job.model.execution.layout.platform)
    if not (keys.dump_hlo and (hosts.is_first() or keys.dump_hlo_upload_all)):
        return job.lower().compile(options)
    target = epath.Path(keys.dump_hlo_gcs_dir or RunFolder.named(job.config.run).path / "xla_dump")
    target /= str(jax.process_index()) if keys.dump_hlo_upload_all else ""
    os.makedirs(keys.dump_hlo_local_dir, exist_ok=True)
    local = tempfile.mkdtemp(dir=keys.dump_hlo_local_dir)  # Its own, so that nothing else is copied or deleted.
    dump = {"xla_dump_to": local, "xla_dump_hlo_module_re": keys.dump_hlo_module_name}
    if keys.dump_hlo_xla_flags:
        flags = (flag.removeprefix("--").partition("=") for flag in keys.dump_hlo_xla_flags.split())
        dump = {name: {"": True, "true": True, "false": False}.get(value, value) for name, _, value in flags}  # type: ignore[misc]
    with jax._src.config.enable_compilation_cache(False):  # A program from the cache would leave no dump.
        compiled = job.lower().compile(options | {"xla_dump_to": local} | dump)
    target.mkdir(parents=True, exist_ok=True)
    for file in filter(Path.is_file, Path(local).rglob("*")):
        (target / file.name).write_bytes(file.read_bytes())
    if keys.dump_hlo_delete_local_after:
        shutil.rmtree(local)
    console.say(
        f"compiler dump: {dump.get('xla_dump_to', local) if dump.get('xla_dump_to', local) != local else target}"
    )
    return compiled


def save_step(job: Job, compiled: Any, path: epath.Path) -> None:
    """A line of JSON that says what the program is for, then the program."""
    header = {"format": _FORMAT, "packed": job.model.execution.packed, "for": _signature(job)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json.dumps(header).encode() + b"\n" + serialize_executable.serialize(compiled)[0])


def _load_step(job: Job, path: epath.Path) -> Any:
    again = "Run train_compile again with the same keys, or leave compiled_trainstep_file out."
    try:
        line, _, program = path.read_bytes().partition(b"\n")
        header = json.loads(line)
    except (OSError, ValueError):
        raise Refusal(
            f"compiled_trainstep_file={path} is missing, or train_compile did not write it.\n{again}"
        ) from None
    saved, wanted = header["for"], json.loads(json.dumps(_signature(job)))
    differences = [
        f"  {key}: {saved.get(key)} there, {value} here" for key, value in wanted.items() if saved.get(key) != value
    ]
    if job.model.execution.packed and not header["packed"]:
        differences.append("  data: synthetic there, packed documents here")
    if differences:
        raise Refusal("\n".join([f"{path} was compiled for another job:", *differences[:6], again]))
    lowered, devices = job.lower(), list(job.model.execution.layout.mesh.devices.flat)
    console.say(f"step: loaded from {path}")
    return serialize_executable.deserialize_and_load(
        program, lowered.in_tree, lowered.out_tree, devices[0].client, execution_devices=devices
    )


def _signature(job: Job) -> dict[str, Any]:
    mesh = job.model.execution.layout.mesh
    compiled_keys = keys_with(Trait.COMPILED)
    return {
        "versions": f"maxloom {__version__}, jax {jax.__version__}",
        "devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
        "batch": f"{job.plan.accumulation} x {job.plan.micro} rows of {job.plan.length}",
        "steps": job.steps,
        **job.model.execution.memory.model_dump(),
        **{key: value for key, value in job.config.flat().items() if key in compiled_keys},
    }
