"""Compiles a job's training step and its evaluation step."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from etils import epath

from MaxText import console
from MaxText.kernels.compiler import compile_program
from MaxText.parallel import hosts
from MaxText.store.run_store import RunStore
from MaxText.training.job import Job


def compile_step(job: Job) -> Any:
    """Returns the job's training step, compiled with its own tuning."""
    device = job.model.execution.layout.device
    with _dumping(job) as dump_options:
        options = job.tuning.compiler_options | dump_options
        # A CPU program from the cache cannot be saved again: the file would lack its kernels.
        is_saved = bool(job.config.planning.compiled_trainstep_file)
        return compile_program(job.trace, device, options, use_cache=not (dump_options or is_saved))


def compile_evaluation(job: Job) -> Any:
    """Returns the job's evaluation step. Its kernels are tuned as the training step's, so it takes the same options."""
    return compile_program(job.trace_evaluation, job.model.execution.layout.device, job.tuning.compiler_options)


@contextlib.contextmanager
def _dumping(job: Job) -> Iterator[dict[str, Any]]:
    """Yields the options that `dump_hlo` asks for, and afterwards copies the dump to its place, also after an error."""
    keys = job.config.runtime
    if not (keys.dump_hlo and (hosts.is_first() or keys.dump_hlo_upload_all)):
        yield {}
        return
    target = epath.Path(keys.dump_hlo_gcs_dir or RunStore.named(job.config.run).path / "xla_dump")
    if keys.dump_hlo_upload_all:
        target /= str(jax.process_index())
    os.makedirs(keys.dump_hlo_local_dir, exist_ok=True)
    local = tempfile.mkdtemp(dir=keys.dump_hlo_local_dir)  # Its own, so that nothing else is copied or deleted.
    options: dict[str, Any] = {"xla_dump_to": local}
    for flag in keys.dump_hlo_xla_flags.split() or [f"xla_dump_hlo_module_re={keys.dump_hlo_module_name}"]:
        name, _, value = flag.removeprefix("--").partition("=")
        is_switch = value in ("true", "false") or "=" not in flag
        options[name] = value != "false" if is_switch else value
    try:
        yield options
    finally:
        target.mkdir(parents=True, exist_ok=True)
        for file in filter(Path.is_file, Path(local).rglob("*")):
            (target / file.name).write_bytes(file.read_bytes())
        if keys.dump_hlo_delete_local_after:
            shutil.rmtree(local)
        console.say(f"compiler dump: {target if options['xla_dump_to'] == local else options['xla_dump_to']}")
