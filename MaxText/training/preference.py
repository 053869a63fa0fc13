"""Direct preference optimization (DPO)."""

import dataclasses

import jax
import jax.numpy as jnp

from MaxText.data.batch import Batch
from MaxText.model.execution import Aux, Context, is_mean
from MaxText.model.weights import Tree
from MaxText.training.objective import NextToken, Sums, with_attention_aux, with_balance_loss
from MaxText.training.trainable import Freeze


def pair_losses(margins: jax.Array, smoothing: float) -> jax.Array:
    """Returns each pair's loss. A margin is beta times how much more than the reference the policy prefers `chosen`."""
    return -(1 - smoothing) * jax.nn.log_sigmoid(margins) - smoothing * jax.nn.log_sigmoid(-margins)


@dataclasses.dataclass(frozen=True)
class Preference(NextToken):
    """The DPO loss, as a mean over pairs. The reference model is the run's first weights, kept as a buffer.

    A batch is [pairs, 2 * length]: the chosen sequence, then the rejected one.
    """

    beta: float = 0.1
    smoothing: float = 0.0
    shared: Freeze = Freeze()  # The weights that the reference shares with the policy, and so needs no copy of.

    def initial_buffers(self, params: Tree) -> Tree:
        return {"reference": self.shared.trainable(params)}

    def weight(self, batch: Batch) -> jax.Array:
        return _is_pair(batch).sum().astype(jnp.float32)

    def __call__(self, params: Tree, buffers: Tree, batch: Batch, dropout_key: jax.Array | None) -> Sums:
        model = self.model
        is_pair = _is_pair(batch)
        sequences = jax.tree.map(lambda x: x.reshape(2 * len(x), -1), batch)
        hidden, aux, log_probs = self._forward(params, sequences, dropout_key)
        reference = self.shared.merge(buffers["reference"], params)
        _, _, reference_log_probs = self._forward(jax.lax.stop_gradient(reference), sequences, None)

        def total_loss(log_probs: jax.Array) -> tuple[jax.Array, jax.Array]:
            rewards = (self.beta * (log_probs - reference_log_probs)).reshape(-1, 2)
            return jnp.sum(pair_losses(rewards[:, 0] - rewards[:, 1], self.smoothing) * is_pair), rewards

        # The fused head differentiates only a weighted sum of cross-entropies. By the chain rule, that sum has the
        # gradient of our loss if a token's weight is -d(loss)/d(log-probability of its sequence).
        (loss, rewards), slopes = jax.value_and_grad(total_loss, has_aux=True)(log_probs)
        token_weights = -slopes[:, None] * sequences.loss_weights
        surrogate = model.head.loss(hidden, model.head_kernel(params), sequences.targets, token_weights).objective
        # The value of the loss, with the gradient of the surrogate.
        objective = loss + (surrogate - jax.lax.stop_gradient(surrogate))

        chosen, rejected = rewards.T * is_pair
        metrics = {name: value * is_pair.sum() for name, value in aux.items() if is_mean(name)}
        metrics["learning/dpo_reward_accuracy"] = jnp.sum(chosen > rejected).astype(jnp.float32)
        metrics["learning/dpo_reward_chosen"] = chosen.sum()
        metrics["learning/dpo_reward_rejected"] = rejected.sum()
        metrics["learning/dpo_reward_margin"] = (chosen - rejected).sum()
        rescaling = buffers.get("rescaling") or self._rescaling(batch)
        sums = with_attention_aux(Sums(objective, loss, metrics), aux, rescaling["tokens"], model.spec)
        if not model.spec.moe:
            return sums
        balance = model.spec.moe.balance_weight * aux["moe_balance"].mean() / 2  # A pair has two sequences.
        return with_balance_loss(sums, aux, balance)

    def _forward(
        self, params: Tree, sequences: Batch, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Aux, jax.Array]:
        """Returns the head's input, the aux, and each answer's log-probability [sequences], which has no gradient."""
        model = self.model
        context = Context(sequences.positions, sequences.segment_ids, dropout_key)
        hidden, aux = model.hidden(params, sequences.inputs, context)
        losses = model.head.token_losses(hidden, model.head_kernel(params), sequences.targets, sequences.loss_weights)
        return hidden, aux, -losses.sum(1)


def _is_pair(batch: Batch) -> jax.Array:
    """Returns [pairs]: false for padding."""
    return jnp.any(batch.loss_weights, axis=1)
