"""Translates a Hugging Face config.json into our keys, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from MaxText import console
from MaxText.errors import Refusal
from MaxText.interop import comparison, hf_layers, hf_rope
from MaxText.interop.hf_architectures import ARCHITECTURES, Architecture
from MaxText.model.families import model_spec
from MaxText.model.spec import ModelSpec, PluggedInSpec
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
    "quick_gelu": "quick_gelu",
    "relu2": "relu2",
}
_NEVER_SUPPORTED = ("add_cross_attention", "use_bidirectional_attention", "per_layer_config")
# Keys that are switched off by 0, where a config has null.
_ZERO_IS_NULL = (
    "sliding_window_size",
    "chunk_attn_window_size",
    "attn_logits_soft_cap",
    "final_logits_soft_cap",
    "q_lora_rank",
)
# The text model in each multimodal one, and the fields around its config that speak of it.
_TEXT_PARTS = {"gemma3": "gemma3_text", "llama4": "llama4_text"}
_OF_THE_WHOLE = ("bos_token_id", "eos_token_id", "pad_token_id", "quantization_config", "transformers_weights")
_WITHOUT_PADDING_IDX = ("gpt2", "gpt_neox")  # Their embeddings take no notice of pad_token_id.
_WITH_BALANCE_LOSS = ("mixtral", "qwen3_moe", "qwen3_next", "gpt_oss")  # The other classes compute none.
_SAME_AS = {"kimi_k2": "deepseek_v3"}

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
        return model_spec(config.model, config.positions, config.experts, warns=False)


def is_multimodal(fields: Fields) -> bool:
    return str(fields.get("model_type")) in _TEXT_PARTS


def text_model(fields: Fields) -> dict[str, Any]:
    """Returns the config of the text model alone, under the model_type and the field names of `ARCHITECTURES`."""
    kind = str(fields.get("model_type"))
    text = dict(fields)
    if kind in _TEXT_PARTS:
        _require(isinstance(fields.get("text_config"), dict | None), fields, "text_config")
        text = {field: fields[field] for field in _OF_THE_WHOLE if fields.get(field) is not None}
        text = (fields.get("text_config") or {}) | text
        if kind == "gemma3" and fields.get("tie_word_embeddings") is not None:  # Its head is outside the text model.
            text["tie_word_embeddings"] = fields["tie_word_embeddings"]
    kind = (_TEXT_PARTS | _SAME_AS).get(kind, kind)
    if kind not in ARCHITECTURES:
        return text
    spellings = ARCHITECTURES[kind].spellings
    return {spellings.get(field, field): value for field, value in text.items()} | {"model_type": kind}


def read(fields: Fields) -> HfConfig:
    """Returns what a config.json says. Raises `Refusal` for a setting that we do not compute."""
    fields = text_model(fields)
    architecture = _supported_architecture(fields)
    fields = architecture.with_usual(fields)
    keys = _plain_keys(fields, architecture)
    keys["mlp_activations"] = _activations(fields, architecture)
    if keys["logits_via_embedding"]:  # The older Gemmas keep the embeddings' scale in the table, which the head undoes.
        keys["normalize_embedding_logits"] = keys["decoder_block"] in ("gemma", "gemma2")
    if 0 < keys.get("trainable_position_size", 0) < defaults()["max_target_length"]:
        keys["max_target_length"] = keys["trainable_position_size"]
    if architecture.is_latent:
        _require(
            fields.get("num_key_value_heads") in (None, keys["base_num_query_heads"]), fields, "num_key_value_heads"
        )
    if "n_routing_groups" in keys:
        keys = _deepseek_keys(fields, keys)
    keys = hf_layers.read(fields, keys)
    rotary_gain = 1.0
    if architecture.rope_theta:
        rope_keys, rotary_gain = hf_rope.read(fields, architecture, has_windows=bool(keys.get("sliding_window_size")))
        keys |= rope_keys
    query_scalar = keys.get("query_pre_attn_scalar") or keys.get("head_dim", 1)
    if fields["model_type"] == "gemma2":
        query_scalar = fields["query_pre_attn_scalar"]
    interleaved = fields.get("rope_interleave", True) if architecture.is_latent else architecture.interleaved
    return HfConfig(architecture, keys, query_scalar**-0.5, rotary_gain, interleaved)


def training_keys(fields: Fields) -> Keys:
    """Returns the keys with which a step changes the model's weights as it would in `transformers`."""
    keys = read(fields).keys
    padding: Any = fields.get("pad_token_id")
    has_padding = isinstance(padding, int) and fields["model_type"] not in _WITHOUT_PADDING_IDX
    implied = {"hf_weight_units": True, "padding_idx": padding % keys["vocab_size"] if has_padding else -1}
    if keys.get("num_experts", 1) > 1:
        is_balanced = fields.get("output_router_logits") and fields["model_type"] in _WITH_BALANCE_LOSS
        implied["load_balance_loss_weight"] = fields.get("router_aux_loss_coef", 0.001) if is_balanced else 0.0
    if keys.get("routed_bias"):
        implied["routed_bias_update_rate"] = 0.0
    return implied


