"""A Hugging Face config.json to our keys, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from MaxText import console
from MaxText.convert import hf_rope
from MaxText.convert.hf_architectures import ARCHITECTURES, Architecture
from MaxText.errors import Refusal
from MaxText.model.families import model_spec
from MaxText.model.spec import ModelSpec
from MaxText.pyconfig.config import build
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.sections.model import ExpertKeys

_ACTIVATIONS = {name: name for name in ("silu", "relu", "sigmoid", "tanh", "linear")} | {
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu": "gelu_exact",
}
_NEVER = ("quantization_config", "add_cross_attention", "use_bidirectional_attention", "per_layer_config")
# Our values for which a config has null.
_UNSET = dict.fromkeys(["sliding_window_size", "attn_logits_soft_cap", "final_logits_soft_cap", "q_lora_rank"], 0)


@dataclasses.dataclass(frozen=True)
class Described:
    """What a config says."""

    architecture: Architecture
    keys: dict[str, Any]
    query_scale: float  # Of grouped-query attention.
    rotary_gain: float  # Of MLA's rotary scores, beyond what the keys give.
    interleaved: bool

    @property
    def spec(self) -> ModelSpec:
        config = build(defaults() | self.keys)
        return model_spec(config.model, config.positions, config.experts)


def read(fields: Mapping[str, Any]) -> Described:
    if not (architecture := ARCHITECTURES.get(kind := str(fields.get("model_type")))):
        raise Refusal(f"config.json has model_type={kind}; supported are: {', '.join(ARCHITECTURES)}.")
    for field in _NEVER:
        _require(not fields.get(field), fields, field)
    for field, value in architecture.only.items():
        _require(fields.get(field, value) == value, fields, field)
    keys = {key: fields.get(field, usual) for field, (key, usual) in architecture.fields.items()} | architecture.keys
    if fields.get("embd_pdrop", keys.get("dropout_rate")) != keys.get("dropout_rate"):
        console.warn_once(f"embd_pdrop is not kept: training drops embeddings at dropout_rate={keys['dropout_rate']}.")
    for field, (key, _) in architecture.fields.items():
        _require(isinstance(keys[key], int | float | None), fields, field)
    for field, key in ((field, key) for field, (key, _) in architecture.fields.items() if key.startswith("base_")):
        _require(keys[key] or key in ("base_mlp_dim", "base_num_kv_heads"), fields, field)

    width, heads, latent = keys["base_emb_dim"], keys["base_num_query_heads"], "kv_lora_rank" in keys
    derived = {"base_num_kv_heads": heads, "base_mlp_dim": 4 * width} | ({} if latent else {"head_dim": width // heads})
    keys = derived | {key: _UNSET.get(key) if value is None else value for key, value in keys.items()}
    keys = {key: derived.get(key, defaults()[key]) if value is None else value for key, value in keys.items()}
    keys["mlp_activations"] = _activations(fields, architecture)
    if keys["logits_via_embedding"]:
        keys["normalize_embedding_logits"] = architecture.gemma_style
    if 0 < keys.get("trainable_position_size", 0) < defaults()["max_target_length"]:
        keys["max_target_length"] = keys["trainable_position_size"]
    keys |= _layer_keys(fields, keys)
    if latent:
        keys = _deepseek_keys(fields, keys)
    rope, gain = hf_rope.read(fields, architecture) if architecture.rope_theta else ({}, 1.0)
    scalar = fields.get("query_pre_attn_scalar", 256) if kind == "gemma2" else keys.get("head_dim", 1)
    return Described(architecture, keys | rope, scalar**-0.5, gain, latent and fields.get("rope_interleave", True))


def write(keys: Mapping[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """The config of an architecture that computes the same, the model's own family first. Each try is read back."""
    attention, moe, traits = spec.blocks[0].attention, spec.blocks[-1].moe, _traits(spec)
    settled = {**keys, **traits, "base_num_decoder_layers": len(spec.blocks)}
    settled |= {"parallel_residual": spec.blocks[0].residual != "sequential", "num_experts": moe.experts if moe else 1}
    if not moe:  # DeepSeek's classes always describe experts, even where no layer has them.
        settled |= {"first_num_dense_layers": len(spec.blocks), "num_experts_per_tok": 1, "n_routing_groups": 1}
        settled |= {"topk_routing_group": 1, "norm_topk_prob": True}
    nearest: tuple[int, str, list[str]] | None = None
    own_first = sorted(ARCHITECTURES.items(), key=lambda item: item[1].keys["decoder_block"] != keys["decoder_block"])
    for kind, architecture in own_first:
        if ("kv_lora_rank" in architecture.fields) != bool(attention.latent):
            continue
        fields = _fields(kind, architecture, settled)
        try:
            lost = differences(spec, read(fields).spec)
        except Refusal:
            continue
        if architecture.whole_heads and spec.embed % attention.heads:
            lost.append(f"{attention.heads} heads in a width of {spec.embed}")
        if not lost:
            return fields
        nearest = nearest if nearest and nearest[0] <= len(lost) else (len(lost), architecture.name, lost)
    closest = f" The closest, {nearest[1]}, cannot have {', '.join(nearest[2])}." if nearest else ""
    raise Refusal(
        f"No architecture of transformers computes this model.{closest}\n"
        "generate_param_only_checkpoint writes the weights as they are."
    )


def differences(ours: ModelSpec, theirs: ModelSpec) -> list[str]:
    """What `ours` does differently, leaving out conventions that a change of the weights makes up for."""
    other = _traits(theirs)
    changed = {name: value for name, value in _traits(ours).items() if value != other.get(name)}
    return [name if " " in name else f"{name}={value}" for name, value in changed.items()]


