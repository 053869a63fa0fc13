"""Confirms that a job fits its devices, with the compile that is needed anyway, and steps down where it does not."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from MaxText import console, storage
from MaxText.errors import Refusal
from MaxText.kernels.compiler import CompilerError, OutOfMemory
from MaxText.model.remat import kept_on_device
from MaxText.parallel import hardware, heap, host_memory, hosts
from MaxText.parallel.hardware import GIB
from MaxText.planning import estimates, hlo, saved_step, tuning
from MaxText.store.run_store import RunStore
from MaxText.training import guards, phases
from MaxText.training.job import Job, Tuning, compile_step
from MaxText.training.state import shardings

# Of a device's memory, for a choice that has a leaner one behind it. Batches ahead and cuDNN need the rest.
_SHARE_WITH_A_CHOICE = 0.97
_BATCH_BYTES_PER_TOKEN = 20


def check_sizes(jobs: Sequence[Job]) -> None:
    """As `check_size`, for each phase."""
    for job in jobs:
        try:
            check_size(job)
        except Refusal as refusal:
            raise phases.of_phase(refusal, job.start) from None


def check_size(job: Job) -> None:
    """Refuses, before anything is allocated or compiled, a job whose state and layer inputs alone are too large."""
    model = job.model
    execution = model.execution
    devices = execution.layout.mesh.size
    needed = estimates.shard_bytes(job.train_step.abstract_state) + _BATCH_BYTES_PER_TOKEN * job.plan.tokens / devices
    kept = kept_on_device(execution.memory)
    layers = len(model.spec.blocks) if kept is None or "decoder_layer_input" in kept else 1
    if execution.layout.size(["stage"]) > 1:
        layers = 1  # A pipeline may keep only what passes between its stages.
    needed += layers * execution.dtype.itemsize * model.spec.embed * job.plan.micro * job.plan.length / devices
    if needed > (limit := memory_limit(job)):
        raise OutOfMemory(needed, limit, at_least=True)


def memory_limit(job: Job) -> float:
    """Returns the bytes that one of the job's devices can have."""
    mesh = job.model.execution.layout.mesh
    device = job.model.execution.layout.device
    if device.platform == "cpu":
        return host_memory.total_with_swap() * jax.process_count() / mesh.size
    return hardware.device_memory(device)


def compile_first_that_fits(job: Job, tunings: Sequence[Tuning]) -> tuple[Job, Any]:
    """Returns the job with the first of these tunings that the compiler confirms, and its compiled step."""
    remaining = list(tunings)
    while True:
        tuned = job.tuned(remaining.pop(0))
        tuning.announce(tuned)
        try:
            return tuned, _compile_within(tuned, _SHARE_WITH_A_CHOICE if remaining else 1.0)
        except OutOfMemory as error:
            if not remaining:
                raise
            console.say(f"auto: that needs {error.needed / GIB:.2f} GiB on each device, so a leaner setting follows")
        except CompilerError as error:
            plainer = tuning.plainer(job, tuned.tuning)
            if tuned.tuning == plainer:
                raise
            console.warn(f"auto falls back to plainer settings. {str(error).splitlines()[0]}")
            remaining = [plainer]


def compile_each(jobs: Sequence[Job], compile_job: Callable[[Job], tuple[Job, Any]]) -> tuple[list[Job], list[Any]]:
    """Returns each phase's job as tuned, and its step. Phases that differ only in their data share one."""
    programs = set(map(phases.program_of, jobs))
    if len(programs) > 1 and jobs[0].config.planning.compiled_trainstep_file:
        raise Refusal(
            f"compiled_trainstep_file holds one step, but the phases need {len(programs)}. "
            "Leave it out; jax_cache_dir keeps them all between starts."
        )
    done: dict[Any, tuple[Job, Any]] = {}
    tuned_jobs = []
    steps = []
    for job in jobs:
        if (key := phases.program_of(job)) not in done:
            if len(programs) > 1:
                console.say(f"compiling the phase from step {job.start}")
            try:
                done[key] = compile_job(job)
            except Refusal as refusal:
                raise phases.of_phase(refusal, job.start) from None
        tuned, step = done[key]
        tuned_jobs.append(dataclasses.replace(job, train_step=tuned.train_step, tuning=tuned.tuning))
        steps.append(step)
    return tuned_jobs, steps


def steps_for_run(jobs: Sequence[Job], folder: RunStore) -> tuple[list[Job], list[Any]]:
    """Returns the jobs as tuned, and the steps that they train with. The run keeps the tunings."""
    return compile_each(jobs, lambda job: _step_for_run(job, folder))


def _step_for_run(job: Job, folder: RunStore) -> tuple[Job, Any]:
    if job.config.guards.max_checkify:  # The checks change what a step needs, so `auto` takes the plainest settings.
        job = job.tuned(tuning.plainest(job))
        replicated = job.model.execution.layout.sharding()
        return job, guards.checkified(job.train_step, shardings(job.train_step.abstract_state), replicated)
    if path := job.config.planning.compiled_trainstep_file:
        job, step = saved_step.load_step(job, storage.as_named(path))
    else:
        job, step = compile_first_that_fits(job, tuning.for_run(job, folder))
    layout = job.model.execution.layout
    if layout.platform == "cpu":
        heap.make_room_for(step.memory_analysis().temp_size_in_bytes * len(layout.mesh.local_devices))
    return job, step


def _compile_within(job: Job, share: float) -> Any:
    compiled = compile_step(job)
    peak = hlo.peak_bytes(compiled)
    limit = min(hosts.gather(memory_limit(job)))  # All hosts must come to the same choice.
    # The TPU compiler has its own limit, and refuses by itself what lies beyond it.
    is_judged = share == 1 and job.model.execution.layout.platform == "tpu"
    if peak > share * limit and not is_judged:
        raise OutOfMemory(peak, limit)
    return compiled
