"""How `transformers` spells each architecture: the fields of its config, and the names of its tensors."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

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


class Joined(NamedTuple):
    """Weights of ours that they keep in one tensor, side by side along its outputs."""

    modules: tuple[str, ...]
    # whole: one after the other. head: taking turns, for each head of the first module. channel: for each channel.
    by: Literal["whole", "head", "channel"] = "whole"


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
    zero_centered: bool = False  # Norms scale by 1 + weight.
    scales_embeddings: bool = False  # By the root of the width.
    interleaved: bool = False  # RoPE pairs neighbouring channels.
    local_rope_theta: float | None = None  # Where sliding layers have a rotation of their own: its base if absent.
    inputs_first: bool = False  # A block's matrices are [inputs, outputs].
    joined: tuple[Joined, ...] = ()
    stacks_experts: bool = False  # One tensor [experts, inputs, outputs] holds a matrix of all experts.
    usual: dict[str, Any] = dataclasses.field(default_factory=dict)  # If absent, the values of fields outside `fields`.
    spellings: dict[str, str] = dataclasses.field(default_factory=dict)  # Other names of fields, with the usual one.

    @property
    def is_latent(self) -> bool:
        """Whether its attention is multi-head latent attention (MLA)."""
        return self.keys.get("attention_type") == "mla"

    def with_usual(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a config's fields, with the `usual` value of each that is absent or null."""
        return dict(fields) | {field: value for field, value in self.usual.items() if fields.get(field) is None}

    def usual_names(self, stored_names: Iterable[str]) -> dict[str, str]:
        """Returns the name in the files for each usual name.

        A model that was saved without its head has no prefix, and the text part of a multimodal one has a longer one.
        """
        prefix = self.parts["embedding"].partition(".")[0] + "."
        head = self.parts["logits_dense"] + ".weight"
        names = {}
        for stored in stored_names:
            name = stored.removeprefix(prefix).removeprefix("language_model.").removeprefix(prefix)
            names[head if name in (head, "lm_head.weight") else prefix + name] = stored
        return names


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


def _window(size: int | None) -> Fields:
    return {"sliding_window": ("sliding_window_size", size)}


def _renamed(**defaults: Any) -> Fields:
    """Returns these fields. Each has the key of its own name, unless `_RENAMED` has another."""
    return {field: (_RENAMED.get(field, field), value) for field, value in defaults.items()}


