"""How `transformers` spells each architecture: the fields of its config, and the names of its tensors."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal

# For fields of a config.json: our key for each, and the value that `transformers` takes if the field is absent.
Fields = dict[str, tuple[str, Any]]

# Their module's name for each of ours. Those with a layer's index or an expert's have `{}` in its place.
_LLAMA_PARTS = {
    "embedding": "model.embed_tokens",
    "decoder_norm": "model.norm",
    "logits_dense": "lm_head",
    "layer": "model.layers.{}",
    "pre_self_attention_layer_norm": "input_layernorm",
    "post_self_attention_layer_norm": "post_attention_layernorm",
    "self_attention/query": "self_attn.q_proj",
    "self_attention/key": "self_attn.k_proj",
    "self_attention/value": "self_attn.v_proj",
    "self_attention/out": "self_attn.o_proj",
    "self_attention/query_norm": "self_attn.q_norm",
    "self_attention/key_norm": "self_attn.k_norm",
    "mlp/wi_0": "mlp.gate_proj",
    "mlp/wi_1": "mlp.up_proj",
    "mlp/wo": "mlp.down_proj",
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One `model_type` of `transformers`, described in our terms."""

    name: str  # The model's class in `transformers`.
    fields: Fields
    keys: dict[str, Any]  # Our keys that no field settles.
    parts: dict[str, str] = dataclasses.field(default_factory=_LLAMA_PARTS.copy)
    only: dict[str, Any] = dataclasses.field(default_factory=dict)  # Fields of which one value is supported.
    activation: tuple[str, str] = ("hidden_act", "silu")  # The field, and its value if it is absent.
    gated: bool = True  # The feed-forward layer has a gate beside its up projection.
    rope_theta: float | None = (
        10_000.0  # The value if the field is absent. None: the architecture has no rotary positions.
    )
    context: int = 2048  # The longest sequence, if the config does not say.
    whole_heads: bool = False  # `transformers` wants the heads to divide the width.
    gemma_style: bool = False  # Norms scale by 1 + weight, and embeddings by the root of the width.
    inputs_first: bool = False  # A block's matrices are [inputs, outputs].
    joined_qkv: Literal["", "by_kind", "by_head"] = ""  # One matrix: [3, heads, channels] or [heads, 3, channels].

    @property
    def is_latent(self) -> bool:
        """Whether its attention is multi-head latent attention (MLA)."""
        return self.keys.get("attention_type") == "mla"

    def usual_names(self, stored_names: Iterable[str]) -> dict[str, str]:
        """Returns the name in the files for each usual name. A model that was saved without its head has no prefix."""
        prefix = self.parts["embedding"].partition(".")[0] + "."
        head = self.parts["logits_dense"] + ".weight"
        return {
            head if name in (head, "lm_head.weight") else prefix + name.removeprefix(prefix): name
            for name in stored_names
        }


def _sizes(vocab: int, width: int, mlp: int, layers: int, heads: int, tied: bool = False) -> Fields:
    return {
        "vocab_size": ("vocab_size", vocab),
        "hidden_size": ("base_emb_dim", width),
        "intermediate_size": ("base_mlp_dim", mlp),
        "num_hidden_layers": ("base_num_decoder_layers", layers),
        "num_attention_heads": ("base_num_query_heads", heads),
        "tie_word_embeddings": ("logits_via_embedding", tied),
        "attention_dropout": ("attention_dropout_rate", 0.0),
    }


def _gqa(kv_heads: int | None, head_dim: int | None, epsilon: float = 1e-6) -> Fields:
    return {
        "num_key_value_heads": ("base_num_kv_heads", kv_heads),
        "head_dim": ("head_dim", head_dim),
        "rms_norm_eps": ("normalization_layer_epsilon", epsilon),
    }


def _deepseek(**defaults: Any) -> Fields:
    renamed = {
        "n_routed_experts": "num_experts",
        "moe_intermediate_size": "base_moe_mlp_dim",
        "n_shared_experts": "shared_experts",
        "first_k_dense_replace": "first_num_dense_layers",
        "n_group": "n_routing_groups",
        "topk_group": "topk_routing_group",
    }
    defaults |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    defaults |= {"v_head_dim": 128}
    own = {field: (renamed.get(field, field), value) for field, value in defaults.items()}
    return own | _BIAS | {"rms_norm_eps": ("normalization_layer_epsilon", 1e-6)}


