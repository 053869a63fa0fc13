"""What training minimises. Everything is a sum, so that accumulation and evaluation add and then divide once."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import traverse_util

from MaxText.data.batch import Batch
from MaxText.model.execution import INDEXER_LOSS, MAX_LOGITS, Aux, Context, is_mean
from MaxText.model.spec import ModelSpec
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree

Metrics = dict[str, jax.Array]


class Sums(NamedTuple):
    """An objective's result on one batch. Dividing by the batch's weight gives the means."""

    objective: jax.Array  # The one that is differentiated, with any auxiliary losses.
    loss: jax.Array  # Without them; what evaluation reports.
    metrics: Metrics  # Divided by the weight when reported. A vector has one value for each layer.
    counts: dict[str, jax.Array] = {}  # Not reported, but handed to `StepObjective.adjusted`.
    max_logits: jax.Array | None = None  # [attention layers, heads], where the model records them. This is no sum.

    def plus(self, other: "Sums") -> "Sums":
        """Returns the result of both batches together."""
        total = jax.tree.map(jnp.add, self._replace(max_logits=None), other._replace(max_logits=None))
        return total._replace(max_logits=jax.tree.map(jnp.maximum, self.max_logits, other.max_logits))


class StepObjective(Protocol):
    """A loss, as the train step uses it. `buffers` are its arrays that no gradient changes."""

    def initial_buffers(self, params: Tree) -> Tree:
        """Returns the buffers of a new run. They are kept in the train state, and so in checkpoints."""

    def buffers_for(self, buffers: Tree, batch: Batch) -> Tree:
        """Returns the buffers that each micro batch of this batch is called with, which may describe the whole."""

    def weight(self, batch: Batch) -> jax.Array:
        """Returns what the sums of this batch are divided by, such as its number of tokens."""

    def __call__(self, params: Tree, buffers: Tree, batch: Batch, dropout_key: jax.Array | None) -> Sums:
        """Runs the model on a batch or a micro batch."""

    def adjusted(self, before: Tree, updated: Tree, counts: dict[str, jax.Array]) -> Tree:
        """Returns the optimizer's result, with those parameters replaced that follow a rule instead of a gradient."""


@dataclasses.dataclass(frozen=True)
class NextToken:
    """Cross-entropy on the next token, plus the model's own losses: multi-token prediction, experts, indexer."""

    model: Transformer
    z_loss: float = 0.0

    def initial_buffers(self, params: Tree) -> Tree:
        return {}

    def buffers_for(self, buffers: Tree, batch: Batch) -> Tree:
        return buffers | {"rescaling": self._rescaling(batch)}

    def weight(self, batch: Batch) -> jax.Array:
        return batch.loss_weights.sum()

    def __call__(self, params: Tree, buffers: Tree, batch: Batch, dropout_key: jax.Array | None) -> Sums:
        model = self.model
        spec = model.spec
        weight = self.weight(batch)
        rescaling = buffers.get("rescaling") or self._rescaling(batch)
        kernel = model.head_kernel(params)
        hidden, aux = model.hidden(params, batch.inputs, Context(batch.positions, batch.segment_ids, dropout_key))
        objective, loss, metrics, *_ = self.main_loss(params, buffers, batch, hidden, kernel)
        metrics |= {name: value * weight for name, value in aux.items() if is_mean(name)}

        for depth, factor in enumerate(rescaling["mtp_tokens"], 1):
            ahead = _shifted(batch, depth)
            context = Context(ahead.positions, ahead.segment_ids, dropout_key).folded(len(spec.groups) + depth)
            hidden, depth_aux = model.look_ahead(params, depth, hidden, ahead.inputs, context)
            aux = _with_layer(aux, depth_aux)
            depth_loss = factor * model.head.loss(hidden, kernel, ahead.targets, ahead.loss_weights).objective
            metrics[f"learning/mtp_{depth}_loss"] = depth_loss
            objective += spec.mtp_weight / spec.mtp_depths * depth_loss

        sums = with_attention_aux(Sums(objective, loss, metrics), aux, rescaling["tokens"], spec)
        if not spec.moe:
            return sums._replace(metrics=sums.metrics | {"learning/moe_lb_loss": jnp.zeros(())})
        balance = spec.moe.balance_weight * rescaling["sequences"] * aux["moe_balance"].mean()
        load = {name: value * weight for name, value in _expert_load(aux).items()}
        return with_balance_loss(sums._replace(metrics=sums.metrics | load), aux, balance)

    def main_loss(self, params: Tree, buffers: Tree, batch: Batch, hidden: jax.Array, kernel: jax.Array) -> Sums:
        """Returns the loss of the head's input [batch, length, embed] under its matrix [embed, vocabulary]."""
        objective, cross_entropy = self.model.head.loss(hidden, kernel, batch.targets, batch.loss_weights, self.z_loss)
        return Sums(objective, cross_entropy, {})

    def adjusted(self, before: Tree, updated: Tree, counts: dict[str, jax.Array]) -> Tree:
        moe = self.model.spec.moe
        if moe and moe.biased:
            return steer_biases(self.model, before, updated, counts["expert_counts"], moe.bias_rate)
        return updated

    def _rescaling(self, batch: Batch) -> Tree:
        """Returns weight / count for the losses that are means over another count than the batch's weight.

        Such a loss is multiplied by its factor, so that dividing by the weight later leaves its own mean.
        """
        depths = range(1, self.model.spec.mtp_depths + 1)
        counts = {
            "mtp_tokens": [_shifted(batch, depth).loss_weights.sum() for depth in depths],
            "sequences": jnp.any(batch.segment_ids, axis=1).sum(),
            "tokens": jnp.count_nonzero(batch.segment_ids),
        }
        return jax.tree.map(lambda count: self.weight(batch) / jnp.where(count, count, 1), counts)


