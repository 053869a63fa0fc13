"""Settles the kernels that are `auto` for a job: by a race on its device, or without one by the likely winner."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from etils import epath

from MaxText import console
from MaxText.kernels import problems, race
from MaxText.kernels.attention import AttentionKernel, AttentionProblem
from MaxText.kernels.devices import compute_capability, has_tokamax
from MaxText.kernels.exchange import ExchangeProblem
from MaxText.kernels.grouped_matmul import ExpertProblem
from MaxText.kernels.race import Contest
from MaxText.kernels.race.attention import AttentionTrial
from MaxText.kernels.race.experts import ExchangeTrial, GroupedMatmulTrial
from MaxText.parallel import hardware
from MaxText.training.job import Job, Tuning

# By platform and key, from the likeliest winner to the one that runs anywhere. A CPU and a TPU have one of each.
CANDIDATES: dict[str, dict[str, tuple[str, ...]]] = {
    "gpu": {
        "attention": ("tokamax", "cudnn_flash_te", "blockwise"),
        "grouped_matmul": ("pallas", "tokamax", "batched"),
        "expert_exchange": ("ragged", "padded"),
    },
}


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
    return [key for key in CANDIDATES.get(execution.layout.platform, {}) if is_open[key]]


def reserves(job: Job, keys: Collection[str]) -> dict[str, str]:
    """Returns, for those of the keys that name a kernel, the one that runs anywhere."""
    candidates = CANDIDATES.get(job.model.execution.layout.platform, {})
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
    return list(contests(job.model.execution.attention, counts, keys))


def contests(attention: AttentionKernel, problems: Mapping[Any, int], keys: list[str]) -> Iterator[Contest]:
    """Yields a contest for each of these keys that the model has a problem for. `problems` counts them."""
    layout = attention.layout
    candidates = CANDIDATES[layout.platform]

    def of_kind(kind: type, key: str) -> dict[Any, int]:
        return {problem: count for problem, count in problems.items() if isinstance(problem, kind) and key in keys}

    if layers := of_kind(AttentionProblem, "attention"):
        *fast, reserve = candidates["attention"]
        if not any(layer.packed for layer in layers):  # cuDNN then needs no mask.
            fast.sort(key=lambda name: name != "cudnn_flash_te")
        able = _able("attention", fast, layers, layout.device)
        yield Contest("attention", able, {AttentionTrial(attention, own): n for own, n in layers.items()}, reserve)

    if layers := of_kind(ExpertProblem, "grouped_matmul"):
        *fast, reserve = candidates["grouped_matmul"]
        able = _able("grouped_matmul", fast, layers, layout.device)
        trials: dict[Any, int] = {
            GroupedMatmulTrial(layout.device, layer, matrix): count
            for layer, count in layers.items()
            for matrix in range(len(layer.shapes))
        }
        yield Contest("grouped_matmul", able, trials, reserve)

    if layers := of_kind(ExchangeProblem, "expert_exchange"):
        trials = {ExchangeTrial(layout, layer): count for layer, count in layers.items()}
        yield Contest("expert_exchange", candidates["expert_exchange"], trials)


def _able(key: str, names: list[str], layers: Iterable[Any], device: Any) -> list[str]:
    """Returns the candidates that can do every layer, and says why the others cannot."""
    able = []
    for name in names:
        if name == "tokamax" and not has_tokamax():
            obstacle = "is not installed. It comes with the gpu extra, on Python 3.12 or newer"
        elif name == "tokamax" and hardware.is_described(device) and compute_capability(device) >= 10:
            obstacle = "compiles for Blackwell only with the GPU at hand"
        else:
            obstacle = next(filter(None, (layer.obstacle(name, device) for layer in layers)), "")
        if obstacle:
            console.say_once(f"auto: {key}={name} is no candidate, since it {obstacle}.")
        else:
            able.append(name)
    return able
