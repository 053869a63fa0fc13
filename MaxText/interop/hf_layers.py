"""Which layers of a Hugging Face model have windows, rotary positions, experts or linear attention."""

from collections.abc import Mapping, Sequence
from typing import Any

from MaxText.errors import Refusal
from MaxText.model.pattern import shortest_period
from MaxText.model.spec import AttentionSpec, MixerSpec, ModelSpec
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.sections.model import ExpertKeys

Fields = Mapping[str, Any]
Keys = dict[str, Any]

# Every field of a config.json that says what a layer is, or that another such field depends on.
FIELDS = {
    "num_hidden_layers",
    "layer_types",
    "sliding_window",
    "use_sliding_window",
    "no_rope_layers",
    "decoder_sparse_step",
    "mlp_only_layers",
    "moe_layers",
}
_FULL = "full_attention"
_SLIDING = "sliding_attention"
_CHUNKED = "chunked_attention"
_LINEAR = "linear_attention"
_REACHES = {_FULL: "global", _SLIDING: "local_sliding", _CHUNKED: "chunk"}
# The model_types that follow `layer_types`, each with the type that it has beside full attention.
_OTHER_TYPE = {
    **dict.fromkeys(("qwen2", "qwen3", "smollm3", "olmo3", "gemma3_text", "gpt_oss"), _SLIDING),
    "llama4_text": _CHUNKED,
    "qwen3_next": _LINEAR,
}
_SWITCHES_WINDOWS = ("qwen2", "qwen3", "qwen3_moe", "smollm3")  # By `use_sliding_window`.
_SKIPS_ROTATIONS = ("smollm3", "llama4_text")
_LISTS_DENSE_LAYERS = ("qwen3_moe", "qwen3_next")


def read(fields: Fields, keys: Keys) -> Keys:
    """Returns all the keys, with those for the pattern of layers, and without those that no layer has a use for."""
    kind = fields["model_type"]
    depth = keys["base_num_decoder_layers"]
    keys = dict(keys)
    if kind in _SWITCHES_WINDOWS and kind != "smollm3" and not fields["use_sliding_window"]:
        del keys["sliding_window_size"]
    unrotated = _unrotated_layers(fields, depth)
    usual_types = _usual_types(fields, keys, unrotated)
    types = fields.get("layer_types") or usual_types
    if kind in _OTHER_TYPE:
        is_sound = isinstance(types, list) and len(types) == depth
        _require(is_sound and all(each in (_FULL, _OTHER_TYPE[kind]) for each in types), fields, "layer_types")
        keys = _with_pattern(fields, keys, types)
    else:
        _require(types == usual_types, fields, "layer_types")
        keys |= _uniform_keys(fields, keys)

    if unrotated:
        interval = unrotated[0] + 1
        is_regular = unrotated == _ends_of_intervals(interval, depth)
        keys |= {"nope_layer_interval": interval} if is_regular else {"nope_layers": unrotated}
    if not (unrotated and keys.get("temperature_tuning")):
        keys = _without(keys, "temperature_tuning")
    return _with_experts(fields, keys)


def write(kind: str, spec: ModelSpec) -> dict[str, Any]:
    """Returns the fields that come closest to the model's layers in this model_type."""
    blocks = spec.blocks
    types = [_layer_type(block.mixer) for block in blocks]
    fields: dict[str, Any] = {}
    if kind in _OTHER_TYPE:
        fields["layer_types"] = [each if each == _OTHER_TYPE[kind] else _FULL for each in types]
    if kind in _SWITCHES_WINDOWS:
        fields["use_sliding_window"] = _SLIDING in types
    elif _OTHER_TYPE.get(kind) == _SLIDING and _SLIDING not in types:  # These make a sliding mask even so.
        fields["sliding_window"] = 4096
    if kind in _SKIPS_ROTATIONS:  # Despite the name, 1 marks a rotary layer.
        fields["no_rope_layers"] = [int(bool(getattr(block.mixer, "rope", None))) for block in blocks]
    if kind in _LISTS_DENSE_LAYERS:
        fields["decoder_sparse_step"] = 1
        fields["mlp_only_layers"] = [layer for layer, block in enumerate(blocks) if not block.moe]
    elif kind == "llama4_text":
        fields["moe_layers"] = [layer for layer, block in enumerate(blocks) if block.moe]
    return fields


def _require(supported: Any, fields: Fields, field: str) -> None:
    if not supported:
        raise Refusal(f"config.json has {field}={fields.get(field)!r:.80}, which is not supported.")


def _interval(fields: Fields, field: str, usual: int) -> int:
    interval = fields.get(field, usual)
    _require(isinstance(interval, int) and interval > 0, fields, field)
    return interval


def _numbers(fields: Fields, field: str) -> list[int]:
    numbers = fields.get(field) or []
    _require(isinstance(numbers, list) and all(isinstance(each, int) for each in numbers), fields, field)
    return numbers


def _ends_of_intervals(interval: int, depth: int) -> list[int]:
    return list(range(interval - 1, depth, interval))


