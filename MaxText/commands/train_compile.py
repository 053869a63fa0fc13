"""Compile the training step for compile_topology, without the hardware, and show what it needs.

  maxloom train_compile model_name=llama2-7b compile_topology=v5e-256 per_device_batch_size=4

Without compile_topology, it compiles for this machine. compiled_trainstep_file keeps the result for train.
"""

import math

import jax
from etils import epath

from MaxText import console
from MaxText.cluster import program
from MaxText.errors import Refusal
from MaxText.model.weights import path_name
from MaxText.pyconfig import Request
from MaxText.run.compile import compile_step, save_step
from MaxText.run.job import Job
from MaxText.run.planning.search import GIB, find_target, for_planning, job_without_data, try_to_fit


def run(request: Request) -> None:
    config = for_planning(request)
    if config.planning.auto_config:
        raise Refusal("auto_config=true chooses when the run starts. Use plan, and pass its overrides instead.")
    target = find_target(config)
    job = job_without_data(config, target.devices)
    job.describe()
    compiled, peak = try_to_fit(lambda: compile_step(job))
    if compiled is None:
        raise Refusal(
            f"The step does not fit {target.topology or 'this machine'}: each device needs {peak / GIB:.2f} GiB.\n"
            "Lower per_device_batch_size, or let `maxloom plan` find a layout."
        )
    if path := config.planning.compiled_trainstep_file:
        save_step(job, compiled, epath.Path(path))
        console.say(f"step: saved to {path}")
    text, memory = compiled.as_text(), compiled.memory_analysis()
    console.say(f"kernels: {', '.join(program.kernels(text)) or 'none but the compiler-made'}")
    _table("Sent by one device in one step", program.collective_bytes(text))
    _table("Largest weights that are not sharded", _unsharded(job))
    kinds = {
        "state and batch": memory.argument_size_in_bytes,
        "temporaries": memory.temp_size_in_bytes,
        "code": memory.generated_code_size_in_bytes,
        "on the host": memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes,
    }
    _table("Memory of one device", kinds)
    console.say(f"Peak memory: {peak / GIB:.2f} GiB")


def _unsharded(job: Job) -> dict[str, int]:
    whole = {
        path_name(path): math.prod(leaf.shape) * leaf.dtype.itemsize
        for path, leaf in jax.tree.leaves_with_path(job.model.abstract_params())
        if leaf.sharding.is_fully_replicated
    }
    return dict(sorted(whole.items(), key=lambda item: -item[1])[:3])


def _table(title: str, sizes: dict[str, int]) -> None:
    console.say(f"{title}:{'' if sizes else ' none'}")
    for name, size in sizes.items():
        console.say(f"  {size / 2**20:12,.1f} MiB  {name}")
