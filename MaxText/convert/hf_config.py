"""Translates a Hugging Face config.json into our keys, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from MaxText import console
from MaxText.convert import comparison, hf_rope
from MaxText.convert.hf_architectures import ARCHITECTURES, Architecture
from MaxText.errors import Refusal
from MaxText.model.families import model_spec
from MaxText.model.spec import AttentionSpec, ModelSpec
from MaxText.pyconfig.config import build
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.sections.model import ExpertKeys

# Our name for each of their activations. Export takes the first that fits.
_ACTIVATIONS = {
    "silu": "silu",
    "relu": "relu",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "linear": "linear",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu": "gelu_exact",
}
_NEVER_SUPPORTED = ("add_cross_attention", "use_bidirectional_attention", "per_layer_config")
# Keys that are switched off by 0, where a config has null.
_ZERO_IS_NULL = ("sliding_window_size", "attn_logits_soft_cap", "final_logits_soft_cap", "q_lora_rank")

Fields = Mapping[str, Any]  # The content of a config.json.
Keys = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class HfConfig:
    """What a config.json says: our keys, and the conventions that converting the weights makes up for."""

    architecture: Architecture
    keys: Keys
    query_scale: float  # What grouped-query attention multiplies its scores by.
    rotary_gain: float  # What MLA multiplies its rotary channels' scores by, beyond what the keys give.
    interleaved: bool  # RoPE pairs neighbouring channels.

    @property
    def spec(self) -> ModelSpec:
        config = build(defaults() | self.keys)
        return model_spec(config.model, config.positions, config.experts)


def read(fields: Fields) -> HfConfig:
    """Returns what a config.json says. Raises `Refusal` for a setting that we do not compute."""
    architecture = _supported_architecture(fields)
    keys = _plain_keys(fields, architecture)
    keys["mlp_activations"] = _activations(fields, architecture)
    if keys["logits_via_embedding"]:
        keys["normalize_embedding_logits"] = architecture.gemma_style
    if 0 < keys.get("trainable_position_size", 0) < defaults()["max_target_length"]:
        keys["max_target_length"] = keys["trainable_position_size"]
    keys |= _layer_keys(fields, keys)
    if architecture.is_latent:
        keys = _deepseek_keys(fields, keys)
    rotary_gain = 1.0
    if architecture.rope_theta:
        rope_keys, rotary_gain = hf_rope.read(fields, architecture)
        keys |= rope_keys
    is_gemma2 = fields["model_type"] == "gemma2"
    query_scalar = fields.get("query_pre_attn_scalar", 256) if is_gemma2 else keys.get("head_dim", 1)
    interleaved = architecture.is_latent and fields.get("rope_interleave", True)
    return HfConfig(architecture, keys, query_scalar**-0.5, rotary_gain, interleaved)


def write(keys: Mapping[str, Any], spec: ModelSpec, preferred: str = "") -> dict[str, Any]:
    """Returns the config.json of an architecture that computes the same as the model.

    Each architecture is tried: its config is written, read back, and compared. The `preferred` model_type comes
    first, and then those of the model's own family.
    """
    check_mixers(spec)
    attention = spec.blocks[0].attention  # The comparison notes any block that differs from the first.
    settled = _settled_keys(keys, spec)
    own_first = sorted(ARCHITECTURES.items(), key=lambda item: item[1].keys["decoder_block"] != keys["decoder_block"])
    own_first.sort(key=lambda item: item[0] != preferred)
    lost_by_name = {}
    for kind, architecture in own_first:
        if architecture.is_latent != bool(attention.latent):
            continue
        fields = _fields(kind, architecture, settled)
        try:
            lost = comparison.differences(spec, read(fields).spec)
        except Refusal:
            continue
        if architecture.whole_heads and spec.embed % attention.heads:
            lost.append(f"{attention.heads} heads in a width of {spec.embed}")
        if not lost:
            return fields
        lost_by_name[architecture.name] = lost

    message = "No architecture of transformers computes this model."
    if lost_by_name:
        closest = min(lost_by_name, key=lambda name: len(lost_by_name[name]))
        message += f" The closest, {closest}, cannot have {', '.join(lost_by_name[closest])}."
    raise Refusal(f"{message}\ngenerate_param_only_checkpoint writes the weights as they are.")


def check_mixers(spec: ModelSpec) -> None:
    """Refuses a model with a token mixer other than softmax attention, such as a plug-in's."""
    others = sorted({block.mixer.name for block in spec.blocks if not isinstance(block.mixer, AttentionSpec)})
    if others:
        raise Refusal(
            f"No Hugging Face model that maxloom reads or writes has the token mixer {others[0]}.\n"
            "Use Orbax checkpoints for this model; generate_param_only_checkpoint writes its weights as they are."
        )


def _require(supported: Any, fields: Fields, field: str) -> None:
    if not supported:
        raise Refusal(f"config.json has {field}={fields.get(field)!r:.80}, which is not supported.")


def _supported_architecture(fields: Fields) -> Architecture:
    kind = str(fields.get("model_type"))
    if kind not in ARCHITECTURES:
        raise Refusal(f"config.json has model_type={kind}; supported are: {', '.join(ARCHITECTURES)}.")
    architecture = ARCHITECTURES[kind]
    for field in _NEVER_SUPPORTED:
        _require(not fields.get(field), fields, field)
    quantization = fields.get("quantization_config") or {"quant_method": "fp8"}
    _require(quantization.get("quant_method") == "fp8", fields, "quantization_config")
    for field, value in architecture.only.items():
        _require(fields.get(field, value) == value, fields, field)
    return architecture


