"""Distillation: cross-entropy mixed with the divergence from a teacher's predictions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.data.batch import Batch, TaughtBatch
from MaxText.kernels.soft_targets import SoftTargets, Taught, TopK
from MaxText.model.build import build_on_layout
from MaxText.model.execution import Context
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config
from MaxText.store.teacher import teacher_config
from MaxText.training.objective import NextToken, Sums
from MaxText.training.state import UNSAVED_TEACHER
from MaxText.training.user_objective import Teacher

_IN_TRAINING = "in_training"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distillation(NextToken):
    """`NextToken` with soft targets: from a teacher among the buffers, or else from each `TaughtBatch`.

    Evaluation is that of `NextToken`, and runs no teacher.
    """

    alpha: float
    temperature: float
    teacher: Teacher | None
    top_k: int  # Of a `TaughtBatch`. 0: the batches are plain.

    @classmethod
    def of(cls, config: Config, student: Transformer) -> "Distillation":
        keys = config.distillation
        return cls(
            student,
            config.optimizer.z_loss_multiplier,
            alpha=keys.distill_alpha,
            temperature=keys.distill_temperature,
            teacher=None if keys.distill_top_k else build_teacher(config, student),
            top_k=keys.distill_top_k if keys.distill_alpha else 0,
        )

    def buffers_for(self, buffers: Tree, batch: Any) -> Tree:
        return super().buffers_for(buffers, plain(batch)) | {_IN_TRAINING: True}

    def __call__(self, params: Tree, buffers: Tree, batch: Any, dropout_key: jax.Array | None) -> Sums:
        if isinstance(batch, TaughtBatch):
            shape = (*batch.inputs.shape, self.top_k)
            buffers = buffers | {
                "top_k": TopK(batch.top_ids.reshape(shape), batch.top_log_probs.reshape(shape), batch.rest)
            }
        return super().__call__(params, buffers, plain(batch), dropout_key)

    def main_loss(self, params: Tree, buffers: Tree, batch: Batch, hidden: jax.Array, kernel: jax.Array) -> Sums:
        if _IN_TRAINING not in buffers:
            return super().main_loss(params, buffers, batch, hidden, kernel)
        if not self.alpha:
            sums = super().main_loss(params, buffers, batch, hidden, kernel)
            return sums._replace(metrics={"learning/hard_loss": sums.loss})

        soft = SoftTargets(self.alpha, self.temperature)
        if self.teacher:
            model = self.teacher.model
            weights = buffers["teachers"][UNSAVED_TEACHER]
            teachers_hidden, _ = model.hidden(weights, batch.inputs, Context(batch.positions, batch.segment_ids))
            taught = Taught(teachers_hidden, kernel_of_width(model, weights, kernel.shape[1]))
            soft = SoftTargets(self.alpha, self.temperature, model.head.padded_logits, model.spec.vocab_size)
        else:
            taught = Taught(buffers["top_k"])
        head = self.model.head
        objective, hard, kl = head.loss_with_teacher(
            hidden, kernel, batch.targets, batch.loss_weights, self.z_loss, soft, taught
        )
        return Sums(objective, hard, {"learning/hard_loss": hard, "learning/distill_kl": kl})


def build_teacher(config: Config, student: Transformer) -> Teacher:
    """Returns the teacher of `distill_teacher_path`, on the student's mesh and with its kernels."""
    execution = student.execution
    kernels = {"attention": execution.attention.keys.attention, "grouped_matmul": execution.experts.grouped_matmul}
    keys = teacher_config(config).replace(**kernels)
    model = build_on_layout(keys, execution.layout, packed=execution.packed)
    return Teacher(model, config.distillation.distill_teacher_path, keys)


def kernel_of_width(teacher: Transformer, weights: Tree, width: int) -> jax.Array:
    """Returns the teacher's head with as many columns as the student's. One tokenizer may be padded in several ways."""
    kernel = teacher.head_kernel(weights)[:, :width]
    return jnp.pad(kernel, ((0, 0), (0, width - kernel.shape[1])))


def plain(batch: Batch | TaughtBatch) -> Batch:
    return Batch(*batch[: len(Batch._fields)])
