"""Turns the keys, and the user's extensions, into the train step: its objective and its optimizer."""

import os
from collections.abc import Mapping

import optax

from MaxText import console, pytrees
from MaxText.data.batch import BatchPlan
from MaxText.errors import Refusal
from MaxText.interop import hf_config, hf_links
from MaxText.model.build import build_model
from MaxText.model.lora import Adapters, is_adapter
from MaxText.model.mixers.attention import indexer
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config
from MaxText.store.implied_keys import config_for_teacher
from MaxText.training import extensions
from MaxText.training.distillation import Distillation
from MaxText.training.groups import build_optimizer, settings_of
from MaxText.training.guards import Guard
from MaxText.training.objective import NextToken, StepObjective
from MaxText.training.optimizers import Settings
from MaxText.training.optimizers.qk_clip import QkClip
from MaxText.training.preference import Preference
from MaxText.training.schedule import Rewarmup, Size, learning_rate_schedule, rate_factor, schedule_length
from MaxText.training.state import UNSAVED_TEACHER
from MaxText.training.step import TrainStep
from MaxText.training.trainable import Freeze
from MaxText.training.units import Units
from MaxText.training.user_objective import Teacher, UserLoss

_FASTEST_HEAD = 5  # Times the rate.


def model_to_train(config: Config, base: Transformer) -> Transformer:
    """Returns the model with its adapters, and with its frozen weights in their own type."""
    model = base.with_adapters(Adapters.from_keys(config.flat("lora")))
    weights = pytrees.flat(model.weights)
    dtypes = dict.fromkeys(filter(is_adapter, weights), "float32")
    if model.adapters and not dtypes:
        matrices = ", ".join(name for name, weight in weights.items() if weight.is_layer_matrix)
        raise Refusal(f"lora_module_path={config.lora.lora_module_path} matches none of the matrices: {matrices}.")
    if dtype := config.optimizer.frozen_weight_dtype:
        frozen = _freeze(config, model).names
        if not frozen:
            raise Refusal("frozen_weight_dtype is set, but nothing is frozen. Add enable_lora=true, or leave it out.")
        # Norms and routers are small, and rounding them costs the most.
        dtypes |= {name: dtype for name in frozen if weights[name].role in ("matrix", "embedding", "head")}
    return Transformer(model.spec, model.execution, model.adapters, dtypes) if dtypes else model


def build_train_step(config: Config, model: Transformer, plan: BatchPlan, steps: int) -> TrainStep:
    """Returns the step of a run that has this many steps in all."""
    if config.optimizer.padding_idx >= model.spec.vocab_size:
        raise Refusal(f"padding_idx={config.optimizer.padding_idx} is no token of vocab_size={model.spec.vocab_size}.")
    freeze = _freeze(config, model)
    objective = _objective(config, model, freeze)
    trainable = freeze.trainable(model.weights)
    at_this_size = config.optimizer.model_copy(update={"learning_rate": peak_rate(config, model, plan, steps)})
    optimizer, schedule = _optimizer(config, model, trainable, learning_rate_schedule(at_this_size, steps))
    has_groups = config.optimizer.param_groups and schedule  # A user's optimizer has neither.
    grouped = settings_of(config.optimizer, pytrees.flat(trainable)) if has_groups else {}
    _warn_of_fast_tied_head(config, grouped)
    ramps = [(entry.start_step, entry.rewarmup_steps) for entry in config.phases.phases if entry.rewarmup_steps]
    return TrainStep(
        model=model,
        objective=objective,
        optimizer=optimizer,
        schedule=schedule,
        guard=Guard(config.guards),
        freeze=freeze,
        teachers=_teachers_of(objective),
        accumulation=plan.accumulation,
        clip=config.optimizer.gradient_clipping_threshold,
        grad_dtype=config.optimizer.grad_dtype,
        dropout_seed=config.run.init_weights_seed if config.run.enable_dropout else None,
        rewarmup=Rewarmup(config.optimizer.rewarmup_steps, ramps),
        qk_clip=_qk_clip(config, model, freeze),
        ema_decay=config.optimizer.ema_decay,
        units=_units(config, model),
        groups={name: settings.group for name, settings in grouped.items()},
    )


def peak_rate(config: Config, model: Transformer, plan: BatchPlan, steps: int) -> float:
    """Returns `learning_rate`, as the `lr_reference_*` keys carry it to this size."""
    keys = config.optimizer
    if keys.lr_reference_batch_tokens and config.planning.auto_config_reference_batch:
        raise Refusal(
            "lr_reference_batch_tokens and auto_config_reference_batch both scale the learning rate. Set one to 0."
        )
    size = Size(model.spec.embed, len(model.spec.blocks), plan.tokens, schedule_length(keys, steps))
    return keys.learning_rate * rate_factor(keys, size)


