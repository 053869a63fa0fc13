"""A run as a row of jobs, one for each phase."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from MaxText import console
from MaxText.data import forecast
from MaxText.data.batch import BatchPlan
from MaxText.data.build.loaders import Data
from MaxText.data.phased import PhaseData
from MaxText.data.prefetch import Prefetcher
from MaxText.errors import Refusal
from MaxText.pyconfig import Config, phases
from MaxText.pyconfig.phases import Phase
from MaxText.store.implied_keys import stored_keys
from MaxText.store.source import ModelSource
from MaxText.telemetry import history
from MaxText.training.job import Job, Refit, batch_plan, build_job, compile_without_update, count_steps, rows_are_packed


def build_jobs(config: Config, devices: Sequence[Any], refit: Refit | None = None) -> list[Job]:
    """Returns a job for each phase that the run reaches. Their states all have the same layout."""
    config.report_keys_idle_in_training()
    reached, _, steps = plan_phases(config, refit.planned_devices if refit else len(devices))
    jobs = []
    for phase in reached:
        try:
            job = build_job(phase.config, devices, rows_are_packed(config), steps=steps, refit=refit)
        except Refusal as refusal:
            raise of_phase(refusal, phase.start) from None
        jobs.append(dataclasses.replace(job, start=phase.start, restarts_data=phase.restarts_data))
    _check_rotation(config, jobs)
    jobs[0].report_idle_keys()
    return jobs


def plan_phases(config: Config, devices: int, micro_is_open: bool = False) -> tuple[list[Phase], list[BatchPlan], int]:
    """Returns the phases that the run reaches, their batches, and the number of steps in the whole run.

    With `micro_is_open`, a `global_batch_size` need not fit the micro batch, since that is yet to be chosen.
    """
    every = phases.resolve(config, devices)
    plans = []
    for phase in every:
        own = phase.config
        if micro_is_open and own.batch.global_batch_size:
            own = own.replace(per_device_batch_size=1 / devices, gradient_accumulation_steps=1)
        try:
            plans.append(batch_plan(own, devices))
        except Refusal as refusal:
            raise of_phase(refusal, phase.start) from None
    steps = count_steps(config, plans[0], {phase.start: plan for phase, plan in zip(every[1:], plans[1:], strict=True)})
    reached = [phase for phase in every if phase.start < steps]
    return reached, plans[: len(reached)], steps


def check_all_are_reached(config: Config, steps: int) -> None:
    """Refuses a phase after the run's end, unless `steps` merely stops a longer schedule early."""
    optimizer = config.optimizer
    for entry in config.phases.phases:
        if entry.start_step < steps:
            continue
        if entry.start_step >= optimizer.learning_rate_schedule_steps and optimizer.lr_schedule_type != "constant":
            raise Refusal(
                f"phases has start_step {entry.start_step}, but the run ends after {steps} steps. Remove the phase or "
                "raise steps. To stop a longer run early, give its length as learning_rate_schedule_steps."
            )
        console.say(f"note: the run stops after {steps} steps, before the phase at step {entry.start_step}.")


def index_at(jobs: Sequence[Job], step: int) -> int:
    """Returns which of the jobs a step belongs to."""
    return max(index for index, job in enumerate(jobs) if job.start <= max(step, 0))


def totals(jobs: Sequence[Job]) -> Callable[[int], dict[str, float]]:
    """Returns a function from a step to the parameters, and the tokens and FLOPs of all steps up to it."""
    parameters = jobs[0].model.parameter_count
    costs = [(job.plan.tokens, round(1e12 * job.step_cost().tflops * len(job.devices))) for job in jobs]
    spans = list(itertools.pairwise([*(job.start for job in jobs), jobs[0].steps]))

    def after(step: int) -> dict[str, float]:
        counts = [max(min(step + 1, stop) - start, 0) for start, stop in spans]
        tokens, flops = (sum(map(operator.mul, counts, each)) for each in zip(*costs, strict=True))
        return {history.PARAMETERS: parameters, history.TOKENS_WITH_PADDING: tokens, history.FLOPS: flops}

    return after


