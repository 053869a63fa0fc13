"""The mean loss on the evaluation data, weighted by token."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from MaxText.data.feeder import Feeder
from MaxText.errors import RunFailure
from MaxText.training.state import TrainState
from MaxText.training.step import Stepper


class Evaluator:
    def __init__(self, stepper: Stepper, open_feeder: Callable[[], Feeder], max_batches: int | None) -> None:
        self._step, self._open_feeder, self._max_batches = jax.jit(stepper.eval_step), open_feeder, max_batches

    def __call__(self, state: TrainState) -> dict[str, Any]:
        totals = None
        with contextlib.closing(self._open_feeder()) as feeder:
            for delivery in itertools.islice(feeder, self._max_batches):
                result = jax.device_get(self._step(state.params, state.buffers, delivery.batch))
                if not result[0]:
                    break
                result = jax.tree.map(np.float64, result)
                totals = result if totals is None else jax.tree.map(np.add, totals, result)
        if totals is None:
            raise RunFailure("The evaluation data has no token to predict. Check its files and columns.")
        weight, sums = totals
        reported = {"eval/avg_loss": sums.loss / weight, "eval/total_loss": sums.loss, "eval/total_weights": weight}
        learning = {name: total for name, total in sums.metrics.items() if name.startswith("learning/")}
        return reported | {name.replace("learning/", "eval/"): total / weight for name, total in learning.items()}
