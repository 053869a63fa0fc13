"""Compiles a job without running it, and shows what it would need."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from MaxText import console
from MaxText.cluster import program
from MaxText.model.weights import path_name
from MaxText.parallel import described_gpu, hardware
from MaxText.parallel.hardware import GIB
from MaxText.run import phases
from MaxText.run.compile import compile_evaluation
from MaxText.run.evaluation import Evaluator, Material
from MaxText.run.inputs.loader import has_loss_evaluation
from MaxText.run.job import Job
from MaxText.run.planning import fit, tuning

_WEIGHTS_SHOWN = 3


def compile_ahead(jobs: Sequence[Job]) -> tuple[Job, Any]:
    """Compiles the programs of every phase. Returns the job that needs the most memory, as tuned, and its step."""
    phases.describe(jobs)
    fit.check_sizes(jobs)
    compiled = list(zip(*fit.compile_each(jobs, _compile_phase), strict=True))
    if len(jobs) > 1:
        for job, step in compiled:
            console.say(f"the phase from step {job.start} needs {program.peak_bytes(step) / GIB:.2f} GiB")
    return max(compiled, key=lambda pair: program.peak_bytes(pair[1]))


def _compile_phase(job: Job) -> tuple[Job, Any]:
    job, compiled = fit.compile_first_that_fits(job, tuning.candidates(job))
    config = job.config
    if has_loss_evaluation(config):
        evaluation = compile_evaluation(job)
        console.say(f"evaluation: compiles, and its temporaries take {_temporaries(evaluation) / GIB:.2f} GiB")
    has_holdouts = config.data.eval_holdout_fraction and config.data.data_mixture and config.run.eval_interval > 0
    if config.evaluation.eval_sets or config.evaluation.eval_tasks or has_holdouts:
        scorer = Evaluator.beside(job, Material()).scorer
        layers, head, _ = scorer.programs(job.model.abstract_params(), job.plan.evaluation, scorer.context)
        temporaries = max(_temporaries(layers), _temporaries(head))
        console.say(f"scoring of sets and tasks: compiles, and its temporaries take {temporaries / GIB:.2f} GiB")
    return job, compiled


def show(job: Job, compiled: Any) -> None:
    text = compiled.as_text()
    memory = compiled.memory_analysis()
    device = job.model.execution.layout.device
    if device.platform == "gpu" and hardware.is_described(device):
        console.say(f"note: {described_gpu.CAVEAT}")
    console.say(f"kernels: {', '.join(program.kernels(text)) or 'none but the compiler-made'}")
    if device.platform == "gpu":
        console.say(f"loops that wait for the host: {len(program.data_dependent_loops(text))}")
    _table("Sent by one device in one step", program.collective_bytes(text))
    _table("Largest weights that are not sharded", _unsharded(job))
    kinds = {
        "state and batch": memory.argument_size_in_bytes,
        "temporaries": memory.temp_size_in_bytes,
        "code": memory.generated_code_size_in_bytes,
        "on the host": memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes,
    }
    _table("Memory of one device", kinds)
    console.say(f"Peak memory: {program.peak_bytes(compiled) / GIB:.2f} GiB")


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