_BIAS: Fields = {"attention_bias": ("attention_bias", False)}
_EXPERT_PARTS = {"wi_0": "gate_proj", "wi_1": "up_proj", "wo": "down_proj"}
_DEEPSEEK_PARTS = (
    _LLAMA_PARTS
    | {f"MoeBlock_0/{ours}": f"mlp.experts.{{}}.{theirs}" for ours, theirs in _EXPERT_PARTS.items()}
    | {f"shared_experts/{ours}": f"mlp.shared_experts.{theirs}" for ours, theirs in _EXPERT_PARTS.items()}
    | {
        "MoeBlock_0/gate": "mlp.gate",
        "self_attention/wq_a": "self_attn.q_a_proj",
        "self_attention/q_norm": "self_attn.q_a_layernorm",
        "self_attention/wq_b": "self_attn.q_b_proj",
        "self_attention/wkv_a": "self_attn.kv_a_proj_with_mqa",
        "self_attention/kv_norm": "self_attn.kv_a_layernorm",
        "self_attention/wkv_b": "self_attn.kv_b_proj",
    }
)
_MLA = {"decoder_block": "deepseek", "attention_type": "mla"}

ARCHITECTURES = {
    "llama": Architecture(
        name="LlamaForCausalLM",
        fields=_sizes(vocab=32000, width=4096, mlp=11008, layers=32, heads=32)
        | _gqa(kv_heads=None, head_dim=None)
        | _BIAS
        | {"mlp_bias": ("mlp_bias", False)},
        keys={"decoder_block": "llama2"},
        whole_heads=True,
    ),
    "mistral": Architecture(
        name="MistralForCausalLM",
        fields=_sizes(vocab=32000, width=4096, mlp=14336, layers=32, heads=32)
        | _gqa(kv_heads=8, head_dim=None)
        | {"sliding_window": ("sliding_window_size", 4096)},
        keys={"decoder_block": "mistral"},
        context=131072,
    ),
    "mixtral": Architecture(
        name="MixtralForCausalLM",
        fields=_sizes(vocab=32000, width=4096, mlp=14336, layers=32, heads=32)
        | _gqa(kv_heads=8, head_dim=None, epsilon=1e-5)
        | {
            "sliding_window": ("sliding_window_size", None),
            "num_local_experts": ("num_experts", 8),
            "num_experts_per_tok": ("num_experts_per_tok", 2),
        },
        keys={"decoder_block": "mistral"},
        context=131072,
        parts=_LLAMA_PARTS
        | {
            "MoeBlock_0/gate": "block_sparse_moe.gate",
            "MoeBlock_0/wi_0": "block_sparse_moe.experts.{}.w1",
            "MoeBlock_0/wi_1": "block_sparse_moe.experts.{}.w3",
            "MoeBlock_0/wo": "block_sparse_moe.experts.{}.w2",
        },
        only={"router_jitter_noise": 0.0},
        rope_theta=1e6,
    ),
    "qwen3": Architecture(
        name="Qwen3ForCausalLM",
        fields=_sizes(vocab=151936, width=4096, mlp=22016, layers=32, heads=32)
        | _gqa(kv_heads=32, head_dim=128)
        | _BIAS,
        keys={"decoder_block": "qwen3"},
        context=32768,
        only={"use_sliding_window": False},
    ),
    "gemma": Architecture(
        name="GemmaForCausalLM",
        fields=_sizes(vocab=256000, width=3072, mlp=24576, layers=28, heads=16, tied=True)
        | _gqa(kv_heads=16, head_dim=256)
        | _BIAS,
        keys={"decoder_block": "gemma"},
        activation=("hidden_act", "gelu_pytorch_tanh"),
        context=8192,
        gemma_style=True,
    ),
    "gemma2": Architecture(
        name="Gemma2ForCausalLM",
        fields=_sizes(vocab=256000, width=2304, mlp=9216, layers=26, heads=8, tied=True)
        | _gqa(kv_heads=4, head_dim=256)
        | _BIAS
        | {
            "sliding_window": ("sliding_window_size", 4096),
            "attn_logit_softcapping": ("attn_logits_soft_cap", 50.0),
            "final_logit_softcapping": ("final_logits_soft_cap", 30.0),
        },
        keys={"decoder_block": "gemma2", "use_post_attn_norm": True, "use_post_ffw_norm": True},
        parts=_LLAMA_PARTS
        | {
            "post_self_attention_norm": "post_attention_layernorm",
            "post_self_attention_layer_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        whole_heads=True,
        context=8192,
        gemma_style=True,
    ),
    "gpt2": Architecture(
        name="GPT2LMHeadModel",
        fields={
            "vocab_size": ("vocab_size", 50257),
            "n_embd": ("base_emb_dim", 768),
            "n_inner": ("base_mlp_dim", None),
            "n_layer": ("base_num_decoder_layers", 12),
            "n_head": ("base_num_query_heads", 12),
            "n_positions": ("trainable_position_size", 1024),
            "layer_norm_epsilon": ("normalization_layer_epsilon", 1e-5),
            "tie_word_embeddings": ("logits_via_embedding", True),
            "embd_pdrop": ("dropout_rate", 0.1),
            "resid_pdrop": ("dropout_rate", 0.1),
            "attn_pdrop": ("attention_dropout_rate", 0.1),
        },
        keys={"decoder_block": "gpt2"},
        parts={
            "embedding": "transformer.wte",
            "position_embedder": "transformer.wpe",
            "decoder_norm": "transformer.ln_f",
            "logits_dense": "lm_head",
            "layer": "transformer.h.{}",
            "pre_self_attention_layer_norm": "ln_1",
            "post_self_attention_layer_norm": "ln_2",
            **{f"self_attention/{kind}": "attn.c_attn" for kind in ("query", "key", "value")},
            "self_attention/out": "attn.c_proj",
            "mlp/wi_0": "mlp.c_fc",
            "mlp/wo": "mlp.c_proj",
        },
        only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        activation=("activation_function", "gelu_new"),
        gated=False,
        rope_theta=None,
        context=1024,
        whole_heads=True,
        inputs_first=True,
        joined_qkv="by_kind",
    ),
    "gpt_neox": Architecture(
        name="GPTNeoXForCausalLM",
        fields=_sizes(vocab=50432, width=6144, mlp=24576, layers=44, heads=64)
        | {
            "layer_norm_eps": ("normalization_layer_epsilon", 1e-5),
            "use_parallel_residual": ("parallel_residual", True),
            "attention_bias": ("attention_bias", True),
            "hidden_dropout": ("dropout_rate", 0.0),
        },
        keys={"decoder_block": "gpt_neox", "partial_rotary_factor": 0.25},
        parts={
            "embedding": "gpt_neox.embed_in",
            "decoder_norm": "gpt_neox.final_layer_norm",
            "logits_dense": "embed_out",
            "layer": "gpt_neox.layers.{}",
            "pre_self_attention_layer_norm": "input_layernorm",
            "post_self_attention_layer_norm": "post_attention_layernorm",
            **{f"self_attention/{kind}": "attention.query_key_value" for kind in ("query", "key", "value")},
            "self_attention/out": "attention.dense",
            "mlp/wi_0": "mlp.dense_h_to_4h",
            "mlp/wo": "mlp.dense_4h_to_h",
        },
        activation=("hidden_act", "gelu"),
        gated=False,
        whole_heads=True,
        joined_qkv="by_head",
    ),
    "deepseek_v2": Architecture(
        name="DeepseekV2ForCausalLM",
        fields=_sizes(vocab=102400, width=4096, mlp=11008, layers=32, heads=32)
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
        parts=_DEEPSEEK_PARTS,
        only={"scoring_func": "softmax", "norm_topk_prob": False, "moe_layer_freq": 1},
        whole_heads=True,
    ),
    "deepseek_v3": Architecture(
        name="DeepseekV3ForCausalLM",
        fields=_sizes(vocab=129280, width=7168, mlp=18432, layers=61, heads=128)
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
        parts=_DEEPSEEK_PARTS,
        only={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
        context=4096,
    ),
}
