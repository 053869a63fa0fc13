"""Stochastic gradient descent, with neither momentum nor weight decay."""

from MaxText.training.optimizers import Optimizer, descend

OPTIMIZERS = {"sgd": Optimizer(descend, has=())}
