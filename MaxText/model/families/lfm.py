"""LFM2: gated short convolutions among layers of attention."""

import math
from typing import Any

from MaxText.model.families import Family, hf, hybrids
from MaxText.model.mixers.gated_conv import CONV
from MaxText.model.spec import ModelSpec
from MaxText.model.weights import Joined

FAMILIES = {"lfm2": Family({"use_qk_norm": True}, token_mixers=("gated_conv", "gated_conv", "attention"))}


def _read(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    hidden = hf.interval(fields, "block_ff_dim", keys["base_mlp_dim"])
    if fields.get("block_auto_adjust_ff_dim", True):  # Llama's rule for a gated MLP of as many weights.
        hidden = int(2 * hidden / 3)
        multiplier = fields.get("block_ffn_dim_multiplier", 1)
        hf.require(isinstance(multiplier, int | float | None), fields, "block_ffn_dim_multiplier")
        if multiplier is not None:
            multiple = hf.interval(fields, "block_multiple_of", 256)
            hidden = multiple * math.ceil(int(multiplier * hidden) / multiple)
    full = hf.layers(keys) if fields.get("full_attn_idxs") is None else hf.numbers(fields, "full_attn_idxs")
    return hybrids.with_layer_types(fields, keys | {"base_mlp_dim": hidden}, "gated_conv", full, CONV)


def _write(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    width = {"block_ff_dim": fields["intermediate_size"], "block_auto_adjust_ff_dim": False}
    return fields | width | {"layer_types": hf.layer_types(spec, CONV)}


_INPUTS = tuple(f"gated_conv/{name}" for name in ("input_gate", "output_gate", "value"))
ARCHITECTURES = {
    "lfm2": hf.Architecture(
        name="Lfm2ForCausalLM",
        fields=hf.without(hf.sizes(vocab=65536, width=2560, mlp=12288, layers=32, heads=32, tied=True), "attention_")
        | hf.named(head_dim=None)
        | {
            "num_key_value_heads": ("base_num_kv_heads", 8),
            "norm_eps": ("normalization_layer_epsilon", 1e-5),
            "conv_L_cache": ("gated_conv_kernel_dim", 3),
            "conv_bias": ("gated_conv_bias", False),
        },
        keys={"decoder_block": "lfm2", "mlp_activations": ["silu", "linear"]},
        parts=hf.LLAMA_PARTS
        | dict.fromkeys(_INPUTS, "conv.in_proj")
        | {
            "decoder_norm": "model.embedding_norm",
            "pre_self_attention_layer_norm": "operator_norm",
            "post_self_attention_layer_norm": "ffn_norm",
            "self_attention/out": "self_attn.out_proj",
            "self_attention/query_norm": "self_attn.q_layernorm",
            "self_attention/key_norm": "self_attn.k_layernorm",
            "gated_conv/value_conv": "conv.conv.weight",
            "gated_conv/value_conv_bias": "conv.conv.bias",
            "gated_conv/out": "conv.out_proj",
            "mlp/wi_0": "feed_forward.w1",
            "mlp/wi_1": "feed_forward.w3",
            "mlp/wo": "feed_forward.w2",
        },
        joined=(Joined(_INPUTS),),
        rope_theta=1e6,
        context=128000,
        spellings={"tie_embedding": "tie_word_embeddings"},
        also_read=(
            "full_attn_idxs",
            "block_ff_dim",
            "block_auto_adjust_ff_dim",
            "block_ffn_dim_multiplier",
            "block_multiple_of",
        ),
        read=_read,
        write=_write,
        yarn_by_halves=True,
    ),
}
