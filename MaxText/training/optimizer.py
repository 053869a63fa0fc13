"""The update rule. It works at rate 1; the step multiplies by the schedule, which so follows the run's own step."""

import optax

from MaxText.pyconfig.sections.optimizer import OptimizerKeys


def build_optimizer(keys: OptimizerKeys) -> optax.GradientTransformation:
    return optax.adamw(
        1.0, keys.adam_b1, keys.adam_b2, keys.adam_eps, keys.adam_eps_root, weight_decay=keys.adam_weight_decay
    )
