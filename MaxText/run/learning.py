"""Chooses the objective and the update rule."""

from MaxText import console
from MaxText.data.batch import BatchPlan
from MaxText.model.transformer import Transformer
from MaxText.pyconfig import Config
from MaxText.training.guards import Guard
from MaxText.training.objective import NextToken
from MaxText.training.optimizer import build_optimizer
from MaxText.training.preference import Preference
from MaxText.training.schedule import learning_rate_schedule
from MaxText.training.step import Stepper


def build_stepper(config: Config, model: Transformer, plan: BatchPlan, steps: int) -> Stepper:
    if config.optimizer.opt_type == "sgd":
        for key in sorted(key for key in config.changed() if key.startswith(("adam", "mu_"))):
            console.warn_once(f"{key} has no effect under opt_type=sgd.")
    keys, objective = config.preference, NextToken(model, config.optimizer.z_loss_multiplier)
    if keys.use_dpo:
        objective = Preference(model, beta=keys.dpo_beta, smoothing=keys.dpo_label_smoothing)
    return Stepper(
        model=model,
        objective=objective,
        optimizer=build_optimizer(config.optimizer, {"params": model.weights}),
        schedule=learning_rate_schedule(config.optimizer, steps),
        guard=Guard(config.guards),
        accumulation=plan.accumulation,
        clip=config.optimizer.gradient_clipping_threshold,
        dropout_seed=config.run.init_weights_seed if config.run.enable_dropout else None,
    )
