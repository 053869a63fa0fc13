"""Lets the runs of one process share their compiled programs, where only a schedule, a seed or the data differs.

A lone run has its learning rate schedule and its dropout seed built into the step. A shared step takes both as
arguments instead, and each run computes them from its state's step number.
"""

import contextlib
import contextvars
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from MaxText.data.batch import Batch
from MaxText.pyconfig import Config
from MaxText.training.objective import Metrics
from MaxText.training.schedule import SCHEDULE_KEYS
from MaxText.training.state import TrainState, shardings
from MaxText.training.step import TrainStep

# No shared program depends on these. Any other key gets programs of its own, so a new key is safe by default.
FREE_KEYS = frozenset(SCHEDULE_KEYS) | {
    "base_output_directory",
    "checkpoint_period",
    "data_mixture",
    "data_shuffle_seed",
    "eval_holdout_seed",
    "grain_train_files",
    "init_weights_seed",
    "load_full_state_path",
    "load_parameters_path",
    "local_checkpoint_directory",
    "max_train_tokens",
    "run_name",
    "steps",
}
_MOST_KEPT = 32  # Compiled programs take memory on the devices.

_kept: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar("kept", default=None)
Made = TypeVar("Made")


@contextlib.contextmanager
def programs() -> Iterator[None]:
    """Inside it, runs share their programs."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def applies_to(config: Config) -> bool:
    """A user's own code may read any key as it is traced, and a saved or dumped step is one run's own."""
    extensions = config.extensions
    has_own_code = extensions.mixers or extensions.replacements.keys() & {"optimizer", "objective"}
    has_own_step = config.planning.compiled_trainstep_file or config.runtime.dump_hlo
    return _kept.get() is not None and not has_own_code and not has_own_step


def shared(config: Config, name: object, make: Callable[[], Made]) -> Made:
    """Returns `make()`, or what it has returned for an earlier run. `name` has all else that it depends on."""
    kept = _kept.get()
    if kept is None or not applies_to(config):
        return make()
    keys = {key: value for key, value in config.flat().items() if key not in FREE_KEYS}
    label = json.dumps([repr(name), keys], default=repr)
    kept[label] = kept.pop(label) if label in kept else make()
    if len(kept) > _MOST_KEPT:
        del kept[next(iter(kept))]
    return kept[label]


class _OfRun(NamedTuple):
    """The scalars in which the runs' steps differ."""

    learning_rate: Any
    dropout_seed: Any


def trace_step(step: TrainStep, batch: Batch) -> Any:
    """Traces the step with those scalars as a third argument."""
    replicated = step.model.execution.layout.sharding()

    def train_step(state: TrainState, batch: Batch, of_run: _OfRun) -> tuple[TrainState, Metrics]:
        seed = None if step.dropout_seed is None else of_run.dropout_seed
        return dataclasses.replace(step, schedule=lambda _: of_run.learning_rate, dropout_seed=seed)(state, batch)

    scalars = _OfRun(*(jax.ShapeDtypeStruct((), dtype, sharding=replicated) for dtype in (jnp.float32, jnp.uint32)))
    jitted = jax.jit(train_step, out_shardings=(shardings(step.abstract_state), replicated), donate_argnums=0)
    return jitted.trace(step.abstract_state, batch, scalars)


class SharedStep:
    """What `trace_step` has compiled to, as one run's step. It answers for that program, such as for its memory."""

    def __init__(self, compiled: Any, step: TrainStep) -> None:
        def scalars_of_run(number: jax.Array) -> _OfRun:
            assert step.schedule is not None  # Only a user's optimizer has none.
            return _OfRun(jnp.asarray(step.schedule(number), jnp.float32), jnp.uint32(step.dropout_seed or 0))

        self._compiled = compiled
        self._scalars = jax.jit(scalars_of_run, out_shardings=step.model.execution.layout.sharding())

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        return self._compiled(state, batch, self._scalars(state.step))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)
