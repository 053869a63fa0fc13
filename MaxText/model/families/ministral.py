"""Ministral 3, whose queries grow with their position."""

from typing import Any

from MaxText.model.families import Family, hf
from MaxText.model.spec import ModelSpec

FAMILIES = {"ministral3": Family({"fold_query_scale": False, "temperature_tuning_layers": "all"})}

_BETA = "llama_4_scaling_beta"
_INTERVAL = "llama_4_scaling_interval"  # No file has this field: the interval is RoPE's original context.
_ORIGINAL = "original_max_position_embeddings"
_USUAL_ROPE = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    _ORIGINAL: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}


def _prepare(fields: dict[str, Any]) -> dict[str, Any]:
    """Takes the temperature out of the rotary settings."""
    if _INTERVAL in fields:
        return fields
    stated = fields.get("rope_scaling") or fields.get("rope_parameters") or _USUAL_ROPE
    hf.require(isinstance(stated, dict), fields, "rope_parameters")
    rope = hf.without(stated, _BETA, "max_position_embeddings")
    interval = rope.get(_ORIGINAL, fields.get("max_position_embeddings", 262144))
    if rope.get("rope_type", rope.get("type")) in ("yarn", "llama3", "longrope"):
        interval = fields.get(_ORIGINAL, interval)
    return hf.without(fields, "rope_scaling") | {"rope_parameters": rope, _BETA: stated.get(_BETA), _INTERVAL: interval}


def _restore(fields: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default"} if not fields["rope_scaling"] else fields["rope_scaling"]
    rope = {_ORIGINAL: fields[_INTERVAL]} | rope | {"rope_theta": fields["rope_theta"], _BETA: fields[_BETA] or 0.0}
    return hf.without(fields, "rope_scaling", "rope_theta", _BETA, _INTERVAL) | {"rope_parameters": rope}


def _read(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    if not fields[_BETA]:
        keys = hf.without(keys, "temperature_tuning")
    return hf.uniform_layers(fields, keys)


def _write(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    has_temperature = any(
        layers[0].settings(layers).get("temperature_tuning") for layers in spec.mixers_by_name.values()
    )
    return fields if has_temperature else fields | {_BETA: 0.0}


ARCHITECTURES = {
    "ministral3": hf.Architecture(
        name="Ministral3ForCausalLM",
        fields=hf.sizes(vocab=131072, width=4096, mlp=14336, layers=34, heads=32)
        | hf.gqa(kv_heads=8, head_dim=128, epsilon=1e-5)
        | hf.window(None)
        | {_BETA: ("temperature_tuning_scale", None), _INTERVAL: ("temperature_tuning_interval", None)},
        keys={"decoder_block": "ministral3", "temperature_tuning": True},
        context=262144,
        multimodal=hf.Multimodal("mistral3", outer_fields=("tie_word_embeddings",)),
        read=_read,
        write=_write,
        prepare=_prepare,
        restore=_restore,
        yarn_by_halves=True,
    )
}
