"""DeepSeek-V2 and V3, with Kimi K2, and GLM-4.5, which routes as they do."""

from typing import Any

from MaxText.model.families import Family, hf
from MaxText.model.mixers.attention import HF_LATENT_PARTS
from MaxText.model.spec import ModelSpec

_STORED_NAMES = {"MoeBlock_0": "DeepSeekMoeBlock_0/MoeBlock_0", "shared_experts": "DeepSeekMoeBlock_0/shared_experts"}
FAMILIES = {
    "deepseek": Family(fine_experts=True, shares_experts=True, stored_names=_STORED_NAMES),
    "glm4_moe": Family(
        {"fold_query_scale": False, "attention_output_bias": False},
        fine_experts=True,
        shares_experts=True,
        routed_score_func="sigmoid",
    ),
}


def _deepseek(**defaults: Any) -> hf.FieldTable:
    latent = hf.named(q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    return hf.named(**defaults) | latent | hf.BIAS | {"rms_norm_eps": ("normalization_layer_epsilon", 1e-6)}


def _read(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    if keys["n_routing_groups"] <= 1:
        keys = keys | {"n_routing_groups": -1, "topk_routing_group": -1}
    sparse = [layer for layer in hf.layers(keys) if layer >= keys["first_num_dense_layers"]]
    return hf.uniform_layers(fields, hf.with_experts(fields, keys, sparse, "n_routed_experts"))


def _read_v2(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    method = fields.get("topk_method", "greedy")
    hf.require(method in ("greedy", "group_limited_greedy"), fields, "topk_method")
    if method == "greedy":
        keys = keys | {"n_routing_groups": 1}
    return _read(fields, keys)


def _write_v2(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    return fields | {"topk_method": "group_limited_greedy" if fields["n_group"] > 1 else "greedy"}


def _write_without_mtp(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    return fields | {"num_nextn_predict_layers": 0}


_MLA = {"decoder_block": "deepseek", "attention_type": "mla"}
_PARTS = hf.ROUTED_PARTS | hf.feed_forward("shared_experts", "mlp.shared_experts") | HF_LATENT_PARTS
ARCHITECTURES = {
    "deepseek_v2": hf.Architecture(
        name="DeepseekV2ForCausalLM",
        fields=hf.sizes(vocab=102400, width=4096, mlp=11008, layers=32, heads=32)
        | {"mlp_bias": ("mlp_bias", False)}
        | _deepseek(
            n_routed_experts=64,
            num_experts_per_tok=None,
            moe_intermediate_size=1407,
            n_shared_experts=2,
            first_k_dense_replace=0,
            routed_scaling_factor=1.0,
            n_group=None,
            topk_group=None,
        ),
        keys=_MLA | {"routed_score_func": "softmax"},
        parts=_PARTS,
        only={"scoring_func": "softmax", "norm_topk_prob": False, "moe_layer_freq": 1},
        whole_heads=True,
        read=_read_v2,
        write=_write_v2,
    ),
    "deepseek_v3": hf.Architecture(
        name="DeepseekV3ForCausalLM",
        fields=hf.sizes(vocab=129280, width=7168, mlp=18432, layers=61, heads=128)
        | _deepseek(
            n_routed_experts=256,
            num_experts_per_tok=8,
            moe_intermediate_size=2048,
            n_shared_experts=1,
            first_k_dense_replace=3,
            routed_scaling_factor=2.5,
            n_group=8,
            topk_group=4,
            norm_topk_prob=True,
        ),
        keys=_MLA | {"routed_score_func": "sigmoid", "routed_bias": True},
        parts=_PARTS,
        only={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
        context=4096,
        aliases=("kimi_k2",),
        read=_read,
        write=_write_without_mtp,
    ),
    "glm4_moe": hf.Architecture(
        name="Glm4MoeForCausalLM",
        fields=hf.sizes(vocab=151552, width=4096, mlp=10944, layers=46, heads=96)
        | hf.gqa(kv_heads=8, head_dim=None, epsilon=1e-5)
        | hf.named(
            attention_bias=False,
            use_qk_norm=False,
            n_routed_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=1408,
            n_shared_experts=1,
            first_k_dense_replace=1,
            routed_scaling_factor=1.0,
            n_group=1,
            topk_group=1,
            norm_topk_prob=True,
        ),
        keys={"decoder_block": "glm4_moe", "partial_rotary_factor": 0.5, "routed_bias": True},
        parts=_PARTS,
        context=131072,
        usual={"num_nextn_predict_layers": 1},
        spellings={"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
        read=_read,
        write=_write_without_mtp,
        yarn_by_halves=True,
    ),
}
