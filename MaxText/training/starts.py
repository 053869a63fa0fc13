"""The keys, devices and programs with which each stretch of a run was trained, so that `replay` can do the same."""

import dataclasses
import json
import os
import platform
from collections.abc import Sequence
from typing import Any

import jax
import xxhash
from pydantic import BaseModel

from MaxText import __version__
from MaxText.data.build.loaders import Data
from MaxText.parallel import compiler_flags
from MaxText.parallel.mesh import describe_mesh
from MaxText.store.run_store import Record, RunStore
from MaxText.training import extensions, sharing
from MaxText.training.job import Job


class Program(BaseModel):
    """The fields of a phase's `BatchPlan` and `Tuning`."""

    plan: dict[str, int]
    tuning: dict[str, Any]
    is_shared: bool = False  # With the other trials of a sweep. Such a step may round otherwise.


class Stretch(BaseModel):
    """Steps that were trained alike. They last until the next stretch begins."""

    first_step: int
    keys: dict[str, Any]
    planned_devices: int
    circumstances: dict[str, str]  # All but the keys that decides the last bits of a loss.
    programs: dict[int, Program]  # By the first step of their phase.


class Starts(Record):
    """The stretches of the run's history, in their order. Those that a restart went back behind are left out."""

    FILE = "starts.json"
    IF_REMOVED = "replay cannot tell whether it has the same devices as the steps so far"

    stretches: list[Stretch]


def keep(folder: RunStore, first_step: int, jobs: Sequence[Job], data: Sequence[Data]) -> None:
    """Notes an attempt. `jobs` has the phases that it is to train, as they are tuned, and `data` has all phases."""
    job = jobs[0]
    programs = {
        each.start: Program(
            plan=dataclasses.asdict(each.plan),
            tuning=dataclasses.asdict(each.tuning),
            is_shared=sharing.applies_to(each.config),
        )
        for each in jobs
    }
    stretch = Stretch(
        first_step=first_step,
        keys=folder.saved_keys() | {"skip_batches": []},  # The latest skips hold for the whole history.
        planned_devices=job.planned_devices,
        circumstances=circumstances(job, data),
        programs=programs,
    )
    stored = folder.read(Starts)
    earlier = [each for each in stored.stretches if each.first_step < first_step] if stored else []
    if earlier and earlier[-1] == stretch.model_copy(update={"first_step": earlier[-1].first_step}):
        folder.write(Starts(stretches=earlier))
    else:
        folder.write(Starts(stretches=[*earlier, stretch]))


def circumstances(job: Job, data: Sequence[Data]) -> dict[str, str]:
    """Returns words that are equal wherever the same keys give the same bits."""
    layout = job.model.execution.layout
    devices = f"{layout.mesh.size} x {layout.device.device_kind} on {jax.process_count()} host(s)"
    if layout.platform == "cpu":  # The compiler suits its sums to the processor and to the number of threads.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        devices += f" with {cores} cores of {_processor()}"
    identities = json.dumps([dict(own.identity) for own in data], sort_keys=True)
    return {
        "devices": devices,
        "mesh": describe_mesh(layout.mesh),
        "versions": f"maxloom {__version__}, jax {jax.__version__}",
        "compiler flags": json.dumps(compiler_flags.in_environment(layout.platform), sort_keys=True),
        "data": xxhash.xxh3_64_hexdigest(identities.encode()),
        "extensions": json.dumps(extensions.describe(job.config, job.train_step, data[0].identity), sort_keys=True),
    }


def _processor() -> str:
    """Python names the processor on macOS and Windows, but not on Linux."""
    if not os.path.exists("/proc/cpuinfo"):
        return platform.processor()
    with open("/proc/cpuinfo") as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
