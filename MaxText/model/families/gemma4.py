"""Gemma 4's text model."""

from typing import Any

from MaxText.model.families import Family, hf
from MaxText.model.mixers.attention import FULL, SLIDING
from MaxText.model.spec import ModelSpec
from MaxText.model.weights import Joined

FAMILIES = {
    "gemma4": Family(
        auto={"use_qk_norm": True, "use_value_norm": True, "scale_embeddings": True},
        attention_pattern=("local_sliding",) * 5 + ("global",),
        fine_experts=True,
        separates_experts=True,
        scales_layers=True,
        has_rope_proportions=True,
    )
}

# Between `_prepare` and `_restore`, a config has these four fields, which its file keeps elsewhere.
_GLOBAL_SIZES = {"head_dim": "global_head_dim", "num_key_value_heads": "global_num_kv_heads"}
_PROPORTIONS = {FULL: "global_rope_proportion", SLIDING: "local_rope_proportion"}
_USUAL_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_FIELDS = (
    hf.sizes(vocab=262144, width=2304, mlp=9216, layers=30, heads=8, tied=True)
    | hf.gqa(kv_heads=4, head_dim=256)
    | hf.window(512)
    | hf.named(
        attention_bias=False,
        global_head_dim=0,
        global_num_kv_heads=0,
        global_rope_proportion=1.0,
        local_rope_proportion=1.0,
        num_kv_shared_layers=0,
        use_double_wide_mlp=False,
        hidden_size_per_layer_input=256,
        vocab_size_per_layer_input=262144,
    )
    | {"final_logit_softcapping": ("final_logits_soft_cap", None), "attention_k_eq_v": ("share_kv_projections", False)}
)
_EXPERT_FIELDS = {
    "num_experts": "num_experts",
    "top_k_experts": "num_experts_per_tok",
    "moe_intermediate_size": "base_moe_mlp_dim",
}


def _stated(fields: hf.Fields, field: str) -> Any:
    return fields.get(field, _FIELDS[field][1])


def _layer_types(fields: hf.Fields) -> list[str]:
    """As in `transformers`, the last layer is always a global one."""
    depth = hf.interval(fields, "num_hidden_layers", 30)
    types = fields.get("layer_types") or [SLIDING if (layer + 1) % 6 else FULL for layer in range(depth)]
    hf.require(isinstance(types, list), fields, "layer_types")
    return [*types[:-1], FULL]


def _global_sizes(fields: hf.Fields) -> dict[str, Any]:
    """Returns what the global layers have in place of `head_dim` and `num_key_value_heads`."""
    usual = {field: _stated(fields, field) for field in _GLOBAL_SIZES}
    if "per_layer_config" not in fields:
        kv_heads = fields.get("attention_k_eq_v") and fields.get("num_global_key_value_heads")
        return (
            usual
            | {"head_dim": fields.get("global_head_dim", 512)}
            | ({"num_key_value_heads": kv_heads} if kv_heads else {})
        )
    stated = fields["per_layer_config"] or {}
    is_table = isinstance(stated, dict) and all(
        str(layer).isdecimal() and isinstance(stated[layer], dict) for layer in stated
    )
    hf.require(is_table, fields, "per_layer_config")
    overrides = {int(layer): own for layer, own in stated.items()}
    types = _layer_types(fields)
    sizes = [usual | overrides.get(layer, {}) for layer in range(len(types))]
    by_type = {SLIDING: usual, FULL: {field: sizes[-1][field] for field in usual}}
    hf.require(sizes == [by_type.get(each, usual) for each in types], fields, "per_layer_config")
    return by_type[FULL]


