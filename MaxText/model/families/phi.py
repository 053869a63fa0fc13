"""Phi-3, whose architecture Phi-4 shares."""

from MaxText.model.families import Family, hf
from MaxText.model.mixers.attention import QKV
from MaxText.model.weights import Joined

FAMILIES = {"phi3": Family({"fold_query_scale": False})}

_MLP_INPUTS = ("mlp/wi_0", "mlp/wi_1")
ARCHITECTURES = {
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
        export_order=17,
    ),
}
