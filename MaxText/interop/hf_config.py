"""Translates a Hugging Face config.json into our keys, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from MaxText import console
from MaxText.errors import Refusal
from MaxText.interop import comparison, hf_rope, nearest_family
from MaxText.model.architecture import build_spec
from MaxText.model.families import architectures
from MaxText.model.families.hf import Architecture, Fields, Keys, Multimodal, require
from MaxText.model.spec import HfScores, ModelSpec
from MaxText.pyconfig.config import build
from MaxText.pyconfig.files import defaults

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
    "xielu": "xielu",
}
_NEVER_SUPPORTED = ("add_cross_attention", "per_layer_config")
# Keys that are switched off by 0, where a config has null.
_ZERO_IS_NULL = (
    "sliding_window_size",
    "chunk_attn_window_size",
    "attn_logits_soft_cap",
    "final_logits_soft_cap",
    "q_lora_rank",
    "clip_qkv",
)
# The fields around a multimodal model's `text_config` that apply to its text model too.
TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_OF_THE_WHOLE = (*TOKEN_FIELDS, "quantization_config", "transformers_weights")
# Every field of a config.json that says what a layer is, or that another such field depends on.
_LAYER_FIELDS = {
    "num_hidden_layers",
    "layer_types",
    "sliding_window",
    "use_sliding_window",
    "no_rope_layers",
    "decoder_sparse_step",
    "mlp_only_layers",
    "moe_layers",
    "mlp_layer_types",
    "indexer_types",
}
_CONTEXT = "max_position_embeddings"
_TABLE = "n_positions"  # A table of learned positions is the context.
# These describe files that an export does not have.
_DROPPED = ("_name_or_path", "auto_map", "quantization_config", "transformers_weights")


@dataclasses.dataclass(frozen=True)
class HfConfig:
    """What a config.json says: our keys, and the conventions that converting the weights makes up for."""

    architecture: Architecture
    keys: Keys
    scores: HfScores

    @property
    def spec(self) -> ModelSpec:
        return build_spec(build(defaults() | self.keys), warns=False)


def multimodal(fields: Fields) -> Multimodal | None:
    """Returns how a multimodal model holds its text model. None for any other model."""
    kind = _kind(fields)
    wrapper = architectures()[kind].multimodal if kind else None
    return wrapper if wrapper and wrapper.model_type == fields["model_type"] else None


def text_model(fields: Fields) -> dict[str, Any]:
    """Returns the config of the text model alone, under the model_type and the field names of its `Architecture`."""
    kind = _kind(fields)
    if kind is None:
        return dict(fields)
    wrapper = multimodal(fields)
    if wrapper:
        require(isinstance(fields.get("text_config"), dict | None), fields, "text_config")
        outer = {
            field: fields[field] for field in _OF_THE_WHOLE + wrapper.outer_fields if fields.get(field) is not None
        }
        fields = (fields.get("text_config") or {}) | outer
    architecture = architectures()[kind]
    spellings = architecture.spellings
    renamed = {field: value for field, value in fields.items() if field not in spellings}
    renamed |= {usual: fields[other] for other, usual in spellings.items() if other in fields}  # As there, these win.
    return architecture.prepare(renamed | {"model_type": kind})


def for_file(fields: Fields, whole: Fields | None = None) -> dict[str, Any]:
    """The reverse of `text_model`. `whole` is the config of a multimodal model that is to hold the text model."""
    text = architectures()[fields["model_type"]].restore(dict(fields))
    if not whole:
        return text
    del text["architectures"]
    wrapper = multimodal(whole)
    assert wrapper
    repeated = [*(field for field in TOKEN_FIELDS if field in whole), *wrapper.outer_fields, "dtype", "torch_dtype"]
    kept = {field: value for field, value in whole.items() if field not in _DROPPED}
    return kept | {field: text[field] for field in repeated if field in text} | {"text_config": text}


def read(fields: Fields) -> HfConfig:
    """Returns what a config.json says. Raises `Refusal` for a setting that we do not compute."""
    fields = text_model(fields)
    architecture = _supported_architecture(fields)
    fields = architecture.with_usual(fields)
    keys = _plain_keys(fields, architecture)
    keys["mlp_activations"] = _activations(fields, architecture)
    if keys["logits_via_embedding"]:
        keys["normalize_embedding_logits"] = False
    if 0 < keys.get("trainable_position_size", 0) < defaults()["max_target_length"]:
        keys["max_target_length"] = keys["trainable_position_size"]
    if architecture.is_latent:
        require(
            fields.get("num_key_value_heads") in (None, keys["base_num_query_heads"]), fields, "num_key_value_heads"
        )
    keys = architecture.read(fields, keys)
    rotary_gain = 1.0
    if architecture.rope_theta and keys.get("use_rope", True):
        rope_keys, rotary_gain = hf_rope.read(fields, architecture, has_windows=bool(keys.get("sliding_window_size")))
        keys |= rope_keys
    query_scalar = keys.get("query_pre_attn_scalar") or keys.get("head_dim", 1)
    if architecture.query_scalar_field:
        query_scalar = fields[architecture.query_scalar_field]
    interleaved = fields.get("rope_interleave", True) if architecture.is_latent else architecture.interleaved
    query_scale = fields[architecture.score_scale_field] if architecture.score_scale_field else query_scalar**-0.5
    return HfConfig(architecture, keys, HfScores(query_scale, rotary_gain, interleaved))


def training_keys(fields: Fields) -> Keys:
    """Returns the keys with which a step changes the model's weights as it would in `transformers`."""
    theirs = read(fields)
    keys = theirs.keys
    fields = theirs.architecture.with_usual(fields)
    padding: Any = fields.get("pad_token_id")
    has_padding = isinstance(padding, int) and theirs.architecture.has_padding_idx
    implied = {"hf_weight_units": True, "padding_idx": padding % keys["vocab_size"] if has_padding else -1}
    if keys.get("num_experts", 1) > 1:
        is_balanced = fields.get("output_router_logits") and theirs.architecture.has_balance_loss
        implied["load_balance_loss_weight"] = fields.get("router_aux_loss_coef", 0.001) if is_balanced else 0.0
    if keys.get("routed_bias"):
        implied["routed_bias_update_rate"] = 0.0
    if keys.get("use_indexer"):
        implied["indexer_loss_scaling_factor"] = 0.0
    return implied


