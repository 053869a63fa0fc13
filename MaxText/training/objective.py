"""What training minimises. Everything is a sum, so that accumulation and evaluation add and then divide once."""

import dataclasses
from typing import NamedTuple, Protocol

import jax

from MaxText.data.batch import Batch
from MaxText.model.execution import Tokens
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree


class Sums(NamedTuple):
    objective: jax.Array  # The one that is differentiated, with any auxiliary losses.
    loss: jax.Array  # Without them; what evaluation reports.
    metrics: dict[str, jax.Array]  # Divided by the weight when reported. A vector has one value for each layer.
    counts: dict[str, jax.Array] = {}  # Not reported, but handed to `Objective.adjusted`.


class Objective(Protocol):
    def initial_buffers(self, params: Tree) -> Tree:
        """What it needs besides the parameters; kept in the state."""

    def weight(self, batch: Batch) -> jax.Array:
        """What the sums of this batch are divided by."""

    def __call__(self, params: Tree, buffers: Tree, batch: Batch, dropout_key: jax.Array | None) -> Sums: ...

    def adjusted(self, before: Tree, updated: Tree, counts: dict[str, jax.Array]) -> Tree:
        """The optimizer's result, with those parameters replaced that follow a rule instead of a gradient."""


@dataclasses.dataclass(frozen=True)
class NextToken:
    model: Transformer
    z_loss: float = 0.0

    def initial_buffers(self, params: Tree) -> Tree:
        return {}

    def weight(self, batch: Batch) -> jax.Array:
        return batch.loss_weights.sum()

    def __call__(self, params: Tree, buffers: Tree, batch: Batch, dropout_key: jax.Array | None) -> Sums:
        model = self.model
        hidden, extras = model.hidden(params, batch.inputs, Tokens(batch.positions, batch.segment_ids, dropout_key))
        sums = model.head.loss(hidden, model.head_kernel(params), batch.targets, batch.loss_weights, self.z_loss)
        metrics = {name: value * self.weight(batch) for name, value in extras.items()}
        return Sums(sums.objective, sums.cross_entropy, metrics)

    def adjusted(self, before: Tree, updated: Tree, counts: dict[str, jax.Array]) -> Tree:
        return updated
