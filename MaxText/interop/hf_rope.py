"""The rotary settings of a Hugging Face config, in the spellings of `transformers` 4 and 5."""

import math
from collections.abc import Mapping
from typing import Any

from MaxText import console
from MaxText.errors import Refusal
from MaxText.model.families.hf import Architecture
from MaxText.model.rope import longrope_amplitude, yarn_amplitude

ORIGINAL = "original_max_position_embeddings"
# Every field of a config.json that has a say in the rotary positions.
FIELDS = {
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "rope_local_base_freq",
    "rotary_emb_base",
    "rotary_pct",
    "partial_rotary_factor",
    ORIGINAL,
}
_CONTEXT = "max_position_embeddings"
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
    "longrope": {
        "factor": "rope_factor",
        ORIGINAL: "original_seq_len",
        "short_factor": "longrope_short_factor",
        "long_factor": "longrope_long_factor",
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
    "truncate",
    ORIGINAL,
}


def read(fields: Mapping[str, Any], architecture: Architecture, has_windows: bool) -> tuple[dict[str, Any], float]:
    """Returns our RoPE keys, and a factor on the rotary channels' scores that they do not express."""
    kind, rope = _rope_fields(fields, architecture)
    keys = {key: rope[name] for name, key in _SCALINGS[kind].items()}
    keys |= _partial_rotary_keys(fields, rope, architecture)
    theta = rope.get("rope_theta", fields.get("rotary_emb_base", fields.get("rope_theta", architecture.rope_theta)))
    if architecture.local_rope_theta and has_windows:
        keys |= _local_keys(fields, architecture, theta)
    if kind == "longrope":
        keys["mscale"] = _longrope_mscale(rope)
    if kind != "yarn":
        rope_type = {"llama3": "llama3.1", "longrope": "longrope"}.get(kind, "default")
        return keys | {"rope_type": rope_type, "rope_max_timescale": theta}, 1.0

    keys |= {"rope_type": "yarn", "rope_theta": theta}
    if not rope.get("truncate", True):
        keys["rope_truncate"] = False
    if architecture.yarn_by_halves:
        keys["rope_interleave"] = False
    amplitude = _yarn_amplitude(rope)
    if architecture.is_latent:  # Both queries and keys have the amplitude, so the scores have its square.
        return keys | {"mscale": rope.get("mscale_all_dim", 0)}, amplitude**2
    return keys | {"mscale": _mscale_for(amplitude, rope["factor"])}, 1.0


def stated_scaling(fields: Mapping[str, Any], architecture: Architecture) -> dict[str, Any] | None:
    """Returns the config's own `rope_scaling`, in the older spelling and independent of the config's context."""
    fields = architecture.with_usual(fields)
    kind, rope = _rope_fields(fields, architecture)
    if kind == "default":
        return None
    stated = _stated(fields, architecture)
    scaling = {name: value for name, value in stated.items() if name not in ("rope_theta", "partial_rotary_factor")}
    if kind == "longrope":
        scaling = {name: value for name, value in scaling.items() if name != "rope_type"}
        scaling |= {"type": kind, "factor": rope["factor"]}
    return scaling | {ORIGINAL: rope[ORIGINAL]} if ORIGINAL in _SCALINGS[kind] else scaling


def with_idle_fields(
    scaling: dict[str, Any] | None, source: Mapping[str, Any], architecture: Architecture
) -> dict[str, Any] | None:
    """Returns a `rope_scaling` with the source's settings that text has no use for, but a vision tower has."""
    stated = _stated(source, architecture)
    idle = {name: stated[name] for name in architecture.idle_rope_fields if name in stated}
    return (scaling or {"rope_type": "default"}) | idle if idle else scaling