def reading(job: Job, data: Data) -> PhaseData:
    """Returns how a phase puts its batches on the devices."""
    plan = job.plan
    sharding = job.batch_sharding(plan.rows + plan.padding)
    batches = functools.partial(Prefetcher, data.train, plan.rows, sharding, padding=plan.padding)
    return PhaseData(job.start, batches, job.restarts_data)


def steps_without_update(jobs: Sequence[Job]) -> Callable[[int], Any]:
    """Returns a function from a step to its phase's program for a skipped batch, which is compiled on first use."""
    of_phase = functools.cache(lambda index: compile_without_update(jobs[index]))
    return lambda step: of_phase(index_at(jobs, step))


def describe_data(config: Config, plans: Mapping[int, BatchPlan], data: Sequence[Data], steps: int) -> None:
    """Prints each source's share of the run's tokens, and its epochs. `plans` has each phase's, by its first step."""
    first_step = ModelSource.at(config.checkpoint.load_full_state_path, config).next_step
    lengths = np.diff(np.clip([*plans, steps], first_step, None)).tolist()
    reading = zip(plans.values(), lengths, data, strict=True)
    sources = [(own.sizes(), plan.rows * length) for plan, length, own in reading if own.sizes and length]
    for line in forecast.lines(sources, config.data.num_epoch):
        console.say(f"data: {line}")


def describe(jobs: Sequence[Job]) -> None:
    """Prints the first job, and what each later phase changes."""
    jobs[0].describe()
    for index in range(1, len(jobs)):
        console.say(f"phase {index}, from step {jobs[index].start}: {changes(jobs[index - 1], jobs[index])}")


def _check_rotation(config: Config, jobs: Sequence[Job]) -> None:
    """YaRN has keys of its own, whose defaults would undo what attention has learned. A run that has begun goes on."""
    for before, job in itertools.pairwise(jobs):
        fix = _lost_rotation(before, job)
        if fix and stored_keys(config).get("phases") != config.flat("phases")["phases"]:
            raise Refusal(f"The phase from step {job.start} {fix} in that phase.")


def _lost_rotation(before: Job, job: Job) -> str:
    """Returns what a phase changes of RoPE without asking for it, and the key that keeps it. Empty if nothing."""
    if _rotary_pairs(job) != _rotary_pairs(before):
        return f"changes which channels RoPE pairs. Set rope_interleave={str(any(_rotary_pairs(before))).lower()}"
    old, new = (
        "rope_theta" if each.config.positions.rope_type == "yarn" else "rope_max_timescale" for each in (before, job)
    )
    base = getattr(before.config.positions, old)
    if new != old and new not in job.config.given and getattr(job.config.positions, new) != base:
        return (
            f"takes RoPE's base from {new}, and no longer from {old}. Set {new}={base:.0f}, or the base that you mean,"
        )
    return ""


def _rotary_pairs(job: Job) -> set[bool]:
    return {mixer.rope.interleaved for mixer in job.model.spec.mixers if mixer.rope}


def changes(before: Job, job: Job) -> str:
    """Returns the keys in which a phase differs from the one before it, as text."""
    old = before.config.flat()
    words = [
        f"{key}={value}" for key, value in job.config.flat().items() if value != old[key] and key != "data_mixture"
    ]
    if job.config.data.data_mixture != before.config.data.data_mixture:
        weights = (f"{source.name} {source.weight:g}" for source in job.config.data.data_mixture)
        words.append(f"data_mixture=[{', '.join(weights)}]")
    if job.restarts_data:
        words.append("restart_data=true")
    return " ".join(words) or "the same keys"


def program_of(job: Job) -> Any:
    """Returns a value that is equal for the phases of a run that can share their compiled programs."""
    return job.plan, job.config.positions, job.config.memory, job.config.distillation


def of_phase(refusal: Refusal, start: int) -> Refusal:
    """Returns the refusal, which now names its phase unless that is the first."""
    if start:
        refusal.args = (f"In the phase from step {start}: {refusal}",)
    return refusal