def write(keys: Mapping[str, Any], spec: ModelSpec, preferred: str = "") -> dict[str, Any]:
    """Returns the config.json of an architecture that computes the same as the model.

    Each architecture is tried: its config is written, read back, and compared. The `preferred` model_type comes
    first, and then those of the model's own family.
    """
    check_mixers(spec)
    settled = _settled_keys(keys, spec)
    heads = settled["base_num_query_heads"]
    own_first = sorted(architectures().items(), key=lambda item: item[1].keys["decoder_block"] != keys["decoder_block"])
    own_first.sort(key=lambda item: item[0] != preferred)
    lost_by_name = {}
    for kind, architecture in own_first:
        if "attention" in spec.mixers_by_name and architecture.is_latent != (keys["attention_type"] == "mla"):
            continue
        fields = architecture.write(_fields(kind, architecture, settled), spec)
        try:
            lost = comparison.differences(spec, read(for_file(fields)).spec)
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


def write_over(keys: Mapping[str, Any], spec: ModelSpec, source: Fields, context: int) -> dict[str, Any]:
    """Returns the model's config.json: what training changed, laid over the one that its weights came with.

    `source` is that one, or empty. `context` is the longest sequence that the weights are known to handle;
    RoPE scaling that came later may extend it.
    """
    new = write(keys, spec, preferred=source.get("model_type", ""))
    if new["model_type"] != source.get("model_type"):
        fields = new | {field: source[field] for field in TOKEN_FIELDS if field in source}
        return _with_context(fields, context, is_rope_new=True)

    # Both sides go through the same translation, so a field differs only if the model does.
    theirs = read(source)
    old = write(build(defaults() | theirs.keys).flat(), theirs.spec, preferred=new["model_type"])
    changed = {field: value for field, value in new.items() if value != old.get(field) and field != _CONTEXT}
    fields = {field: value for field, value in source.items() if field not in _DROPPED}
    if _sizes(spec) != _sizes(theirs.spec):  # A field that is left out, such as head_dim, may follow from the sizes.
        changed |= {field: new[field] for field in new.keys() - {_CONTEXT, *hf_rope.FIELDS}}
    is_rope_new = bool(changed.keys() & hf_rope.FIELDS)
    if theirs.architecture.rope_theta and (is_rope_new or any(mixer.rope for mixer in spec.mixers)):
        rope = {field: value for field, value in new.items() if field in hf_rope.FIELDS}
        if not is_rope_new:
            rope["rope_scaling"] = hf_rope.stated_scaling(source, theirs.architecture) or rope["rope_scaling"]
        rope["rope_scaling"] = hf_rope.with_idle_fields(rope["rope_scaling"], source, theirs.architecture)
        changed.pop("rope_scaling", None)
        if hf_rope.ORIGINAL in theirs.architecture.usual and hf_rope.ORIGINAL in source:
            rope.setdefault(hf_rope.ORIGINAL, source[hf_rope.ORIGINAL])
        fields = {field: value for field, value in fields.items() if field not in hf_rope.FIELDS} | rope
        fields[_CONTEXT] = new[_CONTEXT]
    if changed.keys() & _LAYER_FIELDS:  # These fields only make sense together.
        fields = {field: value for field, value in fields.items() if field not in _LAYER_FIELDS}
        fields |= {field: value for field, value in new.items() if field in _LAYER_FIELDS}
    if "num_nextn_predict_layers" in (*source, *new):
        fields["num_nextn_predict_layers"] = 0
    return _with_context(fields | changed | {"architectures": new["architectures"]}, context, is_rope_new)


