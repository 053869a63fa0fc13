"""The metrics that say how much of the data has been trained on. In their names, an epoch is a pass."""

from collections.abc import Mapping, Sequence

TOKENS = "data/tokens"
EPOCHS = "data/passes"
TOO_LONG = "data/too_long"  # Streamed conversations or pairs that were left out or cut.


def usage_metrics(names: Sequence[str], tokens: Sequence[float], epochs: Sequence[float]) -> dict[str, float]:
    """Returns the metrics of all sources together, and of each that has a name. Only those of a mixture have one."""
    metrics = {TOKENS: float(sum(tokens)), EPOCHS: float(min(epochs))}
    for name, own_tokens, own_epochs in zip(names, tokens, epochs, strict=True):
        if name:
            metrics[f"{TOKENS}/{name}"] = float(own_tokens)
            metrics[f"{EPOCHS}/{name}"] = float(own_epochs)
    return metrics


def by_source(metrics: Mapping[str, float], metric: str) -> dict[str, float]:
    """Returns `TOKENS` or `EPOCHS` for each source of a mixture, or else that of the corpus under the empty name."""
    prefix = f"{metric}/"
    named = {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}
    if named or metric not in metrics:
        return named
    return {"": metrics[metric]}


def with_earlier_tokens(metrics: Mapping[str, float], earlier: Mapping[str, float]) -> dict[str, float]:
    """Returns the metrics of a mixture, with the tokens that each source gave in earlier ones."""
    result = dict(metrics)
    for name, tokens in earlier.items():
        result[TOKENS] += tokens
        if name:
            result[f"{TOKENS}/{name}"] = result.get(f"{TOKENS}/{name}", 0.0) + tokens
    return result