def _require(supported: Any, fields: Mapping[str, Any], field: str) -> None:
    if not supported:
        raise Refusal(f"config.json has {field}={fields.get(field)!r:.80}, which is not supported.")


def _activations(fields: Mapping[str, Any], architecture: Architecture) -> list[str]:
    field, usual = architecture.activation
    name = fields.get(field) or usual
    _require(name in _ACTIVATIONS, fields, field)
    if (fields["model_type"], name) == ("gemma", "gelu"):  # The published configs mean the approximation.
        name = usual
    return [_ACTIVATIONS[name], *["linear"] * architecture.gated]


def _layer_keys(fields: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    layers, local = keys["base_num_decoder_layers"], keys.get("sliding_window_size")
    pattern = ["sliding_attention" if local else "full_attention"]
    if keys["decoder_block"] == "gemma2":
        _require(layers % 2 == 0, fields, "num_hidden_layers")
        _require(local, fields, "sliding_window")
        pattern, layers, local = [*pattern, "full_attention"], layers // 2, False
    _require(fields.get("layer_types") in (None, pattern * layers), fields, "layer_types")
    return {"base_num_decoder_layers": layers} | ({"attention_type": "local_sliding"} if local else {})


def _deepseek_keys(fields: Mapping[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    heads, method = keys["base_num_query_heads"], fields.get("topk_method", "greedy")
    _require(fields.get("num_key_value_heads") in (None, heads), fields, "num_key_value_heads")
    if keys["routed_score_func"] == "softmax":
        _require(method in ("greedy", "group_limited_greedy"), fields, "topk_method")
    if keys["n_routing_groups"] <= 1 or (keys["routed_score_func"], method) == ("softmax", "greedy"):
        keys |= {"n_routing_groups": -1, "topk_routing_group": -1}
    if keys["first_num_dense_layers"] >= keys["base_num_decoder_layers"]:
        return {key: value for key, value in keys.items() if key not in ExpertKeys.model_fields}
    _require(keys["num_experts"] > 1, fields, "n_routed_experts")
    return keys if keys["first_num_dense_layers"] else keys | {"base_mlp_dim": defaults()["base_mlp_dim"]}


def _fields(kind: str, architecture: Architecture, keys: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"architectures": [architecture.name], "model_type": kind}
    fields |= {
        field: None if keys[key] == _UNSET.get(key) else keys[key] for field, (key, _) in architecture.fields.items()
    }
    activation = keys["mlp_activations"][0]
    fields[architecture.activation[0]] = next(name for name, ours in _ACTIVATIONS.items() if ours == activation)
    if architecture.rope_theta:
        fields |= hf_rope.write(keys, architecture)
    if kind == "gemma2":
        fields["query_pre_attn_scalar"] = keys["head_dim"]
    if "kv_lora_rank" in fields:
        fields |= {"num_key_value_heads": keys["base_num_query_heads"]}
        grouping = "group_limited_greedy" if keys["n_routing_groups"] > 1 else "greedy"
        fields |= {"topk_method": grouping} if kind == "deepseek_v2" else {"num_nextn_predict_layers": 0}
    return fields


def _traits(spec: ModelSpec) -> dict[str, Any]:
    """All that settles the function, under the name of the key where there is one."""
    block, last = spec.blocks[0], spec.blocks[-1]
    attention, mlp, rope = block.attention, block.mlp or last.mlp, block.attention.rope
    activations = mlp.activations if mlp else (last.moe.activation, "linear") if last.moe else ()
    traits = {
        "vocab_size": spec.vocab_size,
        "base_emb_dim": spec.embed,
        "base_num_query_heads": attention.heads,
        "base_num_kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "base_mlp_dim": next(layer.hidden for layer in (None if block.moe else mlp, block.moe) if layer),
        "mlp_activations": [name.replace("swish", "silu") for name in activations],
        "mlp_bias": bool(mlp and mlp.bias),
        "attention_bias": attention.bias,
        "use_qk_norm": attention.qk_norm,
        "attn_logits_soft_cap": attention.soft_cap,
        "final_logits_soft_cap": spec.logits_soft_cap,
        "use_post_attn_norm": block.post_attention_norm,
        "use_post_ffw_norm": block.post_mlp_norm,
        "norm_type": "layer" if spec.norm.layer_norm else "rms",
        "normalization_layer_epsilon": spec.norm.epsilon,
        "trainable_position_size": spec.learned_positions,
        "use_untrainable_positional_embedding": spec.sinusoidal_positions,
        "logits_via_embedding": spec.tied_head,
        "residual": block.residual,
        "these layers and windows": [(bool(layer.moe), layer.attention.window) for layer in spec.blocks],
        "these rotary positions": rope and [f"{value:.9g}" for value in (*rope.frequencies, rope.amplitude)],
        "this latent attention": attention.latent and (attention.latent, f"{attention.query_scale:.9g}"),
    }
    if moe := last.moe:
        traits |= {
            "num_experts": moe.experts,
            "num_experts_per_tok": moe.top_k,
            "base_moe_mlp_dim": moe.hidden,
            "shared_experts": last.mlp.hidden // moe.hidden if last.mlp else 0,
            "routed_score_func": moe.score,
            "norm_topk_prob": moe.normalized,
            "routed_scaling_factor": moe.scale,
            "n_routing_groups": moe.groups,
            "topk_routing_group": moe.top_groups,
            "routed_bias": moe.biased or moe.score == "sigmoid",  # DeepSeek-V3 always has one, which may be 0.
        }
    return traits
