"""What an evaluation has found, and the table that shows it."""

import dataclasses
from typing import Any, NamedTuple

EMA = "eval/ema/"  # Stands for `eval/` in the metrics of the weights' moving average.


class Sample(NamedTuple):
    """One of `eval_prompts`, continued."""

    prompt: str
    completion: str


@dataclasses.dataclass(frozen=True)
class Results:
    """Metrics by name, and samples."""

    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    samples: tuple[Sample, ...] = ()

    def __or__(self, other: "Results") -> "Results":
        return Results(self.metrics | other.metrics, self.samples + other.samples)


def is_score(name: str) -> bool:
    """Returns whether a metric says how good the model is, and is no count or sum that such a one is made from."""
    return name.startswith("eval/") and not name.endswith(("/total_weights", "/total_loss", "moe_lb_loss"))


def is_per_token(name: str) -> bool:
    """Returns whether a metric depends on how the tokenizer cuts the text. Bits per byte and tasks' scores do not."""
    return name.endswith(("loss", "perplexity")) and "/tasks/" not in name


def lines(results: Results) -> list[str]:
    """Returns a table with a line for each metric, and then a line for each sample."""
    width = max(map(len, results.metrics), default=0)
    table = [f"{name:{width}}  {_number(value):>14}" for name, value in results.metrics.items()]
    # A model may write any control character, so samples are shown escaped.
    return table + [f"{sample.prompt!r} -> {sample.completion!r}" for sample in results.samples]


def _number(value: float) -> str:
    if abs(value) >= 1e9:
        return f"{value:.4e}"
    return f"{value:,.0f}" if value > 1 and value.is_integer() else f"{value:,.4f}"
