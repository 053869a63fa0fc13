"""The mean loss on the evaluation data."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from MaxText.data.batch import Batch
from MaxText.data.prefetch import Prefetcher
from MaxText.errors import RunFailure
from MaxText.evaluation.progress import EvalProgress
from MaxText.training.objective import Sums
from MaxText.training.step import Evaluated


@dataclasses.dataclass
class LossEvaluator:
    """Adds up the objective's sums over the evaluation data, so that the batch size does not change the mean."""

    step: Callable[[Batch], Evaluated]
    open_batches: Callable[[], Prefetcher]
    max_batches: int  # Unless it is positive, all.

    def __call__(self, progress: EvalProgress) -> dict[str, Any]:
        """Returns the `eval/` metrics."""
        limit = self.max_batches if self.max_batches > 0 else None
        totals = None
        count = 0
        with contextlib.closing(self._batches(limit)) as batches:
            for batch in progress(batches, "evaluation", limit):
                result = jax.tree.map(np.float64, jax.device_get(self.step(batch)))
                totals = result if totals is None else jax.tree.map(np.add, totals, result)
                count += 1
        if totals is None or totals.weight == 0:
            raise RunFailure("The evaluation data has no token to predict. Check its files and columns.")
        return _metrics(totals.weight, totals.sums, count)

    def _batches(self, limit: int | None) -> Generator[Batch, None, None]:
        with contextlib.closing(self.open_batches()) as prefetcher:
            for loaded in itertools.islice(prefetcher, limit):
                if loaded.ended:
                    return
                yield loaded.batch


def _metrics(weight: float, sums: Sums, batches: int) -> dict[str, Any]:
    """Gives the sums MaxText's names, in which `eval/moe_lb_loss` is a sum over the batches."""
    metrics: dict[str, Any] = {
        "eval/avg_loss": sums.loss / weight,
        "eval/total_loss": sums.loss,
        "eval/total_weights": weight,
    }
    for name, total in sums.metrics.items():
        if name == "learning/moe_lb_loss":
            metrics["eval/avg_moe_lb_loss"] = total / weight
        elif name.startswith("learning/"):
            metrics["eval/" + name.removeprefix("learning/")] = total / weight
    metrics["eval/moe_lb_loss"] = metrics.get("eval/avg_moe_lb_loss", 0.0) * batches
    return metrics
