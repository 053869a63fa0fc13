"""The mean loss on the evaluation data."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from MaxText.data.batch import Batch
from MaxText.data.prefetch import Prefetcher
from MaxText.errors import RunFailure
from MaxText.training.objective import Sums
from MaxText.training.state import TrainState
from MaxText.training.stopping import Stop


@dataclasses.dataclass
class LossEvaluator:
    """Adds up the objective's sums over the evaluation data, so that the batch size does not change the mean."""

    compile_step: Callable[[], Any]  # Returns `TrainStep.eval_step`, compiled. It is called when first needed.
    open_batches: Callable[[], Prefetcher]
    max_batches: int | None

    def __call__(self, state: TrainState, stop: Stop) -> dict[str, Any] | None:
        """Returns the `eval/` metrics, or None if the run has to stop instead."""
        totals = None
        count = 0
        with contextlib.closing(self._batches()) as batches:
            for batch in stop.until_asked(batches):
                result = jax.tree.map(np.float64, jax.device_get(self._step(state.params, state.buffers, batch)))
                totals = result if totals is None else jax.tree.map(np.add, totals, result)
                count += 1
        if stop.agreed:
            return None
        if totals is None or totals.weight == 0:
            stop.fail_on_all_hosts(
                RunFailure("The evaluation data has no token to predict. Check its files and columns.")
            )
            return None
        return _metrics(totals.weight, totals.sums, count)

    @functools.cached_property
    def _step(self) -> Any:
        return self.compile_step()

    def _batches(self) -> Generator[Batch, None, None]:
        with contextlib.closing(self.open_batches()) as prefetcher:
            for loaded in itertools.islice(prefetcher, self.max_batches):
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