def _sizes(spec: ModelSpec) -> list[Any]:
    """Returns what `grow` may have changed."""
    return [spec.embed, *((block.mixer.query_heads, block.mixer.cached_shapes, block.mlp) for block in spec.blocks)]


def context_length(fields: Fields) -> int:
    """Returns the longest sequence that a config.json allows."""
    architecture = architectures()[fields["model_type"]]
    return fields.get(_TABLE if _TABLE in architecture.fields else _CONTEXT) or architecture.context


def check_mixers(spec: ModelSpec) -> None:
    """Refuses a model with a token mixer that has no Hugging Face form, such as a plug-in's."""
    others = sorted({mixer.name for mixer in spec.mixers if not mixer.hf_layer_type})
    if others:
        raise Refusal(
            f"No Hugging Face model that maxloom reads or writes has the token mixer {others[0]}.\n"
            "Use Orbax checkpoints for this model; generate_param_only_checkpoint writes its weights as they are."
        )


def _with_context(fields: dict[str, Any], context: int, is_rope_new: bool) -> dict[str, Any]:
    if _TABLE in architectures()[fields["model_type"]].fields:
        return fields
    scaling = fields.get("rope_scaling") or {}
    is_stretched = is_rope_new and hf_rope.ORIGINAL in scaling
    return hf_rope.without_implied(fields | {_CONTEXT: max(context, fields[_CONTEXT]) if is_stretched else context})


def _kind(fields: Fields) -> str | None:
    """Returns the model_type of the architecture that reads a config. A multimodal model may have one of several."""
    stated = fields.get("model_type")
    text = fields.get("text_config")
    of_text = text.get("model_type") if isinstance(text, dict) else None
    for kind, architecture in architectures().items():
        if stated in (kind, *architecture.aliases):
            return kind
        if architecture.multimodal and stated == architecture.multimodal.model_type and of_text in (None, kind):
            return kind
    return None


def _supported_architecture(fields: Fields) -> Architecture:
    kind = str(fields.get("model_type"))
    if kind not in architectures():
        raise nearest_family.refusal(fields)
    architecture = architectures()[kind]
    for field in _NEVER_SUPPORTED:
        require(not fields.get(field), fields, field)
    require(fields.get("is_causal") is not False, fields, "is_causal")
    # With "vision", only the tokens of an image see later ones.
    require(fields.get("use_bidirectional_attention") in (None, False, "vision"), fields, "use_bidirectional_attention")
    quantization = fields.get("quantization_config") or {"quant_method": "fp8"}
    require(quantization.get("quant_method") in ("fp8", "mxfp4"), fields, "quantization_config")
    for field, value in architecture.only.items():
        require(fields.get(field, value) == value, fields, field)
    return architecture


def _plain_keys(fields: Fields, architecture: Architecture) -> Keys:
    """Returns the keys that the architecture's table gives, with a value for each field that is null."""
    keys = {key: fields.get(field, usual) for field, (key, usual) in architecture.fields.items()} | architecture.keys
    if fields.get("embd_pdrop", keys.get("dropout_rate")) != keys.get("dropout_rate"):
        console.warn_once(f"embd_pdrop is not kept: training drops embeddings at dropout_rate={keys['dropout_rate']}.")
    for field, (key, _) in architecture.fields.items():
        require(isinstance(keys[key], int | float | None), fields, field)
        has_fallback = key in ("base_mlp_dim", "base_num_kv_heads")
        if key.startswith(("base_", "query_pre")) and not has_fallback:
            require(keys[key], fields, field)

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
    require(name in _ACTIVATIONS and (name != "xielu" or usual == "xielu"), fields, field)
    return [_ACTIVATIONS[name], "linear"] if architecture.gated else [_ACTIVATIONS[name]]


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
    if architecture.query_scalar_field:
        fields[architecture.query_scalar_field] = keys["head_dim"]
    if architecture.score_scale_field:
        fields[architecture.score_scale_field] = keys["query_pre_attn_scalar"] ** -0.5
    return fields