def without_implied(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a finished config without what its context implies for LongRoPE, which `transformers` 4 would refuse."""
    scaling = fields.get("rope_scaling") or {}
    if scaling.get("type") != "longrope":
        return dict(fields)
    implied = {ORIGINAL: scaling[ORIGINAL], "factor": fields[_CONTEXT] / scaling[ORIGINAL]}
    kept = {name: value for name, value in scaling.items() if implied.get(name) != value}
    return {**fields, "rope_scaling": kept, ORIGINAL: scaling[ORIGINAL]}


def _stated(fields: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Returns the settings as the config has them. Where sliding layers have their own, those of the other layers."""
    scaling = fields.get("rope_scaling") or {}
    parameters = fields.get("rope_parameters") or {}
    if architecture.local_rope_theta:
        if other := parameters.keys() - {"full_attention", "sliding_attention"}:
            raise Refusal(
                f"config.json has {min(other)} in rope_parameters, where {architecture.name} has layer types."
            )
        return (parameters.get("full_attention") or {}) | scaling
    return scaling or parameters


def _rope_fields(fields: Mapping[str, Any], architecture: Architecture) -> tuple[str, dict[str, Any]]:
    """Returns the config's rope_type, and its settings with the defaults of `transformers` filled in."""
    stated = _stated(fields, architecture).items()
    rope = {name: value for name, value in stated if value is not None and name not in architecture.idle_rope_fields}
    kind = rope.get("rope_type", rope.get("type", "default"))
    supported = [name for name in _SCALINGS if name != "longrope" or not architecture.is_latent]
    if architecture.rope_types:
        kind = architecture.rope_types.get(kind, kind)
        supported = list(dict.fromkeys(architecture.rope_types.values()))
    if kind not in supported:
        raise Refusal(f"config.json has rope_type={kind} in its rope_scaling; supported are: {', '.join(supported)}.")
    for name, value in rope.items():
        # Where layers have their own settings, `transformers` 5 always rounds, and 4 does not.
        is_ambiguous = name == "truncate" and not value and architecture.local_rope_theta
        # MLA applies it under any scaling, and we only under YaRN.
        scales_scores = (
            name == "mscale_all_dim" and value and architecture.is_latent and kind not in ("default", "yarn")
        )
        if is_ambiguous or scales_scores or not (name in _SCALINGS[kind] or name in _COMMON_FIELDS):
            raise Refusal(f"config.json has {name}={value} in its rope_scaling, which is not supported.")
    rope = {ORIGINAL: fields.get(_CONTEXT), "beta_fast": 32, "beta_slow": 1} | rope
    if not architecture.local_rope_theta:
        rope[ORIGINAL] = fields.get(ORIGINAL, rope[ORIGINAL])
    if kind == "longrope" and rope[ORIGINAL]:
        rope.setdefault("factor", fields.get(_CONTEXT, architecture.context) / rope[ORIGINAL])
    if missing := [name for name in _SCALINGS[kind] if rope.get(name) is None]:
        raise Refusal(f"config.json has rope_type={kind} without {', '.join(missing)}. Add that.")
    return kind, rope


def _local_keys(fields: Mapping[str, Any], architecture: Architecture, global_theta: float) -> dict[str, Any]:
    """Returns the keys for the sliding layers' rotation, which has no scaling or else is that of the others."""
    parameters = fields.get("rope_parameters") or {}
    local = parameters.get("sliding_attention") or {}
    if local.get("rope_type", local.get("type", "default")) != "default":
        if local != _stated(fields, architecture) or "rope_theta" not in local:
            raise Refusal("config.json scales its sliding layers' RoPE unlike the others', which is not supported.")
        return {}
    theta = architecture.local_rope_theta
    if architecture.local_rope_field:
        theta = fields.get(architecture.local_rope_field, theta)
    elif "rope_theta" not in local and global_theta != theta:
        console.warn_once(
            f"As in transformers 5, rope_theta={global_theta} does not reach the sliding layers, whose base is "
            f"{theta:g}. For the results of transformers 4, set local_rope_max_timescale={global_theta}."
        )
    return {"local_rope_max_timescale": local.get("rope_theta", theta)}


def _longrope_mscale(rope: Mapping[str, Any]) -> float:
    """Returns the `mscale` for which `longrope_amplitude` is the config's `attention_factor`."""
    if "attention_factor" not in rope:
        return 1.0
    amplitude = rope["attention_factor"]
    factor = rope["factor"]
    if amplitude < 1 or (amplitude > 1 and factor <= 1):
        raise Refusal(
            f"config.json gives LongRoPE an attention_factor of {amplitude} at {factor=}, which is not supported."
        )
    return round((amplitude**2 - 1) / math.log(factor, rope[ORIGINAL]), 12) if factor > 1 else 1.0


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
        kind = {"llama3.1": "llama3", "yarn": "yarn", "longrope": "longrope"}[keys["rope_type"]]

    scaling: dict[str, Any] = {"rope_type": kind} | {name: keys[key] for name, key in _SCALINGS[kind].items()}
    if kind == "yarn" and architecture.is_latent and keys["mscale"]:
        scaling |= {"mscale": keys["mscale"], "mscale_all_dim": keys["mscale"]}
    elif kind == "yarn":
        scaling["attention_factor"] = yarn_amplitude(keys["rope_factor"], keys["mscale"])
    if kind == "yarn" and not keys["rope_truncate"]:
        scaling["truncate"] = False
    if kind == "longrope":
        scaling["type"] = scaling.pop("rope_type")
    if kind == "longrope" and keys["mscale"] != 1:
        scaling["attention_factor"] = longrope_amplitude(keys["rope_factor"], keys["original_seq_len"], keys["mscale"])
    longest = int(scaling[ORIGINAL] * scaling["factor"]) if ORIGINAL in scaling else keys["max_target_length"]
    fields = {"rope_scaling": None if kind == "default" else scaling, _CONTEXT: longest}
    if kind == "longrope":
        fields[ORIGINAL] = scaling[ORIGINAL]
    if kind == "default" and "rope_parameters" in architecture.usual:  # Null would stand for the usual scaling.
        fields["rope_scaling"] = scaling

    theta = keys["rope_theta"] if kind == "yarn" else keys["rope_max_timescale"] / min_timescale
    if "partial_rotary_factor" in architecture.keys:
        fields["partial_rotary_factor"] = keys["partial_rotary_factor"]
    if architecture.local_rope_theta:
        fields |= _local_fields(keys["local_rope_max_timescale"], theta, scaling, architecture)
    return fields | {"rope_theta": theta}


def _local_fields(
    local_theta: float, theta: float, scaling: Mapping[str, Any], architecture: Architecture
) -> dict[str, Any]:
    """Returns the sliding layers' rotation, in the newer spelling only where the older one cannot say it."""
    local = {"rope_type": "default", "rope_theta": local_theta} if local_theta > 0 else {**scaling, "rope_theta": theta}
    if local.get("rope_type") == "default" and architecture.local_rope_field:
        return {architecture.local_rope_field: local["rope_theta"]}
    return {"rope_parameters": {"full_attention": {**scaling, "rope_theta": theta}, "sliding_attention": local}}
