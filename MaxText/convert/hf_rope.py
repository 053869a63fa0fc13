"""The rotary settings of a Hugging Face config, in the spellings of `transformers` 4 and 5."""

import math
from collections.abc import Mapping
from typing import Any

from MaxText.convert.hf_architectures import Architecture
from MaxText.errors import Refusal
from MaxText.model.rope import yarn_amplitude

_ORIGINAL = "original_max_position_embeddings"
_SCALINGS = {
    "default": {},
    "linear": {"factor": "rope_linear_scaling_factor"},
    "llama3": {
        "factor": "llama3_rope_factor",
        "low_freq_factor": "llama3_rope_low_freq_factor",
        "high_freq_factor": "llama3_rope_high_freq_factor",
        _ORIGINAL: "llama3_rope_original_seq_len",
    },
    "yarn": {
        "factor": "rope_factor",
        _ORIGINAL: "original_seq_len",
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
    },
}
_READ_ELSEWHERE = "type rope_type rope_theta partial_rotary_factor mscale mscale_all_dim attention_factor finetuned"


def read(fields: Mapping[str, Any], architecture: Architecture) -> tuple[dict[str, Any], float]:
    """Our keys, and a factor on the rotary channels' scores that they do not express."""
    stated = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    rope = {name: value for name, value in stated.items() if value is not None}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _SCALINGS:
        raise Refusal(f"config.json has rope_type={kind} in its rope_scaling; supported are: {', '.join(_SCALINGS)}.")
    for name in rope.keys() - {*_SCALINGS[kind], *_READ_ELSEWHERE.split(), _ORIGINAL}:
        if (name, rope[name]) != ("truncate", True):
            raise Refusal(f"config.json has {name}={rope[name]} in its rope_scaling, which is not supported.")
    rope = {_ORIGINAL: fields.get("max_position_embeddings"), "beta_fast": 32, "beta_slow": 1} | rope
    rope[_ORIGINAL] = fields.get(_ORIGINAL, rope[_ORIGINAL])
    if missing := [name for name in _SCALINGS[kind] if rope.get(name) is None]:
        raise Refusal(f"config.json has rope_type={kind} without {', '.join(missing)}. Add that.")
    keys = {key: rope[name] for name, key in _SCALINGS[kind].items()}

    usual = architecture.keys.get("partial_rotary_factor")
    share = rope.get("partial_rotary_factor", fields.get("rotary_pct", fields.get("partial_rotary_factor", usual)))
    if usual:
        keys["partial_rotary_factor"] = share
    elif share not in (None, 1):
        raise Refusal(f"config.json has partial_rotary_factor={share}, which {architecture.name} does not support.")
    theta = rope.get("rope_theta", fields.get("rotary_emb_base", fields.get("rope_theta", architecture.rope_theta)))
    if kind != "yarn":
        return keys | {"rope_type": "llama3.1" if kind == "llama3" else "default", "rope_max_timescale": theta}, 1.0

    keys |= {"rope_type": "yarn", "rope_theta": theta}
    factor, whole_head = rope["factor"], rope.get("mscale_all_dim", 0)
    amplitude = yarn_amplitude(factor, 1)
    if whole_head and rope.get("mscale"):
        amplitude = yarn_amplitude(factor, rope["mscale"]) / yarn_amplitude(factor, whole_head)
    amplitude = rope.get("attention_factor", amplitude)
    if architecture.keys.get("attention_type") == "mla":
        return keys | {"mscale": whole_head}, amplitude**2
    if amplitude < 1 or (amplitude > 1 and factor <= 1):
        raise Refusal(
            f"config.json gives YaRN an attention_factor of {amplitude} at {factor=}, which is not supported."
        )
    return keys | {"mscale": round((amplitude - 1) / (0.1 * math.log(factor)), 12) if factor > 1 else 1.0}, 1.0


def write(keys: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    """In the older spelling, which both versions read."""
    shortest = keys["rope_min_timescale"]  # Slows every channel alike, as linear scaling does.
    keys = {**keys, "rope_linear_scaling_factor": keys["rope_linear_scaling_factor"] * shortest}
    unscaled = "default" if keys["rope_linear_scaling_factor"] == 1 else "linear"
    kind = {"llama3.1": "llama3", "yarn": "yarn"}.get(keys["rope_type"], unscaled)
    scaling: dict[str, Any] = {"rope_type": kind} | {name: keys[key] for name, key in _SCALINGS[kind].items()}
    if kind == "yarn" and architecture.keys.get("attention_type") == "mla" and keys["mscale"]:
        scaling |= {"mscale": keys["mscale"], "mscale_all_dim": keys["mscale"]}
    elif kind == "yarn":
        scaling["attention_factor"] = yarn_amplitude(keys["rope_factor"], keys["mscale"])
    theta = keys["rope_theta"] if kind == "yarn" else keys["rope_max_timescale"] / shortest
    fields = {
        "rope_scaling": None if kind == "default" else scaling,
        "max_position_embeddings": int(scaling.get(_ORIGINAL, 0) * scaling.get("factor", 0))
        or keys["max_target_length"],
    }
    if "partial_rotary_factor" in architecture.keys:
        return fields | {"rotary_emb_base": theta, "rotary_pct": keys["partial_rotary_factor"]}
    return fields | {"rope_theta": theta}