def _without(keys: Keys, prefix: str | tuple[str, ...]) -> Keys:
    return {key: value for key, value in keys.items() if not key.startswith(prefix)}


def _unrotated_layers(fields: Fields, depth: int) -> list[int]:
    if fields["model_type"] not in _SKIPS_ROTATIONS:
        return []
    is_rotary = _numbers(fields, "no_rope_layers")
    if not is_rotary:
        return _ends_of_intervals(_interval(fields, "no_rope_layer_interval", 4), depth)
    _require(len(is_rotary) >= depth, fields, "no_rope_layers")
    return [layer for layer in range(depth) if not is_rotary[layer]]


def _usual_types(fields: Fields, keys: Keys, unrotated: Sequence[int]) -> list[str]:
    """Returns the `layer_types` that `transformers` takes where the config has none."""
    kind = fields["model_type"]
    layers = range(keys["base_num_decoder_layers"])
    has_window = bool(keys.get("sliding_window_size"))
    intervals = {"gemma2": 2, "gpt_oss": 2, "olmo3": 4}
    if kind == "gemma3_text":
        intervals[kind] = _interval(fields, "sliding_window_pattern", 6)
    elif kind == "qwen3_next":
        intervals[kind] = _interval(fields, "full_attention_interval", 4)

    if kind in intervals:
        is_other = [(layer + 1) % intervals[kind] != 0 for layer in layers]
    elif kind in ("qwen2", "qwen3"):
        is_other = [has_window and layer >= fields["max_window_layers"] for layer in layers]
    elif kind == "smollm3":
        is_other = [has_window and fields["use_sliding_window"] and layer in unrotated for layer in layers]
    elif kind == "llama4_text":
        is_other = [keys["chunk_attn_window_size"] and layer not in unrotated for layer in layers]
    else:
        is_other = [has_window for _ in layers]
    return [_OTHER_TYPE.get(kind, _SLIDING) if each else _FULL for each in is_other]


def _uniform_keys(fields: Fields, keys: Keys) -> Keys:
    """Returns the keys of a model whose layers, or pairs of layers, are all alike."""
    depth = keys["base_num_decoder_layers"]
    if keys["decoder_block"] == "gemma2":
        _require(depth % 2 == 0, fields, "num_hidden_layers")
        _require(keys["sliding_window_size"], fields, "sliding_window")
        return {"base_num_decoder_layers": depth // 2}
    return {"attention_type": "local_sliding"} if keys.get("sliding_window_size") else {}


def _with_pattern(fields: Fields, keys: Keys, types: list[str]) -> Keys:
    pattern = types[: shortest_period(types)]
    if fields["model_type"] == "qwen3_next":
        keys = keys | {"token_mixers": ["gated_delta_net" if each == _LINEAR else "attention" for each in pattern]}
        return keys if _LINEAR in types else _without(keys, "gdn_")
    if _SLIDING in types:
        _require(keys.get("sliding_window_size"), fields, "sliding_window")
    elif _CHUNKED in types:
        _require(keys["chunk_attn_window_size"], fields, "attention_chunk_size")
    else:
        keys = _without(keys, ("sliding_window_size", "chunk_attn_window_size"))
        if fields["model_type"] in _SWITCHES_WINDOWS:  # Their families have no pattern to override.
            return keys
    return keys | {"attention_pattern": [_REACHES[each] for each in pattern]}


def _with_experts(fields: Fields, keys: Keys) -> Keys:
    kind = fields["model_type"]
    depth = keys["base_num_decoder_layers"]
    if kind in _LISTS_DENSE_LAYERS:
        dense = _numbers(fields, "mlp_only_layers")
        sparse = _ends_of_intervals(_interval(fields, "decoder_sparse_step", 1), depth) if keys["num_experts"] else []
        sparse = [layer for layer in sparse if layer not in dense]
    elif kind == "llama4_text" and fields.get("moe_layers") is not None:
        sparse = [layer for layer in range(depth) if layer in _numbers(fields, "moe_layers")]
    elif kind == "llama4_text":
        sparse = _ends_of_intervals(_interval(fields, "interleave_moe_layer_step", 1), depth)
    elif kind == "gpt_oss":
        sparse = list(range(depth))
    else:
        return keys

    if not sparse:
        return {key: value for key, value in keys.items() if key not in ExpertKeys.model_fields}
    _require(keys["num_experts"] > 1, fields, "num_experts" if kind in _LISTS_DENSE_LAYERS else "num_local_experts")
    if len(sparse) == depth:
        return keys | {"base_mlp_dim": defaults()["base_mlp_dim"]}
    if sparse == list(range(sparse[0], depth)):
        return keys | {"first_num_dense_layers": sparse[0]}
    if sparse == _ends_of_intervals(sparse[0] + 1, depth):
        return keys | {"interleave_moe_layer_step": sparse[0] + 1}
    return keys | {"mlp_only_layers": [layer for layer in range(depth) if layer not in sparse]}


def _layer_type(mixer: MixerSpec) -> str:
    if not isinstance(mixer, AttentionSpec):
        return _LINEAR
    if mixer.chunked:
        return _CHUNKED
    return _SLIDING if mixer.window else _FULL