def _plain_keys(fields: Fields, architecture: Architecture) -> Keys:
    """Returns the keys that the architecture's table gives, with a value for each field that is null."""
    keys = {key: fields.get(field, usual) for field, (key, usual) in architecture.fields.items()} | architecture.keys
    if fields.get("embd_pdrop", keys.get("dropout_rate")) != keys.get("dropout_rate"):
        console.warn_once(f"embd_pdrop is not kept: training drops embeddings at dropout_rate={keys['dropout_rate']}.")
    for field, (key, _) in architecture.fields.items():
        _require(isinstance(keys[key], int | float | None), fields, field)
        is_needed_size = key.startswith("base_") and key not in ("base_mlp_dim", "base_num_kv_heads")
        if is_needed_size:
            _require(keys[key], fields, field)

    width = keys["base_emb_dim"]
    heads = keys["base_num_query_heads"]
    derived = {"base_num_kv_heads": heads, "base_mlp_dim": 4 * width}
    if not architecture.is_latent:
        derived["head_dim"] = width // heads
    in_place_of_null = defaults() | derived | dict.fromkeys(_ZERO_IS_NULL, 0)
    return derived | {key: in_place_of_null[key] if value is None else value for key, value in keys.items()}


def _activations(fields: Fields, architecture: Architecture) -> list[str]:
    field, usual = architecture.activation
    name = fields.get(field) or usual
    _require(name in _ACTIVATIONS, fields, field)
    if fields["model_type"] == "gemma" and name == "gelu":  # The published configs mean the approximation.
        name = usual
    return [_ACTIVATIONS[name], "linear"] if architecture.gated else [_ACTIVATIONS[name]]


def _layer_keys(fields: Fields, keys: Keys) -> Keys:
    """Returns the keys for the depth, and for which layers have a sliding window."""
    layers = keys["base_num_decoder_layers"]
    window = keys.get("sliding_window_size")
    if keys["decoder_block"] == "gemma2":  # We count its layers in pairs.
        _require(layers % 2 == 0, fields, "num_hidden_layers")
        _require(window, fields, "sliding_window")
        layer_types = ["sliding_attention", "full_attention"] * (layers // 2)
        layer_keys: Keys = {"base_num_decoder_layers": layers // 2}
    elif window:
        layer_types = ["sliding_attention"] * layers
        layer_keys = {"attention_type": "local_sliding"}
    else:
        layer_types = ["full_attention"] * layers
        layer_keys = {}
    _require(fields.get("layer_types") in (None, layer_types), fields, "layer_types")
    return layer_keys


def _deepseek_keys(fields: Fields, keys: Keys) -> Keys:
    """Returns all the keys, with the routing settled, and without those that this model has no layer for."""
    _require(fields.get("num_key_value_heads") in (None, keys["base_num_query_heads"]), fields, "num_key_value_heads")
    is_grouped = keys["n_routing_groups"] > 1
    if keys["routed_score_func"] == "softmax":
        method = fields.get("topk_method", "greedy")
        _require(method in ("greedy", "group_limited_greedy"), fields, "topk_method")
        is_grouped = is_grouped and method == "group_limited_greedy"
    if not is_grouped:
        keys = keys | {"n_routing_groups": -1, "topk_routing_group": -1}
    dense_layers = keys["first_num_dense_layers"]
    if dense_layers >= keys["base_num_decoder_layers"]:
        return {key: value for key, value in keys.items() if key not in ExpertKeys.model_fields}
    _require(keys["num_experts"] > 1, fields, "n_routed_experts")
    return keys if dense_layers else keys | {"base_mlp_dim": defaults()["base_mlp_dim"]}


def _settled_keys(keys: Mapping[str, Any], spec: ModelSpec) -> Keys:
    """Returns the keys as they came out in the model: without `auto`, and after `global_parameter_scale`."""
    settled = {**keys, **comparison.settings(spec), "base_num_decoder_layers": len(spec.blocks)}
    settled["parallel_residual"] = settled["residual"] != "sequential"
    if not spec.moe:  # DeepSeek's classes always describe experts, even where no layer has them.
        settled |= {
            "first_num_dense_layers": len(spec.blocks),
            "num_experts": 1,
            "num_experts_per_tok": 1,
            "n_routing_groups": 1,
            "topk_routing_group": 1,
            "norm_topk_prob": True,
        }
    return settled


def _fields(kind: str, architecture: Architecture, keys: Keys) -> dict[str, Any]:
    """Returns the config.json that comes closest to the keys in this architecture."""
    fields: dict[str, Any] = {"architectures": [architecture.name], "model_type": kind}
    for field, (key, _) in architecture.fields.items():
        fields[field] = None if key in _ZERO_IS_NULL and keys[key] == 0 else keys[key]
    activation_field, _ = architecture.activation
    fields[activation_field] = next(name for name, ours in _ACTIVATIONS.items() if ours == keys["mlp_activations"][0])
    if architecture.rope_theta:
        fields |= hf_rope.write(keys, architecture)
    if architecture.is_latent:
        fields["num_key_value_heads"] = keys["base_num_query_heads"]
    if kind == "gemma2":
        fields["query_pre_attn_scalar"] = keys["head_dim"]
    elif kind == "deepseek_v2":
        fields["topk_method"] = "group_limited_greedy" if keys["n_routing_groups"] > 1 else "greedy"
    elif kind == "deepseek_v3":
        fields["num_nextn_predict_layers"] = 0
    return fields
