"""Direct preference optimization. A row is a pair: the chosen sequence, then the rejected one."""

import dataclasses

import jax
import jax.numpy as jnp

from MaxText.data.batch import Batch
from MaxText.model.execution import Aux, Context
from MaxText.model.weights import Tree
from MaxText.training.objective import NextToken, Sums


def pair_losses(margins: jax.Array, smoothing: float) -> jax.Array:
    """A margin is beta times how much more than the reference the policy prefers the chosen answer."""
    return -(1 - smoothing) * jax.nn.log_sigmoid(margins) - smoothing * jax.nn.log_sigmoid(-margins)


@dataclasses.dataclass(frozen=True)
class Preference(NextToken):
    beta: float = 0.1
    smoothing: float = 0.0

    def initial_buffers(self, params: Tree) -> Tree:
        return {"reference": params}

    def buffers_for(self, buffers: Tree, batch: Batch) -> Tree:
        return buffers

    def weight(self, batch: Batch) -> jax.Array:
        return jnp.any(batch.loss_weights, axis=1).sum().astype(jnp.float32)

    def __call__(self, params: Tree, buffers: Tree, batch: Batch, dropout_key: jax.Array | None) -> Sums:
        model, real = self.model, jnp.any(batch.loss_weights, axis=1)
        rows = jax.tree.map(lambda x: x.reshape(2 * len(x), -1), batch)

        def read(params: Tree, key: jax.Array | None) -> tuple[jax.Array, Aux, jax.Array]:
            hidden, aux = model.hidden(params, rows.inputs, Context(rows.positions, rows.segment_ids, key))
            losses = model.head.token_losses(hidden, model.head_kernel(params), rows.targets)
            return hidden, aux, -(losses * rows.loss_weights).sum(1)

        hidden, aux, likelihoods = read(params, dropout_key)
        reference = read(jax.lax.stop_gradient(buffers["reference"]), None)[2]

        def total(likelihoods: jax.Array) -> tuple[jax.Array, jax.Array]:
            chosen, rejected = (self.beta * (likelihoods - reference)).reshape(-1, 2).T
            return jnp.sum(pair_losses(chosen - rejected, self.smoothing) * real), chosen - rejected

        # The fused head differentiates only a weighted sum, so it gets each sequence's derivative as the weight.
        (loss, margins), slopes = jax.value_and_grad(total, has_aux=True)(likelihoods)
        weights = -slopes[:, None] * rows.loss_weights
        carrier = model.head.loss(hidden, model.head_kernel(params), rows.targets, weights).objective
        objective = loss + (carrier - jax.lax.stop_gradient(carrier))
        metrics = {name: value * real.sum() for name, value in aux.items() if name.startswith("activ_")}
        metrics["learning/dpo_reward_accuracy"] = jnp.sum((margins > 0) * real).astype(jnp.float32)
        if not (moe := model.spec.blocks[-1].moe):
            return Sums(objective, loss, metrics)
        balance = moe.balance_weight * aux["moe_balance"].mean() / 2
        counts = {"moe_visits": aux["moe_visits"]}
        return Sums(objective + balance, loss, metrics | {"learning/moe_lb_loss": balance}, counts)
