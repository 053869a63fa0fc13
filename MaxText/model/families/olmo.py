"""OLMo 2 and 3."""

from MaxText.model.families import Family, hf

_AUTO = {"use_qk_norm": True, "qk_norm_type": "all_heads", "norm_position": "post"}
FAMILIES = {
    "olmo2": Family(_AUTO),
    "olmo3": Family(_AUTO, attention_pattern=("local_sliding",) * 3 + ("global",)),
}

_FIELDS = hf.sizes(vocab=50304, width=4096, mlp=11008, layers=32, heads=32) | hf.gqa(None, None, epsilon=1e-5) | hf.BIAS
_PARTS = {ours: theirs for ours, theirs in hf.LLAMA_PARTS.items() if "layer_norm" not in ours} | hf.POST_NORMS
ARCHITECTURES = {
    "olmo2": hf.Architecture(
        name="Olmo2ForCausalLM",
        fields=_FIELDS,
        keys={"decoder_block": "olmo2"},
        parts=_PARTS,
        yarn_by_halves=True,
    ),
    "olmo3": hf.Architecture(
        name="Olmo3ForCausalLM",
        fields=_FIELDS | hf.window(4096),
        keys={"decoder_block": "olmo3"},
        parts=_PARTS,
        rope_theta=500_000.0,
        local_rope_theta=500_000.0,
        read=lambda fields, keys: hf.with_windows(fields, keys, hf.every(4, keys)),
        write=hf.write_windows,
        yarn_by_halves=True,
    ),
}