def _deepseek(**defaults: Any) -> Fields:
    latent = _renamed(q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    return _renamed(**defaults) | latent | _BIAS | {"rms_norm_eps": ("normalization_layer_epsilon", 1e-6)}


def _feed_forward(ours: str, theirs: str) -> dict[str, str]:
    """Returns the names of a gated feed-forward layer's three matrices."""
    return {
        f"{ours}/{part}": f"{theirs}.{name}_proj" for part, name in (("wi_0", "gate"), ("wi_1", "up"), ("wo", "down"))
    }


def _stacked_experts(module: str) -> dict[str, str]:
    return {
        **dict.fromkeys(_EXPERT_INPUTS, f"{module}.experts.gate_up_proj"),
        "MoeBlock_0/wo": f"{module}.experts.down_proj",
        "MoeBlock_0/gate": f"{module}.router",
    }


_RENAMED = {
    "n_routed_experts": "num_experts",
    "num_local_experts": "num_experts",
    "moe_intermediate_size": "base_moe_mlp_dim",
    "n_shared_experts": "shared_experts",
    "shared_expert_intermediate_size": "base_shared_mlp_dim",
    "first_k_dense_replace": "first_num_dense_layers",
    "n_group": "n_routing_groups",
    "topk_group": "topk_routing_group",
    "attn_logit_softcapping": "attn_logits_soft_cap",
    "final_logit_softcapping": "final_logits_soft_cap",
    "linear_num_key_heads": "gdn_num_key_heads",
    "linear_num_value_heads": "gdn_num_value_heads",
    "linear_key_head_dim": "gdn_key_head_dim",
    "linear_value_head_dim": "gdn_value_head_dim",
    "linear_conv_kernel_dim": "gdn_conv_kernel_dim",
    "attention_chunk_size": "chunk_attn_window_size",
    "attn_temperature_tuning": "temperature_tuning",
    "attn_scale": "temperature_tuning_scale",
    "floor_scale": "temperature_tuning_interval",
    "swiglu_limit": "mlp_activations_limit",
}
_BIAS: Fields = {"attention_bias": ("attention_bias", False)}
_QWEN_WINDOWS = {"use_sliding_window": False, "max_window_layers": 28}
_OLMO = _sizes(vocab=50304, width=4096, mlp=11008, layers=32, heads=32) | _gqa(None, None, epsilon=1e-5) | _BIAS
_MLA = {"decoder_block": "deepseek", "attention_type": "mla"}

_QKV = ("self_attention/query", "self_attention/key", "self_attention/value")
_MLP_INPUTS = ("mlp/wi_0", "mlp/wi_1")
_EXPERT_INPUTS = ("MoeBlock_0/wi_0", "MoeBlock_0/wi_1")
_GATED_QUERY = ("self_attention/query", "self_attention/output_gate")
_DELTA_INPUTS = tuple(f"linear_attention/{name}" for name in ("query", "key", "value", "output_gate"))
_DELTA_RATES = ("linear_attention/strength", "linear_attention/decay")
_DELTA_CONVOLUTIONS = tuple(f"linear_attention/{name}_conv" for name in ("query", "key", "value"))

_POST_NORMS = {"post_self_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA2_PARTS = _LLAMA_PARTS | _POST_NORMS | {"post_self_attention_layer_norm": "pre_feedforward_layernorm"}
_OLMO_PARTS = {ours: theirs for ours, theirs in _LLAMA_PARTS.items() if "layer_norm" not in ours} | _POST_NORMS
_ROUTED_PARTS = _LLAMA_PARTS | _feed_forward("MoeBlock_0", "mlp.experts.{}") | {"MoeBlock_0/gate": "mlp.gate"}
_DEEPSEEK_PARTS = (
    _ROUTED_PARTS
    | _feed_forward("shared_experts", "mlp.shared_experts")
    | {
        "self_attention/wq_a": "self_attn.q_a_proj",
        "self_attention/q_norm": "self_attn.q_a_layernorm",
        "self_attention/wq_b": "self_attn.q_b_proj",
        "self_attention/wkv_a": "self_attn.kv_a_proj_with_mqa",
        "self_attention/kv_norm": "self_attn.kv_a_layernorm",
        "self_attention/wkv_b": "self_attn.kv_b_proj",
    }
)

# Export takes the first that fits, so a new entry goes last.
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
        | _BIAS
        | _window(4096),
        keys={"decoder_block": "qwen3"},
        context=32768,
        usual=_QWEN_WINDOWS,
    ),
    "gemma": Architecture(
        name="GemmaForCausalLM",
        fields=_sizes(vocab=256000, width=3072, mlp=24576, layers=28, heads=16, tied=True)
        | _gqa(kv_heads=16, head_dim=256)
        | _BIAS,
        keys={"decoder_block": "gemma"},
        activation=("hidden_act", "gelu_pytorch_tanh"),
        context=8192,
        zero_centered=True,
        scales_embeddings=True,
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
        parts=_GEMMA2_PARTS,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        whole_heads=True,
        context=8192,
        zero_centered=True,
        scales_embeddings=True,
        usual={"query_pre_attn_scalar": 256},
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
            **dict.fromkeys(_QKV, "attn.c_attn"),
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
        joined=(Joined(_QKV),),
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
            **dict.fromkeys(_QKV, "attention.query_key_value"),
            "self_attention/out": "attention.dense",
            "mlp/wi_0": "mlp.dense_h_to_4h",
            "mlp/wo": "mlp.dense_4h_to_h",
        },
        activation=("hidden_act", "gelu"),
        gated=False,
        whole_heads=True,
        joined=(Joined(_QKV, by="head"),),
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
    "qwen2": Architecture(
        name="Qwen2ForCausalLM",
        fields=_sizes(vocab=151936, width=4096, mlp=22016, layers=32, heads=32)
        | _gqa(kv_heads=32, head_dim=None)
        | _window(4096),
        keys={"decoder_block": "qwen2"},
        context=32768,
        usual=_QWEN_WINDOWS,
    ),
    "qwen3_moe": Architecture(
        name="Qwen3MoeForCausalLM",
        fields=_sizes(vocab=151936, width=2048, mlp=6144, layers=24, heads=32)
        | _gqa(kv_heads=4, head_dim=None)
        | _BIAS
        | _window(4096)
        | _renamed(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=False),
        keys={"decoder_block": "qwen3_moe"},
        parts=_ROUTED_PARTS,
        context=32768,
        usual={"use_sliding_window": False},
        spellings={"num_local_experts": "num_experts"},
    ),
    "qwen3_next": Architecture(
        name="Qwen3NextForCausalLM",
        fields=_sizes(vocab=151936, width=2048, mlp=5632, layers=48, heads=16)
        | _gqa(kv_heads=2, head_dim=256)
        | _BIAS
        | _renamed(
            num_experts=512,
            num_experts_per_tok=10,
            moe_intermediate_size=512,
            shared_expert_intermediate_size=512,
            norm_topk_prob=True,
            linear_num_key_heads=16,
            linear_num_value_heads=32,
            linear_key_head_dim=128,
            linear_value_head_dim=128,
            linear_conv_kernel_dim=4,
        ),
        keys={"decoder_block": "qwen3_next", "partial_rotary_factor": 0.25},
        parts=_ROUTED_PARTS
        | _feed_forward("shared_experts", "mlp.shared_expert")
        | dict.fromkeys(_GATED_QUERY, "self_attn.q_proj")
        | dict.fromkeys(_DELTA_INPUTS, "linear_attn.in_proj_qkvz")
        | dict.fromkeys(_DELTA_RATES, "linear_attn.in_proj_ba")
        | dict.fromkeys(_DELTA_CONVOLUTIONS, "linear_attn.conv1d.weight")
        | {
            "linear_attention/log_decay_rate": "linear_attn.A_log",
            "linear_attention/decay_bias": "linear_attn.dt_bias",
            "linear_attention/output_norm": "linear_attn.norm",
            "linear_attention/out": "linear_attn.out_proj",
            "shared_expert_gate": "mlp.shared_expert_gate",
        },
        joined=(
            Joined(_GATED_QUERY, by="head"),
            Joined(_DELTA_INPUTS, by="head"),
            Joined(_DELTA_RATES, by="head"),
            Joined(_DELTA_CONVOLUTIONS),
        ),
        only={"hidden_act": "silu"},  # Its convolution uses the same one.
        context=32768,
        zero_centered=True,
    ),
    "olmo2": Architecture(name="Olmo2ForCausalLM", fields=_OLMO, keys={"decoder_block": "olmo2"}, parts=_OLMO_PARTS),
    "olmo3": Architecture(
        name="Olmo3ForCausalLM",
        fields=_OLMO | _window(4096),
        keys={"decoder_block": "olmo3"},
        parts=_OLMO_PARTS,
        rope_theta=500_000.0,
        local_rope_theta=500_000.0,
    ),
    "smollm3": Architecture(
        name="SmolLM3ForCausalLM",
        fields=_sizes(vocab=128256, width=2048, mlp=11008, layers=36, heads=16, tied=True)
        | _gqa(kv_heads=4, head_dim=None)
        | _window(None)
        | _renamed(attention_bias=False, mlp_bias=False),
        keys={"decoder_block": "smollm3"},
        rope_theta=2e6,
        context=32768,
        usual={"use_sliding_window": False, "no_rope_layer_interval": 4},
    ),
    "phi3": Architecture(
        name="Phi3ForCausalLM",
        fields=_sizes(vocab=32064, width=3072, mlp=8192, layers=32, heads=32)
        | _gqa(kv_heads=None, head_dim=None, epsilon=1e-5)
        | _window(None)
        | {"resid_pdrop": ("dropout_rate", 0.0)},
        keys={"decoder_block": "phi3", "partial_rotary_factor": 1.0},
        parts=_LLAMA_PARTS | dict.fromkeys(_QKV, "self_attn.qkv_proj") | dict.fromkeys(_MLP_INPUTS, "mlp.gate_up_proj"),
        joined=(Joined(_QKV), Joined(_MLP_INPUTS)),
        context=4096,
        usual={"original_max_position_embeddings": 4096},
    ),
    "glm4_moe": Architecture(
        name="Glm4MoeForCausalLM",
        fields=_sizes(vocab=151552, width=4096, mlp=10944, layers=46, heads=96)
        | _gqa(kv_heads=8, head_dim=None, epsilon=1e-5)
        | _renamed(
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
        parts=_DEEPSEEK_PARTS,
        context=131072,
        usual={"num_nextn_predict_layers": 1},
        spellings={"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    ),
    "gemma3_text": Architecture(
        name="Gemma3ForCausalLM",
        fields=_sizes(vocab=262208, width=2304, mlp=9216, layers=26, heads=8, tied=True)
        | _gqa(kv_heads=4, head_dim=256)
        | _window(4096)
        | _renamed(attention_bias=False, query_pre_attn_scalar=256, final_logit_softcapping=None),
        keys={"decoder_block": "gemma3", "use_post_attn_norm": True, "use_post_ffw_norm": True},
        parts=_GEMMA2_PARTS,
        only={"attn_logit_softcapping": None},  # `transformers` reads it, but does not apply it.
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        rope_theta=1e6,
        local_rope_theta=10_000.0,
        context=131072,
        whole_heads=True,
        zero_centered=True,
        scales_embeddings=True,
    ),
    "gpt_oss": Architecture(
        name="GptOssForCausalLM",
        fields=_sizes(vocab=201088, width=2880, mlp=2880, layers=36, heads=64)
        | _gqa(kv_heads=8, head_dim=64, epsilon=1e-5)
        | _window(128)
        | _renamed(attention_bias=True, num_local_experts=128, num_experts_per_tok=4, swiglu_limit=7.0)
        | {"intermediate_size": ("base_moe_mlp_dim", 2880)},
        keys={"decoder_block": "gpt_oss", "attention_sink": True, "mlp_activations": ["quick_gelu", "linear_plus_one"]},
        parts=_LLAMA_PARTS | _stacked_experts("mlp") | {"self_attention/sinks": "self_attn.sinks"},
        joined=(Joined(_EXPERT_INPUTS, by="channel"),),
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
    ),
    "llama4_text": Architecture(
        name="Llama4ForCausalLM",
        fields=_sizes(vocab=202048, width=5120, mlp=16384, layers=48, heads=40)
        | _gqa(kv_heads=8, head_dim=128, epsilon=1e-5)
        | _renamed(
            attention_bias=False,
            use_qk_norm=True,
            num_local_experts=16,
            num_experts_per_tok=1,
            attention_chunk_size=8192,
            attn_temperature_tuning=True,
            attn_scale=0.1,
            floor_scale=8192,
        )
        | {"intermediate_size": ("base_moe_mlp_dim", 8192), "intermediate_size_mlp": ("base_mlp_dim", 16384)},
        keys={"decoder_block": "llama4"},
        parts=_LLAMA_PARTS
        | _feed_forward("mlp", "feed_forward")
        | _feed_forward("shared_experts", "feed_forward.shared_expert")
        | _stacked_experts("feed_forward"),
        joined=(Joined(_EXPERT_INPUTS),),
        stacks_experts=True,
        rope_theta=500_000.0,
        context=131072,
        interleaved=True,
        usual={"no_rope_layer_interval": 4},
    ),
}
