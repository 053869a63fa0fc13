"""Gemma 1, 2 and 3."""

from MaxText.model.families import Family, hf
from MaxText.model.mixers.attention import FULL, SLIDING

_STORED_NAMES = {
    "pre_self_attention_layer_norm": "pre_self_attention_norm",
    "post_self_attention_layer_norm": "pre_ffw_norm",
}
FAMILIES = {
    "gemma": Family(stored_names=_STORED_NAMES),
    "gemma2": Family(attention_pattern=("local_sliding", "global"), counts_pairs=True, stored_names=_STORED_NAMES),
    "gemma3": Family(
        auto={"use_qk_norm": True, "zero_centered_gamma": True, "scale_embeddings": True},
        attention_pattern=("local_sliding",) * 5 + ("global",),
    ),
}


def _with_scaled_table(keys: hf.Keys) -> hf.Keys:
    """The older Gemmas keep the embeddings' scale in the table, which a tied head undoes."""
    if keys["logits_via_embedding"]:
        return keys | {"normalize_embedding_logits": True}
    return keys


def _read_gemma(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    if fields.get("hidden_act") == "gelu":  # The published configs mean the approximation.
        keys = keys | {"mlp_activations": ["gelu", "linear"]}
    return hf.uniform_layers(fields, _with_scaled_table(keys))


def _read_gemma2(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    types = [FULL if layer % 2 else SLIDING for layer in hf.layers(keys)]
    hf.require((fields.get("layer_types") or types) == types, fields, "layer_types")
    hf.require(len(types) % 2 == 0, fields, "num_hidden_layers")
    hf.require(keys["sliding_window_size"], fields, "sliding_window")
    return _with_scaled_table(keys) | {"base_num_decoder_layers": len(types) // 2}


def _read_gemma3(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    return hf.with_windows(fields, keys, hf.every(hf.interval(fields, "sliding_window_pattern", 6), keys))


_GEMMA2_PARTS = hf.LLAMA_PARTS | hf.POST_NORMS | {"post_self_attention_layer_norm": "pre_feedforward_layernorm"}
ARCHITECTURES = {
    "gemma": hf.Architecture(
        name="GemmaForCausalLM",
        fields=hf.sizes(vocab=256000, width=3072, mlp=24576, layers=28, heads=16, tied=True)
        | hf.gqa(kv_heads=16, head_dim=256)
        | hf.BIAS,
        keys={"decoder_block": "gemma"},
        activation=("hidden_act", "gelu_pytorch_tanh"),
        context=8192,
        zero_centered=True,
        scales_embeddings=True,
        read=_read_gemma,
    ),
    "gemma2": hf.Architecture(
        name="Gemma2ForCausalLM",
        fields=hf.sizes(vocab=256000, width=2304, mlp=9216, layers=26, heads=8, tied=True)
        | hf.gqa(kv_heads=4, head_dim=256)
        | hf.BIAS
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
        query_scalar_field="query_pre_attn_scalar",
        read=_read_gemma2,
    ),
    "gemma3_text": hf.Architecture(
        name="Gemma3ForCausalLM",
        fields=hf.sizes(vocab=262208, width=2304, mlp=9216, layers=26, heads=8, tied=True)
        | hf.gqa(kv_heads=4, head_dim=256)
        | hf.window(4096)
        | hf.named(attention_bias=False, query_pre_attn_scalar=256)
        | {"final_logit_softcapping": ("final_logits_soft_cap", None)},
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
        local_rope_field="rope_local_base_freq",
        multimodal=hf.Multimodal("gemma3", outer_fields=("tie_word_embeddings",)),
        read=_read_gemma3,
        write=hf.write_windows,
        yarn_by_halves=True,
    ),
}
