"""Compiles a job without running it, and shows what it would need."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from MaxText import console
from MaxText.data.build.spec import has_loss_evaluation
from MaxText.evaluation.evaluator import EvalData, Evaluator
from MaxText.model.weights import path_name
from MaxText.parallel import described_gpu, hardware
from MaxText.parallel.hardware import GIB
from MaxText.parallel.mesh import slice_of
from MaxText.planning import fit, hlo, step_time, traffic, tuning
from MaxText.planning.hlo import Program
from MaxText.planning.step_time import Speeds
from MaxText.training import phases
from MaxText.training.job import Job, compile_evaluation

_WEIGHTS_SHOWN = 3
_LEAST_SHARE_SHOWN = 0.01  # Of a step.


def compile_ahead(jobs: Sequence[Job]) -> tuple[Job, Any]:
    """Compiles the programs of every phase. Returns the job that needs the most memory, as tuned, and its step."""
    phases.describe(jobs)
    fit.check_sizes(jobs)
    compiled = list(zip(*fit.compile_each(jobs, _compile_phase), strict=True))
    if len(jobs) > 1:
        for job, step in compiled:
            console.say(f"the phase from step {job.start} needs {hlo.peak_bytes(step) / GIB:.2f} GiB")
    return max(compiled, key=lambda pair: hlo.peak_bytes(pair[1]))


def _compile_phase(job: Job) -> tuple[Job, Any]:
    job, compiled = fit.compile_first_that_fits(job, tuning.for_new_job(job))
    config = job.config
    if has_loss_evaluation(config):
        evaluation = compile_evaluation(job)
        console.say(f"evaluation: compiles, and its temporaries take {_temporaries(evaluation) / GIB:.2f} GiB")
    has_holdouts = config.data.eval_holdout_fraction and config.data.data_mixture and config.run.eval_interval > 0
    if config.evaluation.eval_sets or config.evaluation.eval_tasks or has_holdouts:
        scorer = Evaluator.beside(job, EvalData()).scorer
        layers, head, _ = scorer.programs(job.model.abstract_params(), job.plan.evaluation, scorer.context)
        temporaries = max(_temporaries(layers), _temporaries(head))
        console.say(f"scoring of sets and tasks: compiles, and its temporaries take {temporaries / GIB:.2f} GiB")
    return job, compiled


def show(job: Job, compiled: Any) -> None:
    parsed = Program(compiled.as_text())
    memory = compiled.memory_analysis()
    device = job.model.execution.layout.device
    if device.platform == "gpu" and hardware.is_described(device):
        console.say(f"note: {described_gpu.CAVEAT}")
    console.say(f"kernels: {', '.join(hlo.kernels(parsed)) or 'none but the compiler-made'}")
    if device.platform == "gpu":
        console.say(f"loops that wait for the host: {len(hlo.data_dependent_loops(parsed))}")
    _table("Sent by one device in one step", traffic.collective_bytes(parsed))
    _table("Largest weights that are not sharded", _unsharded(job))
    kinds = {
        "state and batch": memory.argument_size_in_bytes,
        "temporaries": memory.temp_size_in_bytes,
        "code": memory.generated_code_size_in_bytes,
        "on the host": memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes,
    }
    _table("Memory of one device", kinds)
    _show_step_time(job, estimate_step(job, parsed))
    console.say(f"Peak memory: {hlo.peak_bytes(compiled) / GIB:.2f} GiB")


def estimate_step(job: Job, parsed: Program) -> step_time.Cost:
    layout = job.model.execution.layout
    slices = [slice_of(device) for device in layout.mesh.devices.flat]
    speeds = Speeds.of_device(layout.device, slices.count(slices[0]))
    return step_time.estimate(parsed, speeds, slices, 1e12 * job.step_cost().tflops)


def _show_step_time(job: Job, cost: step_time.Cost) -> None:
    work = job.step_cost()
    rates = f"{job.plan.tokens / cost.total:,.0f} tokens/s, {work.tokens / cost.total:,.0f} for each device"
    if work.peak_tflops:
        console.say(
            f"Estimated step: {cost.total:.3f} s, {rates}, MFU {work.tflops / cost.total / work.peak_tflops:.1%}"
        )
    else:
        console.say(f"Estimated step: {cost.total:.3f} s, {rates}, at a guess of this device's speed")
    for cause, seconds in cost.seconds.most_common():
        if seconds >= _LEAST_SHARE_SHOWN * cost.total:
            console.say(f"  {seconds:12.3f} s    {cause}")


def _temporaries(compiled: Any) -> int:
    return compiled.memory_analysis().temp_size_in_bytes


def _unsharded(job: Job) -> dict[str, int]:
    sizes = {
        path_name(path): math.prod(leaf.shape) * leaf.dtype.itemsize
        for path, leaf in jax.tree.leaves_with_path(job.model.abstract_params())
        if leaf.sharding.is_fully_replicated
    }
    return dict(sorted(sizes.items(), key=lambda item: -item[1])[:_WEIGHTS_SHOWN])


def _table(title: str, sizes: dict[str, int]) -> None:
    console.say(f"{title}:{'' if sizes else ' none'}")
    for name, size in sizes.items():
        console.say(f"  {size / 2**20:12,.1f} MiB  {name}")
