"""GPT-2, GPT-3 and GPT-NeoX (Pythia)."""

from typing import Any

from MaxText.model.families import Family, hf
from MaxText.model.mixers.attention import QKV
from MaxText.model.spec import ModelSpec
from MaxText.model.weights import Joined

_AUTO = {"fold_query_scale": False, "norm_type": "layer", "attention_bias": True, "mlp_bias": True, "use_rope": False}
_GPT3_NAMES = {
    "pre_self_attention_layer_norm": "pre_self_attention_norm",
    "post_self_attention_layer_norm": "mlp/mlp_layer_norm",
}
FAMILIES = {
    "gpt2": Family(_AUTO),
    "gpt3": Family(_AUTO | {"zero_centered_gamma": True}, stored_names=_GPT3_NAMES),
    "gpt_neox": Family(_AUTO | {"use_rope": True}, residual="parallel"),
}


def _write_neox(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    own_names = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    return {own_names.get(field, field): value for field, value in fields.items()}


ARCHITECTURES = {
    "gpt2": hf.Architecture(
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
            **dict.fromkeys(QKV, "attn.c_attn"),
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
        joined=(Joined(QKV),),
        has_padding_idx=False,
    ),
    "gpt_neox": hf.Architecture(
        name="GPTNeoXForCausalLM",
        fields=hf.sizes(vocab=50432, width=6144, mlp=24576, layers=44, heads=64)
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
            **dict.fromkeys(QKV, "attention.query_key_value"),
            "self_attention/out": "attention.dense",
            "mlp/wi_0": "mlp.dense_h_to_4h",
            "mlp/wo": "mlp.dense_4h_to_h",
        },
        activation=("hidden_act", "gelu"),
        gated=False,
        whole_heads=True,
        joined=(Joined(QKV, by="head"),),
        write=_write_neox,
        has_padding_idx=False,
    ),
}
