"""Which candidates there are for the keys that are `auto`, given the problems that a model poses."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from MaxText import console
from MaxText.kernels.attention import AttentionKernel, AttentionProblem
from MaxText.kernels.devices import compute_capability, has_tokamax
from MaxText.kernels.exchange import ExchangeProblem
from MaxText.kernels.grouped_matmul import ExpertProblem
from MaxText.kernels.race import Contest
from MaxText.kernels.race.attention import AttentionTrial
from MaxText.kernels.race.experts import ExchangeTrial, GroupedMatmulTrial
from MaxText.parallel import hardware

# By platform and key, from the likeliest winner to the one that runs anywhere. A CPU and a TPU have one of each.
CANDIDATES: dict[str, dict[str, tuple[str, ...]]] = {
    "gpu": {
        "attention": ("tokamax", "cudnn_flash_te", "blockwise"),
        "grouped_matmul": ("pallas", "tokamax", "batched"),
        "expert_exchange": ("ragged", "padded"),
    },
}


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