def with_attention_aux(sums: Sums, aux: Aux, per_token: jax.Array, spec: ModelSpec) -> Sums:
    """Adds the largest logits, and the indexers' loss, which `per_token` turns from a sum into a mean."""
    sums = sums._replace(max_logits=aux.get(MAX_LOGITS))
    if INDEXER_LOSS not in aux:
        return sums
    loss = per_token * aux[INDEXER_LOSS].mean()
    metrics = sums.metrics | {"learning/indexer_loss": loss}
    return sums._replace(objective=sums.objective + spec.indexer_weight * loss, metrics=metrics)


def with_balance_loss(sums: Sums, aux: Aux, balance: jax.Array) -> Sums:
    metrics = sums.metrics | {"learning/moe_lb_loss": balance}
    counts = {"expert_counts": aux["expert_counts"]}
    return sums._replace(objective=sums.objective + balance, metrics=metrics, counts=counts)


def _shifted(batch: Batch, depth: int) -> Batch:
    """Returns each position's neighbour `depth` further on, or padding where that lies past its document's end."""
    shifted = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, depth)))[:, depth:], batch)
    return jax.tree.map(lambda x: jnp.where(shifted.segment_ids == batch.segment_ids, x, 0), shifted)


def _with_layer(stacked: Aux, layer: Aux) -> Aux:
    """Appends one block's aux to the [layers, ...] of the others."""
    return stacked | {name: jnp.concatenate([stacked[name], value[None]]) for name, value in layer.items()}


def _expert_load(aux: Aux) -> dict[str, jax.Array]:
    """Returns the metrics. A load of 1 is an even share. Layers are numbered among those that have experts."""
    expert_counts = aux["expert_counts"]  # [layers, experts]
    load = expert_counts * expert_counts.shape[1] / jnp.maximum(expert_counts.sum(1, keepdims=True), 1)
    metrics = {f"learning/moe_load/expert_{index:03d}": mean for index, mean in enumerate(jnp.unstack(load.mean(0)))}
    if "moe_dropped" in aux:
        metrics["learning/moe_dropped_fraction"] = aux["moe_dropped"].sum() / jnp.maximum(expert_counts.sum(), 1)
    metrics["learning/moe_max_load"] = load.max(1)
    return metrics


def steer_biases(model: Transformer, before: Tree, updated: Tree, expert_counts: jax.Array, rate: float) -> Tree:
    """Returns `updated`, with each routing bias moved by `rate` from where it was `before`, towards an even load.

    `expert_counts` is [layers with experts, experts]: the decoder's in order, then those of multi-token prediction.
    """
    changes = rate * jnp.sign(expert_counts.mean(1, keepdims=True) - expert_counts)
    by_name = {
        place.path("MoeBlock_0", "gate/bias"): place.stacked(lambda change: change, own)
        for place, own in model.by_place(changes, lambda block: block.moe)
    }
    old = traverse_util.flatten_dict(before, sep="/")
    new = traverse_util.flatten_dict(updated, sep="/")
    for name, change in by_name.items():
        new[name] = (old[name] + change).astype(old[name].dtype)
    return traverse_util.unflatten_dict(new, sep="/")
