"""gpt-oss."""

from MaxText.model.families import Family, hf
from MaxText.model.weights import Joined

_ACTIVATIONS = ("quick_gelu", "linear_plus_one")
FAMILIES = {
    "gpt_oss": Family(
        auto={"fold_query_scale": False, "attention_bias": True, "routed_mlp_bias": True, "router_logit_bias": True},
        attention_pattern=("local_sliding", "global"),
        fine_experts=True,
        # MaxText's block reads these keys in the same way.
        learns_routed_bias=True,
        activations={("silu", "linear"): _ACTIVATIONS, ("sigmoid", "linear"): _ACTIVATIONS},
    )
}


def _read(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    hf.require(keys["mlp_activations_limit"] > 0, fields, "swiglu_limit")  # They have no value that switches it off.
    keys = hf.with_windows(fields, keys, hf.every(2, keys))
    return hf.with_experts(fields, keys, hf.layers(keys), "num_local_experts")


ARCHITECTURES = {
    "gpt_oss": hf.Architecture(
        name="GptOssForCausalLM",
        fields=hf.sizes(vocab=201088, width=2880, mlp=2880, layers=36, heads=64)
        | hf.gqa(kv_heads=8, head_dim=64, epsilon=1e-5)
        | hf.window(128)
        | hf.named(attention_bias=True, num_local_experts=128, num_experts_per_tok=4)
        | {"intermediate_size": ("base_moe_mlp_dim", 2880), "swiglu_limit": ("mlp_activations_limit", 7.0)},
        keys={"decoder_block": "gpt_oss", "attention_sink": True, "mlp_activations": list(_ACTIVATIONS)},
        parts=hf.LLAMA_PARTS | hf.stacked_experts("mlp") | {"self_attention/sinks": "self_attn.sinks"},
        joined=(Joined(hf.EXPERT_INPUTS, by="channel"),),
        stacks_experts=True,
        only={"swiglu_alpha": 1.702},
        rope_theta=150_000.0,
        context=131072,
        usual={
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            }
        },
        spellings={"num_experts": "num_local_experts"},
        read=_read,
        write=hf.write_windows,
        yarn_by_halves=True,
        has_balance_loss=True,
    ),
}
