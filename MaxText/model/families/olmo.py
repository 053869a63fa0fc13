"""OLMo 2, OLMo 3 and OLMo Hybrid."""

from typing import Any

from MaxText.model.families import Family, hf, hybrids
from MaxText.model.families.files import FileNames
from MaxText.model.mixers import delta_net
from MaxText.model.spec import ModelSpec

_AUTO = {"use_qk_norm": True, "qk_norm_type": "all_heads", "norm_position": "post"}
FAMILIES = {
    "olmo2": Family(_AUTO),
    "olmo3": Family(_AUTO, attention_pattern=("local_sliding",) * 3 + ("global",)),
    "olmo_hybrid": Family(
        _AUTO | {"norm_position": "post_in_attention", "gdn_negative_eigenvalues": True, "gdn_norm_epsilon": 1e-5},
        token_mixers=("gated_delta_net",) * 3 + ("attention",),
    ),
}


def _prepare_hybrid(fields: dict[str, Any]) -> dict[str, Any]:
    """Fills in the sizes of the DeltaNet that follow from those of attention."""
    fields = {field: value for field, value in fields.items() if value is not None or not field.startswith("linear_")}
    heads = hf.interval(fields, "num_attention_heads", 30)
    fields = {"linear_num_key_heads": heads, "linear_num_value_heads": heads} | fields
    key_heads = hf.interval(fields, "linear_num_key_heads", heads)
    fields.setdefault("linear_key_head_dim", int(0.75 * hf.interval(fields, "hidden_size", 3840) / key_heads))
    fields.setdefault("linear_value_head_dim", 2 * hf.interval(fields, "linear_key_head_dim", 0))
    return fields


def _read_hybrid(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    keys = hybrids.with_layer_types(fields, keys, "gated_delta_net", hf.every(4, keys) or hf.layers(keys)[-1:])
    hf.require(len(set(keys["token_mixers"])) == 2, fields, "layer_types")  # The class insists on both kinds.
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    has_no_base = rope.get("rope_theta", fields.get("rope_theta", True)) is None
    return keys | {"use_rope": False} if has_no_base else keys


def _write_hybrid(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    if not any(mixer.rope for mixer in spec.mixers):
        fields = fields | {"rope_theta": None, "rope_scaling": None}
    return hybrids.write_layer_types(fields, spec)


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
    "olmo_hybrid": hf.Architecture(
        name="OlmoHybridForCausalLM",
        fields=hf.sizes(vocab=100352, width=3840, mlp=11008, layers=32, heads=30)
        | hf.gqa(kv_heads=None, head_dim=None)
        | hf.BIAS
        | delta_net.HF_FIELDS
        | {"linear_allow_neg_eigval": ("gdn_negative_eigenvalues", True)},
        keys={"decoder_block": "olmo_hybrid"},
        parts=hf.LLAMA_PARTS
        | hf.POST_NORMS
        | delta_net.hf_parts(query="q_proj", key="k_proj", value="v_proj", output_gate="g_proj", out="o_proj")
        | delta_net.hf_parts(strength="b_proj", decay="a_proj", output_norm="o_norm"),
        joined=(delta_net.HF_CONVOLUTION,),
        files=FileNames(
            read_as={"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
            pieces=(hybrids.QKV_CONVOLUTIONS,),
        ),
        only={"hidden_act": "silu"},  # Its convolution uses the same one.
        context=65536,
        prepare=_prepare_hybrid,
        read=_read_hybrid,
        write=_write_hybrid,
        yarn_by_halves=True,
    ),
}
