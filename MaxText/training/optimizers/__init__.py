"""The built-in optimizers. Each module here has a dict `OPTIMIZERS`, with an `Optimizer` for each `opt_type`.

They work at learning rate 1, and the step multiplies their updates by the schedule. So the schedule follows the run's
own step, whatever steps were skipped and wherever the optimizer's state came from.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import optax

from MaxText.errors import Refusal
from MaxText.model import registry
from MaxText.model.execution import Execution
from MaxText.model.weights import Tree, WeightSpec, path_name
from MaxText.pyconfig.sections.optimizer import FIRST_MOMENT, SECOND_MOMENT, WEIGHT_DECAY, OptimizerKeys
from MaxText.pyconfig.usage import Condition


@dataclasses.dataclass(frozen=True)
class Settings:
    """How one weight is updated. `param_groups` may change each of these."""

    decay: float
    b1: float
    b2: float | None  # None: the weight has no second moment.
    rate_scale: float = 1.0
    group: str = "others"  # The role or the number of the entry of `param_groups` that matches it, if any does.


class Setup(NamedTuple):
    """What an optimizer is built from."""

    keys: OptimizerKeys
    weights: Tree  # The `WeightSpec` of each parameter that it updates.
    settings: Mapping[str, Settings]  # By `path_name`. A resume may change them, so they must not shape the state.
    execution: Execution


class Optimizer(NamedTuple):
    """An update rule. Keys and entries of `param_groups` for what it lacks are reported or refused."""

    build: Callable[[Setup], optax.GradientTransformation]  # Its result ends in `descend`.
    has: tuple[Condition, ...] = (FIRST_MOMENT, SECOND_MOMENT, WEIGHT_DECAY)
    # Returns a weight's settings, before `adamw_mask` and `param_groups`. None: those of the `adam_*` keys.
    settings: Callable[[OptimizerKeys, WeightSpec], Settings | None] = lambda keys, weight: None


def optimizer_of(keys: OptimizerKeys) -> Optimizer:
    """Returns the optimizer that `opt_type` names."""
    optimizers = registry.collect(__name__, "OPTIMIZERS")
    if keys.opt_type not in optimizers:
        raise Refusal(f"opt_type={keys.opt_type!r:.120}: should be one of {', '.join(optimizers)}.")
    return optimizers[keys.opt_type]


def descend(setup: Setup) -> optax.GradientTransformation:
    """Turns directions into updates, with each weight's decoupled weight decay and learning rate scale."""

    def one(path: Any, direction: jax.Array, param: jax.Array) -> jax.Array:
        own = setup.settings[path_name(path)]
        if own.decay:
            direction = direction + own.decay * param
        return -own.rate_scale * direction

    return optax.stateless(lambda directions, params: jax.tree.map_with_path(one, directions, params))
