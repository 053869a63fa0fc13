"""Gives each weight its rate, decay and betas, from the optimizer's keys and from `param_groups`."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence

from MaxText import console
from MaxText.errors import Refusal
from MaxText.model.weights import Role, WeightSpec
from MaxText.pyconfig.sections.optimizer import OptimizerKeys, ParamGroup
from MaxText.training.trainable import matching

OTHERS = "others"  # The group of the weights that no entry matches.
_ROLES = typing.get_args(Role)


@dataclasses.dataclass(frozen=True)
class Settings:
    """How one weight is updated."""

    group: str  # Its role, or else the number of its entry.
    has_muon: bool
    rate_scale: float
    decay: float
    b1: float  # Under Muon, the decay of the momentum.
    b2: float


def settings_of(keys: OptimizerKeys, weights: Mapping[str, WeightSpec]) -> dict[str, Settings]:
    """Returns the settings of the weights that train, by name."""
    exempt = _exempt_from_decay(keys, weights)
    found = {}
    for name, weight in weights.items():
        is_reached = weight.role == "matrix" and weight.input_axes and (weight.layers or keys.muon_include_mtp)
        has_muon = keys.opt_type == "muon" and bool(is_reached)
        decay = keys.muon_weight_decay if has_muon and keys.muon_weight_decay is not None else keys.adam_weight_decay
        b1 = keys.muon_beta if has_muon else keys.adam_b1
        found[name] = Settings(OTHERS, has_muon, 1.0, 0.0 if name in exempt else decay, b1, keys.adam_b2)

    for number, entry in enumerate(keys.param_groups):
        names = [name for name in _matched(entry, weights) if found[name].group == OTHERS]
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
    if keys.opt_type == "sgd" and (entry.weight_decay, entry.b1, entry.b2) != (None, None, None):
        raise Refusal(f"{about} sets a decay or a beta, and opt_type=sgd has neither. Leave them out.")
    if not own:
        console.warn_once(f"{about} has no effect: no weight that trains is left for it.")
    elif entry.b2 is not None and all(settings.has_muon for settings in own):
        console.warn_once(f"The b2 of {about} has no effect, since Muon has no second moment.")


def check_decay_mask(keys: OptimizerKeys, names: Sequence[str]) -> None:
    """One pattern may be for weights that this model lacks, such as biases. If all are, they are misspelled."""
    if keys.adamw_mask and not any(matching(pattern, names, key="adamw_mask") for pattern in keys.adamw_mask):
        raise Refusal(
            f"adamw_mask={list(keys.adamw_mask)} matches no weight, so all would decay. "
            f"Mend it, or leave it out. One weight is named {names[0]}."
        )


def _exempt_from_decay(keys: OptimizerKeys, weights: Mapping[str, WeightSpec]) -> set[str]:
    exempt: set[str] = set()
    for pattern in keys.adamw_mask if keys.opt_type != "sgd" else ():
        names = matching(pattern, list(weights), key="adamw_mask")
        if not names:
            example = next(iter(weights))
            console.warn_once(f"adamw_mask's {pattern!r} has no effect: it matches no weight. One is named {example}.")
        exempt |= names
    return exempt
