"""Qwen2, Qwen3, Qwen3-MoE, Qwen3-Next and Qwen3.5, and SmolLM3, whose windows are switched as Qwen's are."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from MaxText.model.families import Family, hf, hybrids
from MaxText.model.families.files import FileNames, Pieces
from MaxText.model.mixers import delta_net
from MaxText.model.mixers.attention import FULL, SLIDING
from MaxText.model.mixers.recurrent import LINEAR
from MaxText.model.spec import ModelSpec
from MaxText.model.weights import Joined

_GATED_HYBRID = Family(
    {"use_qk_norm": True, "zero_centered_gamma": True, "attention_output_gate": True, "shared_expert_gate": True},
    token_mixers=("gated_delta_net",) * 3 + ("attention",),
    fine_experts=True,
    shares_experts=True,
)
FAMILIES = {
    "qwen2": Family({"fold_query_scale": False, "attention_bias": True, "attention_output_bias": False}),
    "qwen3": Family({"use_qk_norm": True}),
    "qwen3_moe": Family({"use_qk_norm": True}, fine_experts=True),
    "qwen3_next": _GATED_HYBRID,
    "qwen3_5": _GATED_HYBRID,
    "smollm3": Family({"fold_query_scale": False}),
}


def _switched(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    if fields["use_sliding_window"]:
        return keys
    return hf.without(keys, "sliding_window_size")


def _with_windows(fields: hf.Fields, keys: hf.Keys, usually_sliding: Sequence[int]) -> hf.Keys:
    if not (fields["use_sliding_window"] and keys["sliding_window_size"]):
        usually_sliding = []
    keys = hf.with_windows(fields, keys, [layer for layer in hf.layers(keys) if layer not in usually_sliding])
    if keys["attention_pattern"] == ["global"]:  # These families have no pattern to override.
        del keys["attention_pattern"]
    return keys


def _with_experts(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    dense = hf.numbers(fields, "mlp_only_layers")
    sparse = hf.every(hf.interval(fields, "decoder_sparse_step", 1), keys) if keys["num_experts"] else []
    return hf.with_experts(fields, keys, [layer for layer in sparse if layer not in dense], "num_experts")


def _read_dense(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    later_layers = [layer for layer in hf.layers(keys) if layer >= fields["max_window_layers"]]
    return _with_windows(fields, _switched(fields, keys), later_layers)


def _read_moe(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    return _with_experts(fields, hf.uniform_layers(fields, _switched(fields, keys)))


def _read_next(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    for field, (_, usual) in delta_net.HF_FIELDS.items():
        hf.require(fields.get(field, usual), fields, field)
    usually_full = hf.every(hf.interval(fields, "full_attention_interval", 4), keys)
    pattern = hf.layer_pattern(fields, keys, LINEAR, usually_full)
    keys = keys | {"token_mixers": ["attention" if each == FULL else "gated_delta_net" for each in pattern]}
    if LINEAR not in pattern:
        keys = hf.without(keys, "gdn_")
    return _with_experts(fields, keys)


def _read_3_5(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    usually_full = hf.every(hf.interval(fields, "full_attention_interval", 4), keys)
    return hybrids.with_layer_types(fields, keys, "gated_delta_net", usually_full)


def _read_3_5_moe(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    return hf.with_experts(fields, _read_3_5(fields, keys), hf.layers(keys), "num_experts")


def _read_smollm(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    unrotated = hf.unrotated_layers(fields, keys)
    return hf.with_unrotated(_with_windows(fields, keys, unrotated), unrotated)


def _window_switch(spec: ModelSpec) -> dict[str, Any]:
    return {"use_sliding_window": SLIDING in hf.layer_types(spec, SLIDING)}


def _dense_layers(spec: ModelSpec) -> dict[str, Any]:
    dense = [layer for layer, block in enumerate(spec.blocks) if not block.moe]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


def _write_dense(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    return fields | {"layer_types": hf.layer_types(spec, SLIDING)} | _window_switch(spec)


def _write_moe(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    return fields | _window_switch(spec) | _dense_layers(spec)


def _write_next(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    return hybrids.write_layer_types(fields, spec) | _dense_layers(spec)


def _write_smollm(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    return _write_dense(fields, spec) | {"no_rope_layers": [int(bool(mixer.rope)) for mixer in spec.mixers]}


_QWEN_WINDOWS = {"use_sliding_window": False, "max_window_layers": 28}
_GATED_QUERY = ("self_attention/query", "self_attention/output_gate")
_GATED_PARTS = dict.fromkeys(_GATED_QUERY, "self_attn.q_proj")
_SHARED_PARTS = hf.feed_forward("shared_experts", "mlp.shared_expert") | {
    "shared_expert_gate": "mlp.shared_expert_gate"
}
_SHARED_WIDTH = {"shared_expert_intermediate_size": ("base_shared_mlp_dim", 512)}
_NEXT_INPUTS = (*delta_net.QKV, "linear_attention/output_gate")
_NEXT_RATES = ("linear_attention/strength", "linear_attention/decay")
_QWEN3_5 = hf.Architecture(
    name="Qwen3_5ForCausalLM",
    fields=hf.sizes(vocab=248320, width=4096, mlp=12288, layers=32, heads=16)
    | hf.gqa(kv_heads=4, head_dim=256)
    | hf.BIAS
    | delta_net.HF_FIELDS,
    keys={"decoder_block": "qwen3_5", "partial_rotary_factor": 0.25},
    parts=hf.LLAMA_PARTS
    | _GATED_PARTS
    | dict.fromkeys(delta_net.QKV, "linear_attn.in_proj_qkv")
    | delta_net.hf_parts(
        output_gate="in_proj_z", strength="in_proj_b", decay="in_proj_a", output_norm="norm", out="out_proj"
    ),
    joined=(Joined(_GATED_QUERY, by="head"), Joined(delta_net.QKV), delta_net.HF_CONVOLUTION),
    only={"hidden_act": "silu"},  # Its convolution uses the same one.
    context=32768,
    zero_centered=True,
    # The sections give channels to an image's time, height and width. For text, all three are the token's position.
    idle_rope_fields=("mrope_section", "mrope_interleaved"),
    multimodal=hf.Multimodal("qwen3_5", outer_fields=("tie_word_embeddings",)),
    also_read=("full_attention_interval",),
    read=_read_3_5,
    write=hybrids.write_layer_types,
    yarn_by_halves=True,
)
ARCHITECTURES = {
    "qwen2": hf.Architecture(
        name="Qwen2ForCausalLM",
        fields=hf.sizes(vocab=151936, width=4096, mlp=22016, layers=32, heads=32)
        | hf.gqa(kv_heads=32, head_dim=None)
        | hf.window(4096),
        keys={"decoder_block": "qwen2"},
        context=32768,
        usual=_QWEN_WINDOWS,
        read=_read_dense,
        write=_write_dense,
        yarn_by_halves=True,
    ),
    "qwen3": hf.Architecture(
        name="Qwen3ForCausalLM",
        fields=hf.sizes(vocab=151936, width=4096, mlp=22016, layers=32, heads=32)
        | hf.gqa(kv_heads=32, head_dim=128)
        | hf.BIAS
        | hf.window(4096),
        keys={"decoder_block": "qwen3"},
        context=32768,
        usual=_QWEN_WINDOWS,
        read=_read_dense,
        write=_write_dense,
    ),
    "qwen3_moe": hf.Architecture(
        name="Qwen3MoeForCausalLM",
        fields=hf.sizes(vocab=151936, width=2048, mlp=6144, layers=24, heads=32)
        | hf.gqa(kv_heads=4, head_dim=None)
        | hf.BIAS
        | hf.window(4096)
        | hf.named(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=False),
        keys={"decoder_block": "qwen3_moe"},
        parts=hf.ROUTED_PARTS,
        context=32768,
        usual={"use_sliding_window": False},
        spellings={"num_local_experts": "num_experts"},
        read=_read_moe,
        write=_write_moe,
        yarn_by_halves=True,
        has_balance_loss=True,
    ),
    "qwen3_next": hf.Architecture(
        name="Qwen3NextForCausalLM",
        fields=hf.sizes(vocab=151936, width=2048, mlp=5632, layers=48, heads=16)
        | hf.gqa(kv_heads=2, head_dim=256)
        | hf.BIAS
        | hf.named(num_experts=512, num_experts_per_tok=10, moe_intermediate_size=512, norm_topk_prob=True)
        | _SHARED_WIDTH
        | delta_net.HF_FIELDS,
        keys={"decoder_block": "qwen3_next", "partial_rotary_factor": 0.25},
        parts=hf.ROUTED_PARTS
        | _SHARED_PARTS
        | _GATED_PARTS
        | dict.fromkeys(_NEXT_INPUTS, "linear_attn.in_proj_qkvz")
        | delta_net.hf_parts(strength="in_proj_ba", decay="in_proj_ba", output_norm="norm", out="out_proj"),
        joined=(
            Joined(_GATED_QUERY, by="head"),
            Joined(_NEXT_INPUTS, by="head"),
            Joined(_NEXT_RATES, by="head", heads_of=_NEXT_INPUTS[0]),
            delta_net.HF_CONVOLUTION,
        ),
        only={"hidden_act": "silu"},  # Its convolution uses the same one.
        context=32768,
        zero_centered=True,
        read=_read_next,
        write=_write_next,
        yarn_by_halves=True,
        has_balance_loss=True,
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": dataclasses.replace(
        _QWEN3_5,
        name="Qwen3_5MoeForCausalLM",
        fields=hf.without(hf.sizes(vocab=248320, width=2048, mlp=0, layers=40, heads=16), "intermediate_size")
        | hf.gqa(kv_heads=2, head_dim=256)
        | hf.BIAS
        | hf.named(num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512)
        | _SHARED_WIDTH
        | delta_net.HF_FIELDS,
        parts=_QWEN3_5.parts | _SHARED_PARTS | hf.stacked_experts("mlp") | {"MoeBlock_0/gate": "mlp.gate"},
        joined=(*_QWEN3_5.joined, Joined(hf.EXPERT_INPUTS)),
        stacks_experts=True,
        stacks_outputs_first=True,
        files=FileNames(pieces=Pieces.of_experts("gate_proj", "up_proj", "down_proj"), exports_pieces=False),
        multimodal=hf.Multimodal("qwen3_5_moe", outer_fields=("tie_word_embeddings",)),
        read=_read_3_5_moe,
        has_balance_loss=True,
    ),
    "smollm3": hf.Architecture(
        name="SmolLM3ForCausalLM",
        fields=hf.sizes(vocab=128256, width=2048, mlp=11008, layers=36, heads=16, tied=True)
        | hf.gqa(kv_heads=4, head_dim=None)
        | hf.window(None)
        | hf.named(attention_bias=False, mlp_bias=False),
        keys={"decoder_block": "smollm3"},
        rope_theta=2e6,
        context=32768,
        usual={"use_sliding_window": False, "no_rope_layer_interval": 4},
        read=_read_smollm,
        write=_write_smollm,
        yarn_by_halves=True,
    ),
}
