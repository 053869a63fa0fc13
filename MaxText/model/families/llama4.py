"""Llama 4's text model."""

from typing import Any

from MaxText.model.families import Family, hf
from MaxText.model.mixers.attention import CHUNKED
from MaxText.model.spec import ModelSpec
from MaxText.model.weights import Joined

FAMILIES = {
    "llama4": Family(
        {
            "fold_query_scale": False,
            "qk_norm_type": "weightless",
            "routed_weight_on_input": True,
            "norm_topk_prob": False,
        },
        chunks_rotary_layers=True,
        fine_experts=True,
        shares_experts=True,
        routed_score_func="sigmoid",
    )
}


def _read(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    unrotated = hf.unrotated_layers(fields, keys)
    usually_full = unrotated if keys["chunk_attn_window_size"] else hf.layers(keys)
    keys = hf.with_unrotated(hf.with_windows(fields, keys, usually_full, CHUNKED), unrotated)
    if not (unrotated and keys["temperature_tuning"]):
        keys = hf.without(keys, "temperature_tuning")
    if fields.get("moe_layers") is None:
        sparse = hf.every(hf.interval(fields, "interleave_moe_layer_step", 1), keys)
    else:
        sparse = [layer for layer in hf.layers(keys) if layer in hf.numbers(fields, "moe_layers")]
    return hf.with_experts(fields, keys, sparse, "num_local_experts")


def _write(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    return fields | {
        "layer_types": hf.layer_types(spec, CHUNKED),
        "no_rope_layers": [int(bool(mixer.rope)) for mixer in spec.mixers],
        "moe_layers": [layer for layer, block in enumerate(spec.blocks) if block.moe],
    }


ARCHITECTURES = {
    "llama4_text": hf.Architecture(
        name="Llama4ForCausalLM",
        fields=hf.sizes(vocab=202048, width=5120, mlp=16384, layers=48, heads=40)
        | hf.gqa(kv_heads=8, head_dim=128, epsilon=1e-5)
        | hf.named(attention_bias=False, use_qk_norm=True, num_local_experts=16, num_experts_per_tok=1)
        | {
            "attention_chunk_size": ("chunk_attn_window_size", 8192),
            "attn_temperature_tuning": ("temperature_tuning", True),
            "attn_scale": ("temperature_tuning_scale", 0.1),
            "floor_scale": ("temperature_tuning_interval", 8192),
            "intermediate_size": ("base_moe_mlp_dim", 8192),
            "intermediate_size_mlp": ("base_mlp_dim", 16384),
        },
        keys={"decoder_block": "llama4"},
        parts=hf.LLAMA_PARTS
        | hf.feed_forward("mlp", "feed_forward")
        | hf.feed_forward("shared_experts", "feed_forward.shared_expert")
        | hf.stacked_experts("feed_forward"),
        joined=(Joined(hf.EXPERT_INPUTS),),
        stacks_experts=True,
        rope_theta=500_000.0,
        context=131072,
        interleaved=True,
        usual={"no_rope_layer_interval": 4},
        multimodal=hf.Multimodal("llama4", "language_model.model."),
        peft_swaps_experts=True,
        read=_read,
        write=_write,
    ),
}