def _freeze(config: Config, model: Transformer) -> Freeze:
    freeze = Freeze.all_but(config.optimizer.trainable_parameters_mask, model.weights)
    names = pytrees.flat(model.weights).keys()
    others = {name for name in names if indexer.IN_NAMES not in name}
    if others != names and not config.model.indexer_loss_scaling_factor:
        console.say_once("note: the indexer is frozen. indexer_loss_scaling_factor=1 lets it follow the model.")
    elif others != names and not config.model.indexer_sparse_training:
        console.say_once("note: indexer_sparse_training=false is the dense warm-up, in which only the indexer trains.")
        freeze = Freeze(freeze.names | others)
    if freeze.names >= names:
        raise Refusal("No weight is left to train. Widen lora_module_path or trainable_parameters_mask.")
    return freeze


def _qk_clip(config: Config, model: Transformer, freeze: Freeze) -> QkClip | None:
    if not config.optimizer.use_qk_clip:
        return None
    clip = QkClip(model, config.optimizer.qk_clip_threshold)
    clip.check(freeze.names)
    return clip


def _warn_of_fast_tied_head(config: Config, grouped: Mapping[str, Settings]) -> None:
    """An embedding can take a far higher rate than a head, unless the logits are scaled down."""
    embedding = grouped.get("token_embedder/embedding")
    is_bare_head = config.model.logits_via_embedding and not config.model.normalize_embedding_logits
    if is_bare_head and embedding and embedding.rate_scale > _FASTEST_HEAD:
        console.warn_once(
            f"param_groups gives the embedding {embedding.rate_scale:g} times the learning rate, but it is also the "
            "output head, which is unlikely to bear that. "
            "Set logits_via_embedding=false, or lower that entry's learning_rate_scale."
        )


def _units(config: Config, model: Transformer) -> Units:
    if not config.optimizer.hf_weight_units:
        return Units()
    try:
        theirs = hf_config.read(hf_config.write(config.flat(), model.spec))
    except Refusal as refusal:
        raise Refusal(f"{refusal}\nOr set hf_weight_units=false, which needs no such model.") from None
    return Units(*hf_links.gains_and_offsets(model, theirs))


def _objective(config: Config, model: Transformer, freeze: Freeze) -> StepObjective:
    z_loss = config.optimizer.z_loss_multiplier
    if config.distillation.distill_teacher_path:
        _check_distillation(config, model)
        return Distillation.of(config, model)
    if users := extensions.objective(config):
        teachers = {name: _teacher(config, os.fspath(path), model) for name, path in users.teachers.items()}
        return UserLoss(model, z_loss, loss=users.loss, teachers=teachers)
    if config.preference.use_dpo:
        keys = config.preference
        shared = freeze if model.adapters else Freeze()
        return Preference(model, beta=keys.dpo_beta, smoothing=keys.dpo_label_smoothing, shared=shared)
    return NextToken(model, z_loss)


def _check_distillation(config: Config, model: Transformer) -> None:
    if "objective" in config.extensions.replacements:
        raise Refusal("distill_teacher_path and your own objective both define the loss. Keep one.")
    if config.distillation.distill_top_k > model.spec.vocab_size:
        raise Refusal(f"distill_top_k is more than vocab_size={model.spec.vocab_size}. Lower it.")


def _teachers_of(objective: StepObjective) -> Mapping[str, Teacher]:
    if isinstance(objective, Distillation) and objective.teacher:
        return {UNSAVED_TEACHER: objective.teacher}
    return objective.teachers if isinstance(objective, UserLoss) else {}


def _teacher(config: Config, path: str, student: Transformer) -> Teacher:
    devices = list(student.execution.layout.mesh.devices.flat)
    execution = student.execution
    # The race has checked the student's kernels at the teacher's shapes too.
    kernels = {"attention": execution.attention.keys.attention, "grouped_matmul": execution.experts.grouped_matmul}
    model = build_model(config_for_teacher(config, path).replace(**kernels), devices, packed=execution.packed)
    if model.spec.vocab_size < student.spec.vocab_size:
        raise Refusal(
            f"The teacher {path} knows {model.spec.vocab_size} token ids, but vocab_size={student.spec.vocab_size}. "
            "Train with the teacher's tokenizer and vocab_size."
        )
    return Teacher(model, path)


def _optimizer(
    config: Config, model: Transformer, weights: Tree, schedule: optax.Schedule
) -> tuple[optax.GradientTransformation, optax.Schedule | None]:
    """Returns the optimizer of these weights, and the schedule that multiplies its updates, if any does."""
    if users := extensions.optimizer(config, schedule):
        return extensions.fitted_to_state(users), None
    return build_optimizer(config.optimizer, {"params": weights}, model.execution), schedule
