"""What training minimises. Everything is a sum, so that accumulation and evaluation add and then divide once."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from MaxText.data.batch import Batch
from MaxText.kernels.dropout import subkey
from MaxText.model.execution import Aux, Context
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.training import expert_load


class Sums(NamedTuple):
    objective: jax.Array  # The one that is differentiated, with any auxiliary losses.
    loss: jax.Array  # Without them; what evaluation reports.
    metrics: dict[str, jax.Array]  # Divided by the weight when reported. A vector has one value for each layer.
    counts: dict[str, jax.Array] = {}  # Not reported, but handed to `Objective.adjusted`.


class Objective(Protocol):
    def initial_buffers(self, params: Tree) -> Tree:
        """What it needs besides the parameters; kept in the state."""

    def buffers_for(self, buffers: Tree, batch: Batch) -> Tree:
        """The buffers that each micro batch of this batch is called with, which may describe the whole of it."""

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

    def buffers_for(self, buffers: Tree, batch: Batch) -> Tree:
        """A mean over something other than the weight needs its own divisor, and that of the whole batch."""
        ahead = [_ahead(batch, depth).loss_weights.sum() for depth in range(1, self.model.spec.mtp_depths + 1)]
        counts = {"rows": jnp.any(batch.segment_ids, axis=1).sum(), "ahead": ahead}
        return {"weight_per": jax.tree.map(lambda count: self.weight(batch) / jnp.where(count, count, 1), counts)}

    def weight(self, batch: Batch) -> jax.Array:
        return batch.loss_weights.sum()

    def __call__(self, params: Tree, buffers: Tree, batch: Batch, dropout_key: jax.Array | None) -> Sums:
        model, spec, weight = self.model, self.model.spec, self.weight(batch)
        weight_per, kernel = (buffers or self.buffers_for(buffers, batch))["weight_per"], model.head_kernel(params)
        hidden, aux = model.hidden(params, batch.inputs, Context(batch.positions, batch.segment_ids, dropout_key))
        objective, loss = model.head.loss(hidden, kernel, batch.targets, batch.loss_weights, self.z_loss)
        metrics = {name: value * weight for name, value in aux.items() if name.startswith("activ_")}

        for depth, per_token in enumerate(weight_per["ahead"], 1):
            ahead = _ahead(batch, depth)
            tokens = Context(ahead.positions, ahead.segment_ids, subkey(dropout_key, len(spec.groups) + depth))
            hidden, more = model.look_ahead(params, depth, hidden, ahead.inputs, tokens)
            aux = _with_layer(aux, more)
            mean = per_token * model.head.loss(hidden, kernel, ahead.targets, ahead.loss_weights).objective
            metrics[f"learning/mtp_{depth}_loss"] = mean
            objective += spec.mtp_weight / spec.mtp_depths * mean

        if not (moe := spec.blocks[-1].moe):
            return Sums(objective, loss, metrics | {"learning/moe_lb_loss": jnp.zeros(())})
        balance = moe.balance_weight * weight_per["rows"] * aux["moe_balance"].mean()
        metrics |= {name: value * weight for name, value in expert_load.describe(aux).items()}
        counts = {"moe_visits": aux["moe_visits"]}
        return Sums(objective + balance, loss, metrics | {"learning/moe_lb_loss": balance}, counts)

    def adjusted(self, before: Tree, updated: Tree, counts: dict[str, jax.Array]) -> Tree:
        moe = self.model.spec.blocks[-1].moe
        if not (moe and moe.biased):
            return updated
        return expert_load.steered(self.model, before, updated, counts["moe_visits"], moe.bias_rate)


def _ahead(batch: Batch, depth: int) -> Batch:
    """Each position's neighbour `depth` further on. Where that lies past its document's end, there is padding."""
    shifted = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, depth)))[:, depth:], batch)
    return jax.tree.map(lambda x: jnp.where(shifted.segment_ids == batch.segment_ids, x, 0), shifted)


def _with_layer(stacked: Aux, layer: Aux) -> Aux:
    return {name: jnp.concatenate([values, layer[name][None]]) for name, values in stacked.items()}
