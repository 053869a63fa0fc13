"""Llama, Mistral, Mixtral, Phi-3 and Phi-4, Seed-OSS, Apertus, and MaxText's `default` block."""

from MaxText.model.families import Family, hf
from MaxText.model.mixers.attention import QKV
from MaxText.model.weights import Joined

_DEFAULT_NAMES = {"pre_self_attention_layer_norm": "pre_self_attention_norm"}
FAMILIES = {
    "default": Family(residual="parallel_shared_norm", stored_names=_DEFAULT_NAMES),
    "llama2": Family(),
    "mistral": Family(),
    "mixtral": Family(),
    "phi3": Family({"fold_query_scale": False}),
    "seed_oss": Family(
        {"fold_query_scale": False, "attention_bias": True, "attention_output_bias": False}, drops_embeddings=False
    ),
    "apertus": Family({"use_qk_norm": True}),
}

_MLP_INPUTS = ("mlp/wi_0", "mlp/wi_1")
ARCHITECTURES = {
    "llama": hf.Architecture(
        name="LlamaForCausalLM",
        fields=hf.sizes(vocab=32000, width=4096, mlp=11008, layers=32, heads=32)
        | hf.gqa(kv_heads=None, head_dim=None)
        | hf.BIAS
        | {"mlp_bias": ("mlp_bias", False)},
        keys={"decoder_block": "llama2"},
        whole_heads=True,
    ),
    "mistral": hf.Architecture(
        name="MistralForCausalLM",
        fields=hf.sizes(vocab=32000, width=4096, mlp=14336, layers=32, heads=32)
        | hf.gqa(kv_heads=8, head_dim=None)
        | {"sliding_window": ("sliding_window_size", 4096)},
        keys={"decoder_block": "mistral"},
        context=131072,
        multimodal=hf.Multimodal("mistral3", outer_fields=("tie_word_embeddings",)),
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
        parts=hf.LLAMA_PARTS | hf.MIXTRAL_EXPERTS,
        only={"router_jitter_noise": 0.0},
        rope_theta=1e6,
        has_balance_loss=True,
    ),
    "phi3": hf.Architecture(
        name="Phi3ForCausalLM",
        fields=hf.sizes(vocab=32064, width=3072, mlp=8192, layers=32, heads=32)
        | hf.gqa(kv_heads=None, head_dim=None, epsilon=1e-5)
        | hf.window(None)
        | {"resid_pdrop": ("dropout_rate", 0.0)},
        keys={"decoder_block": "phi3", "partial_rotary_factor": 1.0},
        parts=hf.LLAMA_PARTS
        | dict.fromkeys(QKV, "self_attn.qkv_proj")
        | dict.fromkeys(_MLP_INPUTS, "mlp.gate_up_proj"),
        joined=(Joined(QKV), Joined(_MLP_INPUTS)),
        context=4096,
        usual={"original_max_position_embeddings": 4096},
        rope_types={"default": "default", "longrope": "longrope", "su": "longrope", "yarn": "longrope"},
    ),
    "seed_oss": hf.Architecture(
        name="SeedOssForCausalLM",
        fields=hf.sizes(vocab=155136, width=4096, mlp=27648, layers=64, heads=80)
        | hf.gqa(kv_heads=8, head_dim=128)
        | hf.named(attention_bias=True, mlp_bias=False)
        | {
            "attention_out_bias": ("attention_output_bias", False),
            "attention_dropout": ("attention_dropout_rate", 0.1),
            "residual_dropout": ("dropout_rate", 0.1),
        },
        keys={"decoder_block": "seed_oss"},
        context=524288,
        yarn_by_halves=True,
    ),
    "apertus": hf.Architecture(
        name="ApertusForCausalLM",
        fields=hf.sizes(vocab=131072, width=4096, mlp=14336, layers=32, heads=32)
        | hf.gqa(kv_heads=None, head_dim=None, epsilon=1e-5)
        | hf.BIAS,
        keys={"decoder_block": "apertus"},
        parts=hf.LLAMA_PARTS
        | {f"mlp/xielu/{name}": f"mlp.act_fn.{name}" for name in ("alpha_p", "alpha_n", "beta", "eps")}
        | {
            "pre_self_attention_layer_norm": "attention_layernorm",
            "post_self_attention_layer_norm": "feedforward_layernorm",
            "mlp/wi_0": "mlp.up_proj",
        },
        shapes={"mlp/xielu/beta": (), "mlp/xielu/eps": ()},
        only={"qk_norm": True, "post_norm": False, "mlp_bias": False},  # `transformers` assumes these.
        activation=("hidden_act", "xielu"),
        gated=False,
        rope_theta=12e6,
        context=65536,
        usual={
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 12e6,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            }
        },
        yarn_by_halves=True,
    ),
}
