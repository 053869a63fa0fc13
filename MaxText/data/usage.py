"""The metrics that say how much of the data has been trained on."""

from collections.abc import Mapping, Sequence


def usage_metrics(names: Sequence[str], tokens: Sequence[float], passes: Sequence[float]) -> dict[str, float]:
    """A corpus that is no part of a mixture has the empty name."""
    metrics = {"data/tokens": float(sum(tokens)), "data/passes": float(min(passes))}
    for name, own_tokens, own_passes in zip(names, tokens, passes, strict=True):
        if name:
            metrics |= {f"data/tokens/{name}": float(own_tokens), f"data/passes/{name}": float(own_passes)}
    return metrics


def by_source(metrics: Mapping[str, float], quantity: str) -> dict[str, float]:
    """`quantity` is tokens or passes."""
    prefix = f"data/{quantity}/"
    named = {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}
    return named or {name: value for name, value in {"": metrics.get(prefix[:-1])}.items() if value is not None}
