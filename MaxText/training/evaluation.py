"""The mean loss on the evaluation data, weighted by token."""

import contextlib
import itertools
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from MaxText.data.batch import BatchWithState
from MaxText.data.prefetch import Prefetcher
from MaxText.errors import RunFailure
from MaxText.training.state import TrainState
from MaxText.training.step import TrainStep
from MaxText.training.stopping import Stop


class Evaluator:
    def __init__(
        self, train_step: TrainStep, open_prefetcher: Callable[[], Prefetcher], max_batches: int | None
    ) -> None:
        self._step, self._open_prefetcher, self._max_batches = (
            jax.jit(train_step.eval_step),
            open_prefetcher,
            max_batches,
        )

    def __call__(self, state: TrainState, stop: Stop) -> dict[str, Any] | None:
        """None if the run has to stop instead."""
        totals, batches = None, 0
        with contextlib.closing(self._deliveries()) as deliveries:
            for delivery in stop.until_asked(deliveries):
                result = jax.device_get(self._step(state.params, state.buffers, delivery.batch))
                if not result[0]:
                    break
                result, batches = jax.tree.map(np.float64, result), batches + 1
                totals = result if totals is None else jax.tree.map(np.add, totals, result)
        if stop.agreed:
            return None
        if totals is None:
            stop.fail(RunFailure("The evaluation data has no token to predict. Check its files and columns."))
            stop.agreed = True  # Every host has seen the same weights.
            return None
        weight, sums = totals
        reported = {"eval/avg_loss": sums.loss / weight, "eval/total_loss": sums.loss, "eval/total_weights": weight}
        learning = {name: total for name, total in sums.metrics.items() if name.startswith("learning/")}
        # MaxText's names: eval/moe_lb_loss is a sum over the batches.
        means = {
            name.replace("learning/", "eval/").replace("moe_lb", "avg_moe_lb"): total
            for name, total in learning.items()
        }
        reported |= {name: total / weight for name, total in means.items()}
        return reported | {"eval/moe_lb_loss": reported.get("eval/avg_moe_lb_loss", 0.0) * batches}

    def _deliveries(self) -> Generator[BatchWithState, None, None]:
        with contextlib.closing(self._open_prefetcher()) as prefetcher:
            yield from itertools.islice(prefetcher, self._max_batches)
