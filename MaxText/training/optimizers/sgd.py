"""Stochastic gradient descent, with neither momentum nor weight decay."""

from collections.abc import Mapping

import optax

from MaxText.model.execution import Execution
from MaxText.model.weights import Tree
from MaxText.pyconfig.sections.optimizer import OptimizerKeys
from MaxText.training.optimizers import Optimizer, Settings, descend


class Sgd(Optimizer):
    has = frozenset()

    def transformation(
        self, keys: OptimizerKeys, weights: Tree, settings: Mapping[str, Settings], execution: Execution
    ) -> optax.GradientTransformation:
        return descend(settings)


OPTIMIZERS = {"sgd": Sgd()}