def write(keys: Mapping[str, Any], spec: ModelSpec, preferred: str = "") -> dict[str, Any]:
    """Returns the config.json of an architecture that computes the same as the model.

    Each architecture is tried: its config is written, read back, and compared. The `preferred` model_type comes
    first, and then those of the model's own family.
    """
    check_mixers(spec)
    settled = _settled_keys(keys, spec)
    heads = settled["base_num_query_heads"]
    own_first = sorted(ARCHITECTURES.items(), key=lambda item: item[1].keys["decoder_block"] != keys["decoder_block"])
    own_first.sort(key=lambda item: item[0] != preferred)
    lost_by_name = {}
    for kind, architecture in own_first:
        if architecture.is_latent != (keys["attention_type"] == "mla"):
            continue
        fields = _fields(kind, architecture, settled) | hf_layers.write(kind, spec)
        try:
            lost = comparison.differences(spec, read(fields).spec)
        except Refusal:
            continue
        if architecture.whole_heads and spec.embed % heads:
            lost.append(f"{heads} heads in a width of {spec.embed}")
        if not lost:
            return fields
        lost_by_name[architecture.name] = lost

    message = "No architecture of transformers computes this model."
    if lost_by_name:
        closest = min(lost_by_name, key=lambda name: len(lost_by_name[name]))
        message += f" The closest, {closest}, cannot have {', '.join(lost_by_name[closest])}."
    raise Refusal(f"{message}\ngenerate_param_only_checkpoint writes the weights as they are.")


def check_mixers(spec: ModelSpec) -> None:
    """Refuses a model with a plug-in's token mixer."""
    others = sorted({block.mixer.name for block in spec.blocks if isinstance(block.mixer, PluggedInSpec)})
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
        known = ", ".join([*ARCHITECTURES, *_TEXT_PARTS, *_SAME_AS])
        raise Refusal(f"config.json has model_type={kind}; supported are: {known}.")
    architecture = ARCHITECTURES[kind]
    for field in _NEVER_SUPPORTED:
        _require(not fields.get(field), fields, field)
    quantization = fields.get("quantization_config") or {"quant_method": "fp8"}
    _require(quantization.get("quant_method") in ("fp8", "mxfp4"), fields, "quantization_config")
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
        is_needed_size = key.startswith(("base_", "gdn_", "query_pre")) and key not in (
            "base_mlp_dim",
            "base_num_kv_heads",
        )
        if is_needed_size:
            _require(keys[key], fields, field)

    if "mlp_activations_limit" in keys:  # They have no value that switches it off.
        _require((keys["mlp_activations_limit"] or 0) > 0, fields, "swiglu_limit")

    width = keys["base_emb_dim"]
    heads = keys["base_num_query_heads"]
    derived = {"base_num_kv_heads": heads, "base_mlp_dim": 4 * width}
    if not architecture.is_latent:
        derived["head_dim"] = width // heads
    in_place_of_null = defaults() | derived | dict.fromkeys(_ZERO_IS_NULL, 0)
    return derived | {key: in_place_of_null[key] if value is None else value for key, value in keys.items()}


def _activations(fields: Fields, architecture: Architecture) -> list[str]:
    if "mlp_activations" in architecture.keys:
        return architecture.keys["mlp_activations"]
    field, usual = architecture.activation
    name = fields.get(field) or usual
    _require(name in _ACTIVATIONS, fields, field)
    if fields["model_type"] == "gemma" and name == "gelu":  # The published configs mean the approximation.
        name = usual
    return [_ACTIVATIONS[name], "linear"] if architecture.gated else [_ACTIVATIONS[name]]


def _deepseek_keys(fields: Fields, keys: Keys) -> Keys:
    """Returns all the keys, with the routing settled, and without those that this model has no layer for."""
    is_grouped = keys["n_routing_groups"] > 1
    if keys.get("routed_score_func") == "softmax":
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
    settled = {key: False if value == "auto" else value for key, value in settled.items()}  # No layer reads those.
    settled["parallel_residual"] = settled["residual"] != "sequential"
    settled["query_pre_attn_scalar"] = settled["query_pre_attn_scalar"] or settled["head_dim"]
    settled["base_shared_mlp_dim"] = settled["base_shared_mlp_dim"] or settled["base_moe_mlp_dim"]
    settled["first_num_dense_layers"] = next((layer for layer, block in enumerate(spec.blocks) if block.moe), 0)
    if not spec.moe:  # Some classes always describe experts, even where no layer has them.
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
    if "mlp_activations" not in architecture.keys:
        first = keys["mlp_activations"][0]
        fields[activation_field] = next((name for name, ours in _ACTIVATIONS.items() if ours == first), first)
    if architecture.rope_theta:
        fields |= hf_rope.write(keys, architecture)
    if architecture.is_latent:
        fields["num_key_value_heads"] = keys["base_num_query_heads"]
    if kind == "gemma2":
        fields["query_pre_attn_scalar"] = keys["head_dim"]
    elif kind == "deepseek_v2":
        fields["topk_method"] = "group_limited_greedy" if keys["n_routing_groups"] > 1 else "greedy"
    elif kind in ("deepseek_v3", "glm4_moe"):
        fields["num_nextn_predict_layers"] = 0
    return fields
