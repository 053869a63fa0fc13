"""The rotary settings of a Hugging Face config, in the spellings of `transformers` 4 and 5."""

import math
from collections.abc import Mapping
from typing import Any

from MaxText.convert.hf_architectures import Architecture
from MaxText.errors import Refusal
from MaxText.model.rope import yarn_amplitude

ORIGINAL = "original_max_position_embeddings"
# Every field of a config.json that has a say in the rotary positions.
FIELDS = {
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "rotary_emb_base",
    "rotary_pct",
    "partial_rotary_factor",
    ORIGINAL,
}
# For each rope_type of theirs: its fields, and our key for each.
_SCALINGS = {
    "default": {},
    "linear": {"factor": "rope_linear_scaling_factor"},
    "llama3": {
        "factor": "llama3_rope_factor",
        "low_freq_factor": "llama3_rope_low_freq_factor",
        "high_freq_factor": "llama3_rope_high_freq_factor",
        ORIGINAL: "llama3_rope_original_seq_len",
    },
    "yarn": {
        "factor": "rope_factor",
        ORIGINAL: "original_seq_len",
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
    },
}
# The fields that any rope_type may have.
_COMMON_FIELDS = {
    "type",
    "rope_type",
    "rope_theta",
    "partial_rotary_factor",
    "mscale",
    "mscale_all_dim",
    "attention_factor",
    "finetuned",
    ORIGINAL,
}


def read(fields: Mapping[str, Any], architecture: Architecture) -> tuple[dict[str, Any], float]:
    """Returns our RoPE keys, and a factor on the rotary channels' scores that they do not express."""
    kind, rope = _rope_fields(fields)
    keys = {key: rope[name] for name, key in _SCALINGS[kind].items()}
    keys |= _partial_rotary_keys(fields, rope, architecture)
    theta = rope.get("rope_theta", fields.get("rotary_emb_base", fields.get("rope_theta", architecture.rope_theta)))
    if kind != "yarn":
        return keys | {"rope_type": "llama3.1" if kind == "llama3" else "default", "rope_max_timescale": theta}, 1.0

    keys |= {"rope_type": "yarn", "rope_theta": theta}
    amplitude = _yarn_amplitude(rope)
    if architecture.is_latent:  # Both queries and keys have the amplitude, so the scores have its square.
        return keys | {"mscale": rope.get("mscale_all_dim", 0)}, amplitude**2
    return keys | {"mscale": _mscale_for(amplitude, rope["factor"])}, 1.0


def stated_scaling(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the config's own `rope_scaling`, in the older spelling and independent of the config's context."""
    kind, rope = _rope_fields(fields)
    if kind == "default":
        return None
    stated = fields.get("rope_scaling") or fields["rope_parameters"]
    scaling = {name: value for name, value in stated.items() if name not in ("rope_theta", "partial_rotary_factor")}
    return scaling | {ORIGINAL: rope[ORIGINAL]} if ORIGINAL in _SCALINGS[kind] else scaling


def _rope_fields(fields: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the config's rope_type, and its settings with the defaults of `transformers` filled in."""
    stated = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    rope = {name: value for name, value in stated.items() if value is not None}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _SCALINGS:
        raise Refusal(f"config.json has rope_type={kind} in its rope_scaling; supported are: {', '.join(_SCALINGS)}.")
    for name, value in rope.items():
        is_supported = name in _SCALINGS[kind] or name in _COMMON_FIELDS or (name == "truncate" and value)
        if not is_supported:
            raise Refusal(f"config.json has {name}={value} in its rope_scaling, which is not supported.")
    rope = {ORIGINAL: fields.get("max_position_embeddings"), "beta_fast": 32, "beta_slow": 1} | rope
    rope[ORIGINAL] = fields.get(ORIGINAL, rope[ORIGINAL])
    if missing := [name for name in _SCALINGS[kind] if rope.get(name) is None]:
        raise Refusal(f"config.json has rope_type={kind} without {', '.join(missing)}. Add that.")
    return kind, rope


def _partial_rotary_keys(
    fields: Mapping[str, Any], rope: Mapping[str, Any], architecture: Architecture
) -> dict[str, Any]:
    default = architecture.keys.get("partial_rotary_factor")
    factor = rope.get("partial_rotary_factor", fields.get("rotary_pct", fields.get("partial_rotary_factor", default)))
    if default:
        return {"partial_rotary_factor": factor}
    if factor not in (None, 1):
        raise Refusal(f"config.json has partial_rotary_factor={factor}, which {architecture.name} does not support.")
    return {}


def _yarn_amplitude(rope: Mapping[str, Any]) -> float:
    """Returns the factor that `transformers` puts on the sines and cosines."""
    if "attention_factor" in rope:
        return rope["attention_factor"]
    factor = rope["factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_amplitude(factor, rope["mscale"]) / yarn_amplitude(factor, rope["mscale_all_dim"])
    return yarn_amplitude(factor, 1)


def _mscale_for(amplitude: float, factor: float) -> float:
    """Returns the `mscale` for which amplitude = 1 + 0.1 * mscale * ln(factor)."""
    if amplitude < 1 or (amplitude > 1 and factor <= 1):
        raise Refusal(
            f"config.json gives YaRN an attention_factor of {amplitude} at {factor=}, which is not supported."
        )
    if factor <= 1:
        return 1.0
    return round((amplitude - 1) / (0.1 * math.log(factor)), 12)


def write(keys: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Returns the config's RoPE fields, in the older spelling, which both versions read."""
    min_timescale = keys["rope_min_timescale"]  # It slows every channel alike, as linear scaling does.
    keys = {**keys, "rope_linear_scaling_factor": keys["rope_linear_scaling_factor"] * min_timescale}
    if keys["rope_type"] == "default":
        kind = "default" if keys["rope_linear_scaling_factor"] == 1 else "linear"
    else:
        kind = {"llama3.1": "llama3", "yarn": "yarn"}[keys["rope_type"]]

    scaling: dict[str, Any] = {"rope_type": kind} | {name: keys[key] for name, key in _SCALINGS[kind].items()}
    if kind == "yarn" and architecture.is_latent and keys["mscale"]:
        scaling |= {"mscale": keys["mscale"], "mscale_all_dim": keys["mscale"]}
    elif kind == "yarn":
        scaling["attention_factor"] = yarn_amplitude(keys["rope_factor"], keys["mscale"])
    longest = int(scaling[ORIGINAL] * scaling["factor"]) if ORIGINAL in scaling else keys["max_target_length"]
    fields = {"rope_scaling": None if kind == "default" else scaling, "max_position_embeddings": longest}

    theta = keys["rope_theta"] if kind == "yarn" else keys["rope_max_timescale"] / min_timescale
    if "partial_rotary_factor" in architecture.keys:
        return fields | {"rotary_emb_base": theta, "rotary_pct": keys["partial_rotary_factor"]}
    return fields | {"rope_theta": theta}
