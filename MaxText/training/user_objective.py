"""A user's loss in place of cross-entropy. `MaxText.api` exports `Objective` and `Output`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from MaxText.data.batch import Batch
from MaxText.errors import Refusal
from MaxText.model.execution import Context
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config
from MaxText.store.weights import initial_params, load_params
from MaxText.training.objective import NextToken, Sums

# Takes the model's `Output`, the `Batch`, and each teacher's `Output` by keyword. Returns each token's loss
# [batch, length], or that and a dict of further such arrays to log.
LossFunction = Callable[..., jax.Array | tuple[jax.Array, Mapping[str, jax.Array]]]

_TAKEN_METRICS = {
    "loss",
    "avg_loss",
    "total_loss",
    "total_weights",
    "grad_norm",
    "raw_grad_norm",
    "param_norm",
    "current_learning_rate",
    "skipped",
    "loss_scale",
    "moe_lb_loss",
    "indexer_loss",
    "max_logits",
}


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss function with the frozen models that it compares against.

    Attributes:
        loss: `loss(output, batch, **teachers)`, which returns each token's loss.
        teachers: By the keyword under which `loss` gets its `Output`, a run, a checkpoint or a Hugging Face model.
    """

    loss: LossFunction
    teachers: Mapping[str, str | os.PathLike[str]] = dataclasses.field(default_factory=dict)


class Output:
    """What a model has computed on a batch. Only what the loss reads is computed.

    Attributes:
        params: The model's weights, as a tree of dicts in the layout of a checkpoint.
        hidden: The head's input, [batch, length, embed].
    """

    def __init__(self, model: Transformer, params: Tree, hidden: jax.Array, targets: jax.Array) -> None:
        self.params = params
        self.hidden = hidden
        self._model = model
        self._targets = targets

    @functools.cached_property
    def logits(self) -> jax.Array:
        """float32 [batch, length, vocabulary]."""
        logits = self._model.head.logits(self.hidden, self._model.head_kernel(self.params))
        axes = ("activation_embed_and_logits_batch", "activation_length", "activation_vocab")
        return self._model.execution.layout.constrain(logits, axes)

    @functools.cached_property
    def cross_entropy(self) -> jax.Array:
        """The usual loss of each token, [batch, length]."""
        is_target = self._targets[..., None] == jnp.arange(self.logits.shape[-1])
        return jax.nn.logsumexp(self.logits, axis=-1) - jnp.where(is_target, self.logits, 0).sum(-1)


class Teacher(NamedTuple):
    """A frozen model on the run's mesh, and where its weights come from."""

    model: Transformer
    path: str
    # Its own keys, which name it as `load_parameters_path`. Only a distillation's teacher has them.
    keys: Config | None = None

    def load(self, config: Config) -> Tree:
        """Reads its weights onto the devices."""
        if self.keys:
            return initial_params(self.keys, self.model, label="teacher")
        return load_params(config, self.path, self.model, label="teacher")


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserLoss(NextToken):
    """`NextToken` with the user's function as its main loss. The teachers' weights are in `buffers["teachers"]`."""

    loss: LossFunction
    teachers: Mapping[str, Teacher]

    def main_loss(self, params: Tree, buffers: Tree, batch: Batch, hidden: jax.Array, kernel: jax.Array) -> Sums:
        output = Output(self.model, params, hidden, batch.targets)
        teachers = {name: _teach(own.model, buffers["teachers"][name], batch) for name, own in self.teachers.items()}
        result = self.loss(output, batch, **teachers)
        token_losses, token_metrics = result if isinstance(result, tuple) else (result, {})
        if taken := sorted(_TAKEN_METRICS & token_metrics.keys()):
            raise Refusal(f"The objective logs {taken[0]}, which is one of maxloom's own metrics. Rename it.")
        loss = _weighted_sum("its loss", token_losses, batch)
        metrics = {f"learning/{name}": _weighted_sum(name, values, batch) for name, values in token_metrics.items()}
        if not self.z_loss:
            return Sums(loss, loss, metrics)
        z_losses = self.z_loss * jnp.square(jax.nn.logsumexp(output.logits, axis=-1))
        return Sums(loss + _weighted_sum("the z-loss", z_losses, batch), loss, metrics)


def _teach(model: Transformer, params: Tree, batch: Batch) -> Output:
    hidden, _ = model.hidden(params, batch.inputs, Context(batch.positions, batch.segment_ids))
    return Output(model, params, hidden, batch.targets)


def _weighted_sum(name: str, values: jax.Array, batch: Batch) -> jax.Array:
    weights = batch.loss_weights
    shape = getattr(values, "shape", None)
    if shape != weights.shape:
        found = type(values).__name__ if shape is None else f"an array of shape {list(shape)}"
        raise Refusal(
            f"The objective gives {found} for {name}. Return one value for each token, {list(weights.shape)}: "
            "maxloom takes the mean, so that padding, accumulation and evaluation come out right."
        )
    return jnp.sum(jnp.where(weights != 0, values.astype(jnp.float32), 0) * weights)
