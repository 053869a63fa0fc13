"""DeepSeek-V2, V3 and V3.2, with Kimi K2, and GLM-4.5, GLM-4.7-Flash and GLM-5, which route as they do."""

from typing import Any

from MaxText.model.families import Family, hf
from MaxText.model.mixers.attention import HF_LATENT_PARTS, indexer
from MaxText.model.pattern import shortest_period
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
    keys = hf.with_routing_groups(keys)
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


def _read_listed(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    """Reads a config whose `mlp_layer_types` says which layers have experts. It wins over any count."""
    depth = len(hf.layers(keys))
    dense = keys.get("first_num_dense_layers", 1)
    types = fields.get("mlp_layer_types") or ["dense" if layer < dense else "sparse" for layer in range(depth)]
    hf.require(isinstance(types, list) and len(types) == depth, fields, "mlp_layer_types")
    sparse = [layer for layer, each in enumerate(types) if each == "sparse"]
    keys = hf.with_routing_groups(hf.without(keys, "first_num_dense_layers"))
    return hf.with_experts(fields, keys, sparse, "n_routed_experts")


def _write_listed(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    types = ["sparse" if block.moe else "dense" for block in spec.blocks]
    return _write_without_mtp(fields, spec) | {"mlp_layer_types": types}


def _read_sparse(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    hf.require(keys["q_lora_rank"], fields, "q_lora_rank")
    types = fields.get("layer_types") or []
    hf.require(all(each in ("indexed_attention", "deepseek_sparse_attention") for each in types), fields, "layer_types")
    return _read_listed(fields, keys)


def _index_share_pattern(fields: hf.Fields, keys: hf.Keys) -> str:
    """Returns F for each layer that has an indexer and S for each other. Three fields can say that."""
    field = "indexer_types" if fields.get("indexer_types") else "index_topk_pattern"
    stated = fields.get(field)
    if stated is None:
        interval = max(fields.get("index_topk_freq", 1), 1)
        offset = fields.get("index_skip_topk_offset", 2)
        stated = ["S" if max(layer - offset + 1, 0) % interval else "F" for layer in hf.layers(keys)]
        field = "index_skip_topk_offset"
    hf.require(isinstance(stated, str | list) and len(stated) >= len(hf.layers(keys)), fields, field)
    pattern = "".join({"full": "F", "shared": "S"}.get(each, str(each)) for each in stated[: len(hf.layers(keys))])
    hf.require(pattern[0] == "F" and set(pattern) <= {"F", "S"}, fields, field)
    return pattern[: shortest_period(pattern)]


def _read_glm5(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    pattern = _index_share_pattern(fields, keys)
    if "S" in pattern:
        keys = keys | {"use_index_share": True, "index_share_pattern": pattern}
    return _read_sparse(fields, keys)


def _write_glm5(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    types = ["full" if mixer.index_dim else "shared" for mixer in spec.mixers]
    return _write_listed(fields, spec) | {"indexer_types": types}


def _indexer(heads: int) -> hf.FieldTable:
    return {
        "index_n_heads": ("indexer_n_heads", heads),
        "index_head_dim": ("indexer_head_dim", 128),
        "index_topk": ("indexer_topk", 2048),
    }


def _glm_latent(query_rank: int) -> hf.FieldTable:
    sizes = hf.named(q_lora_rank=query_rank, qk_nope_head_dim=192, v_head_dim=256)
    return sizes | {"rms_norm_eps": ("normalization_layer_epsilon", 1e-5)}


_V3_FIELDS = hf.sizes(vocab=129280, width=7168, mlp=18432, layers=61, heads=128) | _deepseek(
    n_routed_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=2048,
    n_shared_experts=1,
    first_k_dense_replace=3,
    routed_scaling_factor=2.5,
    n_group=8,
    topk_group=4,
    norm_topk_prob=True,
)
_MLA = {"decoder_block": "deepseek", "attention_type": "mla"}
_V3_KEYS = _MLA | {"routed_score_func": "sigmoid", "routed_bias": True}
_V3_ONLY = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_ONE_MTP_LAYER = {"num_nextn_predict_layers": 1}
_EXPERT_COUNTS = dict.fromkeys(("num_local_experts", "num_experts"), "n_routed_experts")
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
        only={"scoring_func": "softmax", "norm_topk_prob": False, "moe_layer_freq": 1, "rope_interleave": True},
        whole_heads=True,
        read=_read_v2,
        write=_write_v2,
    ),
    "deepseek_v3": hf.Architecture(
        name="DeepseekV3ForCausalLM",
        fields=_V3_FIELDS,
        keys=_V3_KEYS,
        parts=_PARTS,
        only=_V3_ONLY,
        context=4096,
        aliases=("kimi_k2",),
        read=_read,
        write=_write_without_mtp,
    ),
    "deepseek_v32": hf.Architecture(
        name="DeepseekV32ForCausalLM",
        fields=_V3_FIELDS | _indexer(heads=64),
        keys=_V3_KEYS | {"use_indexer": True},
        parts=_PARTS | indexer.HF_PARTS,
        only=_V3_ONLY | {"rope_interleave": True, "indexer_rope_interleave": False},
        context=163840,
        usual=_ONE_MTP_LAYER,
        spellings=_EXPERT_COUNTS,
        read=_read_sparse,
        write=_write_listed,
    ),
    "glm_moe_dsa": hf.Architecture(
        name="GlmMoeDsaForCausalLM",
        fields=_V3_FIELDS
        | hf.sizes(vocab=154880, width=6144, mlp=12288, layers=78, heads=64)
        | hf.named(n_group=1, topk_group=1)
        | _glm_latent(query_rank=2048)
        | _indexer(heads=32),
        keys=_V3_KEYS | {"use_indexer": True, "indexer_rope_interleave": True},
        parts=_PARTS | indexer.HF_PARTS,
        only=_V3_ONLY | {"rope_interleave": True, "indexer_rope_interleave": True},
        context=202752,
        usual=_ONE_MTP_LAYER,
        spellings=_EXPERT_COUNTS,
        read=_read_glm5,
        write=_write_glm5,
    ),
    "glm4_moe_lite": hf.Architecture(
        name="Glm4MoeLiteForCausalLM",
        fields=hf.sizes(vocab=154880, width=2048, mlp=10240, layers=47, heads=20)
        | _deepseek(
            n_routed_experts=64,
            num_experts_per_tok=4,
            moe_intermediate_size=1536,
            n_shared_experts=1,
            routed_scaling_factor=1.8,
            n_group=1,
            topk_group=1,
            norm_topk_prob=True,
        )
        | _glm_latent(query_rank=768),
        keys=_V3_KEYS,
        parts=_PARTS,
        only=_V3_ONLY,
        context=202752,
        usual=_ONE_MTP_LAYER,
        spellings={"num_local_experts": "n_routed_experts", "head_dim": "qk_rope_head_dim"},
        read=lambda fields, keys: hf.uniform_layers(fields, _read_listed(fields, keys)),
        write=_write_listed,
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
        usual=_ONE_MTP_LAYER,
        spellings={"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
        read=_read,
        write=_write_without_mtp,
        yarn_by_halves=True,
    ),
}
