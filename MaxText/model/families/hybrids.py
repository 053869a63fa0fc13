"""What the Hugging Face configs of hybrids share: the list of each layer's type, and the fields of Mamba-2."""

import math
from collections.abc import Sequence
from typing import Any

from MaxText.model.families import hf
from MaxText.model.families.files import Pieces
from MaxText.model.mixers.attention import FULL
from MaxText.model.mixers.recurrent import LINEAR
from MaxText.model.pattern import shortest_period
from MaxText.model.spec import ModelSpec
from MaxText.pyconfig.sections import model as section

QKV_CONVOLUTIONS = Pieces(".conv1d.weight", tuple(f".{letter}_conv1d.weight" for letter in "qkv"))
_OLDER_TYPES = {"mamba": LINEAR, "attention": FULL}
_NO_LIMIT = {"__float__": "Infinity"}  # JSON has no such number.


def stated_types(fields: hf.Fields, field: str) -> list[str]:
    """Returns a list of layer types under today's names. It is empty if the config has none."""
    types = fields.get(field) or []
    hf.require(isinstance(types, list) and all(isinstance(each, str) for each in types), fields, field)
    return [_OLDER_TYPES.get(each, each) for each in types]


def with_layer_types(
    fields: hf.Fields, keys: hf.Keys, mixer: str, usually_full: Sequence[int], layer_type: str = LINEAR
) -> hf.Keys:
    """Adds the pattern of attention and one other mixer. Without `layer_types`, attention is in `usually_full`."""
    fields = {**fields, "layer_types": stated_types(fields, "layer_types")}
    pattern = hf.layer_pattern(fields, keys, layer_type, usually_full)
    return with_mixers(keys, ["attention" if each == FULL else mixer for each in pattern], mixer)


def with_mixers(keys: hf.Keys, mixers: list[str], other: str) -> hf.Keys:
    """Adds `token_mixers`, and drops the keys of attention or of the `other` mixer if no layer has that."""
    absent = [section.with_mixer(name) for name in ("attention", other) if name not in mixers]
    described = section.ModelKeys.model_fields.items()
    idle = {key for key, field in described if any(mark in absent for mark in field.metadata)}
    if "attention" not in mixers:
        keys = hf.without(keys, "partial_rotary_factor") | {"use_rope": False}
    kept = {key: value for key, value in keys.items() if key not in idle}
    return kept | {"token_mixers": mixers[: shortest_period(mixers)]}


def write_layer_types(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    return fields | {"layer_types": hf.layer_types(spec, LINEAR)}


def read_time_step_limit(fields: hf.Fields) -> hf.Keys:
    """Returns the key for the bounds of Mamba-2's time step."""
    stated = fields.get("time_step_limit") or [0, _NO_LIMIT]
    hf.require(isinstance(stated, list | tuple) and len(stated) == 2, fields, "time_step_limit")
    least, most = (math.inf if bound == _NO_LIMIT else bound for bound in stated)
    are_numbers = isinstance(least, int | float) and isinstance(most, int | float)
    hf.require(are_numbers and least <= most, fields, "time_step_limit")
    if most < 1e30:
        return {"mamba_time_step_limit": [max(least, 0), most]}
    return {"mamba_time_step_limit": [least] if least > 0 else []}


def write_time_step_limit(spec: ModelSpec) -> dict[str, Any]:
    layers = spec.mixers_by_name.get("mamba2")
    stated = [float(bound) for bound in layers[0].settings(layers)["mamba_time_step_limit"]] if layers else []
    return {"time_step_limit": stated + [0.0, math.inf][len(stated) :]}


def without_infinity(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a config whose time step limit is valid JSON."""
    if not fields.get("time_step_limit"):
        return fields
    return fields | {"time_step_limit": [_NO_LIMIT if each == math.inf else each for each in fields["time_step_limit"]]}
