"""OLMoE, MiniMax-M2 and Qwen2-MoE: grouped-query attention with fine experts."""

from typing import Any

from MaxText.model.families import Family, hf
from MaxText.model.mixers.attention import SLIDING
from MaxText.model.spec import ModelSpec

_NORM_OF_ALL_HEADS = {"use_qk_norm": True, "qk_norm_type": "all_heads"}
_QWEN = {"fold_query_scale": False, "attention_bias": True, "attention_output_bias": False, "shared_expert_gate": True}
FAMILIES = {
    "olmoe": Family(_NORM_OF_ALL_HEADS, fine_experts=True, routed_score_func="softmax"),
    "minimax_m2": Family(_NORM_OF_ALL_HEADS, fine_experts=True, routed_score_func="sigmoid"),
    "qwen2_moe": Family(_QWEN, fine_experts=True, shares_experts=True, routed_score_func="softmax"),
}


def _read_all_sparse(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    count_field = "num_experts" if "num_experts" in fields else "num_local_experts"
    return hf.with_experts(fields, hf.uniform_layers(fields, keys), hf.layers(keys), count_field)


def _prepare_minimax(fields: dict[str, Any]) -> dict[str, Any]:
    """The published files count the rotary channels. A `partial_rotary_factor` wins over that."""
    if fields.get("rotary_dim") is None:
        return fields
    factor = hf.interval(fields, "rotary_dim", 0) / hf.interval(fields, "head_dim", 128)
    return {"partial_rotary_factor": factor} | hf.without(fields, "rotary_dim")


def _restore_minimax(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"rotary_dim": int(fields["partial_rotary_factor"] * fields.get("head_dim", 128))}


def _read_qwen(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    usually_full = list(hf.layers(keys))
    if fields["use_sliding_window"]:
        usually_full = [layer for layer in usually_full if layer % 2 or layer >= fields["max_window_layers"]]
    else:
        keys = hf.without(keys, "sliding_window_size")
    keys = hf.with_windows(fields, keys, usually_full)
    dense = hf.numbers(fields, "mlp_only_layers")
    sparse = hf.every(hf.interval(fields, "decoder_sparse_step", 1), keys) if keys["num_experts"] else []
    return hf.with_experts(fields, keys, [layer for layer in sparse if layer not in dense], "num_experts")


def _write_qwen(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    types = hf.layer_types(spec, SLIDING)
    return fields | {
        "layer_types": types,
        "use_sliding_window": SLIDING in types,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer, block in enumerate(spec.blocks) if not block.moe],
    }


ARCHITECTURES = {
    "olmoe": hf.Architecture(
        name="OlmoeForCausalLM",
        fields=hf.sizes(vocab=50304, width=2048, mlp=2048, layers=16, heads=16)
        | hf.named(attention_bias=False, clip_qkv=None, num_experts=64, num_experts_per_tok=8, norm_topk_prob=False)
        | {
            "intermediate_size": ("base_moe_mlp_dim", 2048),
            "num_key_value_heads": ("base_num_kv_heads", None),
            "rms_norm_eps": ("normalization_layer_epsilon", 1e-5),
        },
        keys={"decoder_block": "olmoe"},
        parts=hf.ROUTED_PARTS,
        only={"sliding_window": None},  # Only some of the kernels of `transformers` would apply it.
        context=4096,
        whole_heads=True,
        usual={"router_aux_loss_coef": 0.01},
        spellings={"num_local_experts": "num_experts"},
        read=_read_all_sparse,
        yarn_by_halves=True,
        has_balance_loss=True,
    ),
    "minimax_m2": hf.Architecture(
        name="MiniMaxM2ForCausalLM",
        fields=hf.sizes(vocab=200064, width=3072, mlp=1536, layers=62, heads=48)
        | hf.gqa(kv_heads=8, head_dim=128)
        | hf.named(num_local_experts=256, num_experts_per_tok=8)
        | {"intermediate_size": ("base_moe_mlp_dim", 1536)},
        keys={"decoder_block": "minimax_m2", "routed_bias": True, "partial_rotary_factor": 1.0},
        parts=hf.LLAMA_PARTS
        | hf.MIXTRAL_EXPERTS
        | {"MoeBlock_0/gate/bias": "block_sparse_moe.e_score_correction_bias"},
        # But for the first, the publisher's own code reads these, and `transformers` assumes them.
        only={
            "router_jitter_noise": 0.0,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "use_qk_norm": True,
            "qk_norm_type": "per_layer",
            "shared_intermediate_size": 0,
            "sliding_window": None,
        },
        rope_theta=5e6,
        context=196608,
        spellings={"num_experts": "num_local_experts"},
        read=_read_all_sparse,
        prepare=_prepare_minimax,
        restore=_restore_minimax,
        yarn_by_halves=True,
        has_balance_loss=True,
    ),
    "qwen2_moe": hf.Architecture(
        name="Qwen2MoeForCausalLM",
        fields=hf.sizes(vocab=151936, width=2048, mlp=5632, layers=24, heads=16)
        | hf.gqa(kv_heads=16, head_dim=None)
        | hf.window(4096)
        | hf.named(num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408, norm_topk_prob=False)
        | {"qkv_bias": ("attention_bias", True), "shared_expert_intermediate_size": ("base_shared_mlp_dim", 5632)},
        keys={"decoder_block": "qwen2_moe"},
        parts=hf.ROUTED_PARTS
        | hf.feed_forward("shared_experts", "mlp.shared_expert")
        | {"shared_expert_gate": "mlp.shared_expert_gate"},
        context=32768,
        usual={"use_sliding_window": False, "max_window_layers": 28},
        read=_read_qwen,
        write=_write_qwen,
        yarn_by_halves=True,
        has_balance_loss=True,
    ),
}