def _prepare(fields: dict[str, Any]) -> dict[str, Any]:
    if _PROPORTIONS[FULL] in fields:
        return fields
    sizes = _global_sizes(fields)
    prepared = hf.without(fields, "per_layer_config", "num_global_key_value_heads")
    prepared |= {
        own: 0 if sizes[field] == _stated(fields, field) else sizes[field] for field, own in _GLOBAL_SIZES.items()
    }
    parameters = fields.get("rope_parameters") or _USUAL_ROPE
    hf.require(isinstance(parameters, dict), fields, "rope_parameters")
    parameters = dict(parameters)
    for layer_type, field in _PROPORTIONS.items():
        rope = dict(parameters.get(layer_type) or {})
        prepared[field] = 1.0
        if rope.get("rope_type") == "proportional":
            prepared[field] = rope.pop("partial_rotary_factor", 1.0)
            factor = rope.pop("factor", 1.0)
            rope |= {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
        if rope:
            parameters[layer_type] = rope
    return prepared | {"rope_parameters": parameters, "layer_types": _layer_types(fields)}


def _restore(fields: dict[str, Any]) -> dict[str, Any]:
    """The class reads its rotary settings only by layer type."""
    parameters = dict(fields["rope_parameters"])
    parameters[FULL] = parameters[FULL] | (fields.get("rope_scaling") or {})
    for layer_type, field in _PROPORTIONS.items():
        rope = parameters[layer_type]
        if fields[field] != 1 and rope.get("rope_type") in ("default", "linear"):
            parameters[layer_type] = rope | {"rope_type": "proportional", "partial_rotary_factor": fields[field]}
    sizes = {field: fields[own] or _stated(fields, field) for field, own in _GLOBAL_SIZES.items()}
    global_layers = [layer for layer, each in enumerate(_layer_types(fields)) if each == FULL]
    kept = hf.without(fields, "rope_scaling", "rope_theta", *_GLOBAL_SIZES.values(), *_PROPORTIONS.values())
    return kept | {
        "rope_parameters": parameters,
        "per_layer_config": {str(layer): sizes for layer in global_layers},
        # Earlier versions of `transformers` read these two instead.
        "global_head_dim": sizes["head_dim"],
        "num_global_key_value_heads": sizes["num_key_value_heads"],
    }


def _read(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    keys = hf.with_windows(fields, keys, [])
    if "local_sliding" not in keys["attention_pattern"]:
        del keys["local_rope_proportion"]
    if not keys["num_kv_shared_layers"]:
        del keys["use_double_wide_mlp"]
    if not keys["hidden_size_per_layer_input"] or keys["vocab_size_per_layer_input"] == keys["vocab_size"]:
        del keys["vocab_size_per_layer_input"]  # The table then grows with the vocabulary.
    if not fields.get("enable_moe_block"):
        return keys
    for field, key in _EXPERT_FIELDS.items():
        keys[key] = hf.interval(fields, field, 0)
    keys["base_shared_mlp_dim"] = keys["base_mlp_dim"]
    return hf.with_experts(fields, keys, hf.layers(keys), "num_experts")


def _write(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    fields = hf.write_windows(fields, spec) | {"enable_moe_block": bool(spec.moe)}
    fields["vocab_size_per_layer_input"] = fields["vocab_size_per_layer_input"] or spec.vocab_size
    first = spec.blocks[0]
    if first.moe and first.mlp:
        sizes = first.moe.experts, first.moe.top_k, first.moe.hidden
        fields |= dict(zip(_EXPERT_FIELDS, sizes, strict=True)) | {"intermediate_size": first.mlp.hidden}
    return fields


ARCHITECTURES = {
    "gemma4_text": hf.Architecture(
        name="Gemma4ForCausalLM",
        fields=_FIELDS,
        keys={
            "decoder_block": "gemma4",
            "use_post_attn_norm": True,
            "use_post_ffw_norm": True,
            "query_pre_attn_scalar": 1,
        },
        parts=hf.LLAMA_PARTS
        | hf.POST_NORMS
        | hf.feed_forward("shared_experts", "mlp")
        | dict.fromkeys(hf.EXPERT_INPUTS, "experts.gate_up_proj")
        | {
            "post_self_attention_layer_norm": "pre_feedforward_layernorm",
            "output_scale/factor": "layer_scalar",
            "MoeBlock_0/wo": "experts.down_proj",
            "MoeBlock_0/gate": "router.proj",
            "MoeBlock_0/gate/expert_scale": "router.per_expert_scale",
            "router_norm/scale": "router.scale",
            "pre_experts_norm": "pre_feedforward_layernorm_2",
            "post_experts_norm": "post_feedforward_layernorm_2",
            "post_shared_experts_norm": "post_feedforward_layernorm_1",
            "layer_input/gate": "per_layer_input_gate",
            "layer_input/projection": "per_layer_projection",
            "layer_input/norm": "post_per_layer_input_norm",
            "layer_inputs/embedding": "model.embed_tokens_per_layer",
            "layer_inputs/projection": "model.per_layer_model_projection",
            "layer_inputs/norm": "model.per_layer_projection_norm",
        },
        joined=(Joined(hf.EXPERT_INPUTS),),
        stacks_experts=True,
        stacks_outputs_first=True,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        rope_theta=1e6,
        local_rope_theta=10_000.0,
        context=131072,
        scales_embeddings=True,
        yarn_by_halves=True,
        multimodal=hf.Multimodal("gemma4", outer_fields=("tie_word_embeddings",)),
        read=_read,
        write=_write,
        prepare=_prepare,
        restore=_restore,
    )
}
