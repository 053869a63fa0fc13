"""Builds the optimizer, with each weight's learning rate, decay and betas from the keys and `param_groups`."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence

import optax

from MaxText import console, pytrees
from MaxText.errors import Refusal
from MaxText.model.execution import Execution
from MaxText.model.weights import Role, Tree, WeightSpec
from MaxText.pyconfig import usage
from MaxText.pyconfig.sections.optimizer import FIRST_MOMENT, SECOND_MOMENT, WEIGHT_DECAY, OptimizerKeys, ParamGroup
from MaxText.training.optimizers import Settings, Setup, optimizer_of
from MaxText.training.trainable import matching

_ROLES = typing.get_args(Role)
_NEEDS = {"weight_decay": WEIGHT_DECAY, "b1": FIRST_MOMENT, "b2": SECOND_MOMENT}  # By the field of an entry.


def build_optimizer(keys: OptimizerKeys, weights: Tree, execution: Execution) -> optax.GradientTransformation:
    """Returns the rule that `opt_type` names. `weights` is `{"params": tree}`, of each `WeightSpec` that trains."""
    optimizer = optimizer_of(keys)
    usage.report_idle_keys([keys], {need: need in optimizer.has for need in _NEEDS.values()})
    settings = {f"params/{name}": own for name, own in settings_of(keys, pytrees.flat(weights["params"])).items()}
    return optimizer.build(Setup(keys, weights, settings, execution))


def settings_of(keys: OptimizerKeys, weights: Mapping[str, WeightSpec]) -> dict[str, Settings]:
    """Returns the settings of the weights that train, by name."""
    optimizer = optimizer_of(keys)
    usual = Settings(keys.adam_weight_decay, keys.adam_b1, keys.adam_b2)
    found = {name: optimizer.settings(keys, weight) or usual for name, weight in weights.items()}
    for name in _exempt_from_decay(keys, weights) if WEIGHT_DECAY in optimizer.has else weights:
        found[name] = dataclasses.replace(found[name], decay=0.0)

    for number, entry in enumerate(keys.param_groups):
        names = [name for name in _matched(entry, weights) if found[name].group == Settings.group]
        _check(entry, keys, [found[name] for name in names])
        stated = {"decay": entry.weight_decay, "b1": entry.b1, "b2": entry.b2}
        changes: dict[str, typing.Any] = {field: value for field, value in stated.items() if value is not None}
        group = entry.match if entry.match in _ROLES else str(number)
        for name in names:
            found[name] = dataclasses.replace(found[name], group=group, rate_scale=entry.learning_rate_scale, **changes)
    return found


def _matched(entry: ParamGroup, weights: Mapping[str, WeightSpec]) -> set[str]:
    if entry.match in _ROLES:
        return {name for name, weight in weights.items() if weight.role == entry.match}
    names = matching(entry.match, list(weights), key="param_groups")
    if not names:
        raise Refusal(
            f"param_groups: {entry.match!r} matches no weight that trains. Use a role ({', '.join(_ROLES)}), or a "
            f"part of a name such as {next(iter(weights))}."
        )
    return names


def _check(entry: ParamGroup, keys: OptimizerKeys, own: list[Settings]) -> None:
    """A role that a model lacks is no fault, so that one recipe serves many shapes."""
    about = f"param_groups' entry for {entry.match!r}"
    for field, need in _NEEDS.items():
        if getattr(entry, field) is not None and need not in optimizer_of(keys).has:
            raise Refusal(f"{about} sets {field}, which opt_type={keys.opt_type} does not have. Leave it out.")
    if not own:
        console.warn_once(f"{about} has no effect: no weight that trains is left for it.")
    elif entry.b2 is not None and all(settings.b2 is None for settings in own):
        console.warn_once(f"The b2 of {about} has no effect, since its weights have no second moment.")


def check_decay_mask(keys: OptimizerKeys, names: Sequence[str]) -> None:
    """One pattern may be for weights that this model lacks, such as biases. If all are, they are misspelled."""
    if keys.adamw_mask and not any(matching(pattern, names, key="adamw_mask") for pattern in keys.adamw_mask):
        raise Refusal(
            f"adamw_mask={list(keys.adamw_mask)} matches no weight, so all would decay. "
            f"Mend it, or leave it out. One weight is named {names[0]}."
        )


def _exempt_from_decay(keys: OptimizerKeys, weights: Mapping[str, WeightSpec]) -> set[str]:
    exempt: set[str] = set()
    for pattern in keys.adamw_mask:
        names = matching(pattern, list(weights), key="adamw_mask")
        if not names:
            example = next(iter(weights))
            console.warn_once(f"adamw_mask's {pattern!r} has no effect: it matches no weight. One is named {example}.")
        exempt |= names
    return exempt
