"""Settles the kernels that are `auto` for a job: by a race on its device, or without one by the likely winner."""

from collections.abc import Collection

from etils import epath

from MaxText import console
from MaxText.kernels import problems, race
from MaxText.kernels.race import contests
from MaxText.parallel import hardware
from MaxText.training.job import Job, Tuning


def open_keys(job: Job) -> list[str]:
    """Returns the keys for which the job's platform has several kernels, and which the user has left to `auto`."""
    config = job.config
    execution = job.model.execution
    moe = job.model.spec.moe
    is_open = {
        "attention": config.attention.attention in ("autoselected", "flash"),
        "grouped_matmul": bool(moe) and config.expert_kernel.grouped_matmul == "auto",
        "expert_exchange": bool(moe) and config.expert_kernel.expert_exchange == "auto",
    }
    return [key for key in contests.CANDIDATES.get(execution.layout.platform, {}) if is_open[key]]


def reserves(job: Job, keys: Collection[str]) -> dict[str, str]:
    """Returns, for those of the keys that name a kernel, the one that runs anywhere."""
    candidates = contests.CANDIDATES.get(job.model.execution.layout.platform, {})
    return {key: names[-1] for key, names in candidates.items() if key in keys}


def choose(job: Job, keys: list[str], marks: epath.Path | None = None) -> dict[str, str]:
    """Returns a kernel for each of the keys that the model needs. `marks` is as in `race.winner`."""
    if hardware.is_described(job.model.execution.layout.device):
        if chosen := likely(job, keys):
            console.say("auto: without the device, these are the kernels that are likely to win the race on it.")
        return chosen
    chosen = {}
    for contest in _contests(job, keys):
        if contest.names:
            console.say(f"auto: checking and timing the kernels for {contest.key}, forward and backward")
        chosen[contest.key] = race.winner(contest, marks) if contest.names else contest.reserve
    return chosen


def likely(job: Job, keys: list[str]) -> dict[str, str]:
    """As `choose`, without running anything."""
    return {contest.key: (*contest.names, contest.reserve)[0] for contest in _contests(job, keys)}


def _contests(job: Job, keys: list[str]) -> list[race.Contest]:
    if not keys:
        return []
    # A job of its own, so that no trace with stand-ins is ever taken from a cache.
    with problems.collecting() as counts:
        job.tuned(Tuning()).trace_objective()
    return list(contests.contests(job.model.execution.attention, counts, keys))
