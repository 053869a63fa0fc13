"""Calls the user's functions after each step. `MaxText.api` exports `Event`."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.model.weights import Tree
from MaxText.telemetry.recorder import as_scalars
from MaxText.training.loop import Callback, Loop


@dataclasses.dataclass(frozen=True)
class Event:
    """What a callback is given after each step, on every host.

    Attributes:
        step: The step that has ended, counted from 0 as in `metrics.jsonl`.
        metrics: Its `learning/` metrics, and the `eval/` ones if it was evaluated. The device is already running the
            next step, so reading them holds nothing up.
        params: The weights after this step, as a tree of sharded arrays. They are a copy, which may be kept.
        stop: Call it to have the run evaluated and saved, and `train` return. Steps already under way end first: at
            most one, or two on several hosts.
    """

    step: int
    metrics: Mapping[str, float]
    params: Tree = dataclasses.field(repr=False)
    stop: Callable[[], None] = dataclasses.field(repr=False)


UserCallback = Callable[[Event], object]


class UserCallbacks(Callback):
    """Hands each step to the user's functions. If one raises, the run is saved and then ends with that error."""

    def __init__(self, functions: Sequence[UserCallback]) -> None:
        self._functions = list(functions)
        self._params: Tree | None = None  # After the step that is yet to be reported, if a later one has been sent.

    def around_dispatch(self, loop: Loop, step: int) -> contextlib.AbstractContextManager[None]:
        if not loop.is_idle:  # This step uses up the weights of the one before, which the host has not read yet.
            self._params = _copy(loop.state.params["params"])
        return contextlib.nullcontext()

    def after_step(self, loop: Loop, step: int) -> None:
        def request_stop() -> None:
            loop.stop_requested = True

        params = self._params or _copy(loop.state.params["params"])
        self._params = None
        event = Event(step, as_scalars(loop.progress.metrics), params, request_stop)
        try:
            for function in self._functions:
                function(event)
        except Exception as error:
            self._functions = []
            loop.stop.fail(error)


@jax.jit
def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)
