"""The built-in optimizers. Each module here has a dict `OPTIMIZERS`, with an `Optimizer` for each `opt_type`.

They work at learning rate 1, and the step multiplies their updates by the schedule. So the schedule follows the run's
own step, whatever steps were skipped and wherever the optimizer's state came from.
"""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import optax

from MaxText.errors import Refusal
from MaxText.model import registry
from MaxText.model.execution import Execution
from MaxText.model.weights import Tree, WeightSpec, path_name
from MaxText.pyconfig.sections.optimizer import FIRST_MOMENT, SECOND_MOMENT, WEIGHT_DECAY, OptimizerKeys


@dataclasses.dataclass(frozen=True)
class Settings:
    """How one weight is updated. `param_groups` may change each of these."""

    decay: float
    b1: float
    b2: float | None  # None: the weight has no second moment.
    rate_scale: float = 1.0
    group: str = "others"  # The role or the number of the entry of `param_groups` that matches it, if any does.


class Optimizer(abc.ABC):
    """An update rule. The keys and the `param_groups` for what it lacks are reported or refused."""

    has = frozenset({FIRST_MOMENT, SECOND_MOMENT, WEIGHT_DECAY})

    def settings(self, keys: OptimizerKeys, weight: WeightSpec) -> Settings:
        """Returns a weight's settings, before `adamw_mask` and `param_groups`."""
        return Settings(keys.adam_weight_decay if WEIGHT_DECAY in self.has else 0.0, keys.adam_b1, keys.adam_b2)

    @abc.abstractmethod
    def transformation(
        self, keys: OptimizerKeys, weights: Tree, settings: Mapping[str, Settings], execution: Execution
    ) -> optax.GradientTransformation:
        """Returns the rule, which ends in `descend`. `weights` has `WeightSpec`s, and `settings` is by `path_name`.

        The state's layout must not depend on `settings`, since `param_groups` may change on a resume.
        """


def optimizer_of(keys: OptimizerKeys) -> Optimizer:
    """Returns the optimizer that `opt_type` names."""
    optimizers = registry.collect(__name__, "OPTIMIZERS")
    if keys.opt_type not in optimizers:
        raise Refusal(f"opt_type={keys.opt_type!r:.120}: should be one of {', '.join(optimizers)}.")
    return optimizers[keys.opt_type]


def descend(settings: Mapping[str, Settings]) -> optax.GradientTransformation:
    """Turns directions into updates, with each weight's decoupled weight decay and learning rate scale."""

    def one(path: Any, direction: jax.Array, param: jax.Array) -> jax.Array:
        own = settings[path_name(path)]
        if own.decay:
            direction = direction + own.decay * param
        return -own.rate_scale * direction

    return optax.stateless(lambda directions, params: jax.tree.map_with_path(one, directions, params))
