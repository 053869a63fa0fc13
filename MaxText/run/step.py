"""Turns the keys, and the user's extensions, into the train step: its objective and its optimizer."""

import os

import optax

from MaxText import console
from MaxText.data.batch import BatchPlan
from MaxText.errors import Refusal
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config
from MaxText.run import extensions
from MaxText.run.config import config_for_teacher
from MaxText.run.execution import build_model
from MaxText.training import user_optimizer
from MaxText.training.guards import Guard
from MaxText.training.objective import NextToken, Objective
from MaxText.training.optimizer import build_optimizer
from MaxText.training.preference import Preference
from MaxText.training.schedule import Rewarmup, learning_rate_schedule
from MaxText.training.step import TrainStep
from MaxText.training.trainable import Freeze
from MaxText.training.user_objective import Teacher, UserLoss


def build_train_step(config: Config, model: Transformer, plan: BatchPlan, steps: int) -> TrainStep:
    """Returns the step of a run that has this many steps in all."""
    freeze = Freeze.all_but(config.optimizer.trainable_parameters_mask, model.weights)
    objective = _objective(config, model)
    optimizer, schedule = _optimizer(config, freeze.trainable(model.weights), steps)
    ramps = [(entry.start_step, entry.rewarmup_steps) for entry in config.phases.phases if entry.rewarmup_steps]
    return TrainStep(
        model=model,
        objective=objective,
        optimizer=optimizer,
        schedule=schedule,
        guard=Guard(config.guards),
        freeze=freeze,
        teachers=objective.teachers if isinstance(objective, UserLoss) else {},
        accumulation=plan.accumulation,
        clip=config.optimizer.gradient_clipping_threshold,
        grad_dtype=config.optimizer.grad_dtype,
        dropout_seed=config.run.init_weights_seed if config.run.enable_dropout else None,
        rewarmup=Rewarmup(config.optimizer.rewarmup_steps, ramps),
        ema_decay=config.optimizer.ema_decay,
    )


def _objective(config: Config, model: Transformer) -> Objective:
    z_loss = config.optimizer.z_loss_multiplier
    if users := extensions.objective(config):
        teachers = {name: _teacher(config, os.fspath(path), model) for name, path in users.teachers.items()}
        return UserLoss(model, z_loss, loss=users.loss, teachers=teachers)
    if config.preference.use_dpo:
        return Preference(model, beta=config.preference.dpo_beta, smoothing=config.preference.dpo_label_smoothing)
    return NextToken(model, z_loss)


def _teacher(config: Config, path: str, student: Transformer) -> Teacher:
    devices = list(student.execution.layout.mesh.devices.flat)
    model = build_model(config_for_teacher(config, path), devices, packed=student.execution.packed)
    if model.spec.vocab_size < student.spec.vocab_size:
        raise Refusal(
            f"The teacher {path} knows {model.spec.vocab_size} token ids, but vocab_size={student.spec.vocab_size}. "
            "Train with the teacher's tokenizer and vocab_size."
        )
    return Teacher(model, path)


def _optimizer(config: Config, weights: Tree, steps: int) -> tuple[optax.GradientTransformation, optax.Schedule | None]:
    """Returns the optimizer of these weights, and the schedule that multiplies its updates, if any does."""
    schedule = learning_rate_schedule(config.optimizer, steps)
    if users := extensions.optimizer(config, schedule):
        return user_optimizer.adapt(users), None
    if config.optimizer.opt_type == "sgd":
        for key in sorted(key for key in config.changed() if key.startswith(("adam", "mu_"))):
            console.warn_once(f"{key} has no effect under opt_type=sgd.")
    return build_optimizer(config.optimizer, {"params": weights}), schedule
