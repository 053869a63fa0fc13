"""Llama, Mistral and Mixtral, and MaxText's `default` block."""

from MaxText.model.families import Family, hf

FAMILIES = {
    "default": Family(
        residual="parallel_shared_norm", stored_names={"pre_self_attention_layer_norm": "pre_self_attention_norm"}
    ),
    "llama2": Family(),
    "mistral": Family(),
    "mixtral": Family(),
}

ARCHITECTURES = {
    "llama": hf.Architecture(
        name="LlamaForCausalLM",
        fields=hf.sizes(vocab=32000, width=4096, mlp=11008, layers=32, heads=32)
        | hf.gqa(kv_heads=None, head_dim=None)
        | hf.BIAS
        | {"mlp_bias": ("mlp_bias", False)},
        keys={"decoder_block": "llama2"},
        whole_heads=True,
        export_order=1,
    ),
    "mistral": hf.Architecture(
        name="MistralForCausalLM",
        fields=hf.sizes(vocab=32000, width=4096, mlp=14336, layers=32, heads=32)
        | hf.gqa(kv_heads=8, head_dim=None)
        | {"sliding_window": ("sliding_window_size", 4096)},
        keys={"decoder_block": "mistral"},
        context=131072,
        export_order=2,
    ),
    "mixtral": hf.Architecture(
        name="MixtralForCausalLM",
        fields=hf.sizes(vocab=32000, width=4096, mlp=14336, layers=32, heads=32)
        | hf.gqa(kv_heads=8, head_dim=None, epsilon=1e-5)
        | {
            "sliding_window": ("sliding_window_size", None),
            "num_local_experts": ("num_experts", 8),
            "num_experts_per_tok": ("num_experts_per_tok", 2),
        },
        keys={"decoder_block": "mistral"},
        context=131072,
        parts=hf.LLAMA_PARTS
        | {
            "MoeBlock_0/gate": "block_sparse_moe.gate",
            "MoeBlock_0/wi_0": "block_sparse_moe.experts.{}.w1",
            "MoeBlock_0/wi_1": "block_sparse_moe.experts.{}.w3",
            "MoeBlock_0/wo": "block_sparse_moe.experts.{}.w2",
        },
        only={"router_jitter_noise": 0.0},
        rope_theta=1e6,
        has_balance_loss=True,
        export_order=3,
    ),
}
