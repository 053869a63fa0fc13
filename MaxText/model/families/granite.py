"""Granite, which is Llama with four multipliers, and Granite 4's hybrid of Mamba-2 and attention."""

from typing import Any

from MaxText.model.families import Family, hf, hybrids
from MaxText.model.families.files import FileNames
from MaxText.model.mixers import mamba
from MaxText.model.spec import ModelSpec
from MaxText.model.weights import Joined

FAMILIES = {"granite": Family({"fold_query_scale": False})}

_SCORES = "attention_multiplier"


def _with_scale_of_scores(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    """The key is a whole number, which fits the published models. The query weights make up for any rest."""
    multiplier = fields[_SCORES]
    hf.require(isinstance(multiplier, int | float) and multiplier > 0, fields, _SCORES)
    return keys | {"query_pre_attn_scalar": max(round(multiplier**-2), 1)}


def _prepare_hybrid(fields: dict[str, Any]) -> dict[str, Any]:
    """Mamba's heads share a multiple of the model's width."""
    inner = hf.interval(fields, "mamba_expand", 2) * hf.interval(fields, "hidden_size", 4096)
    heads = hf.interval(fields, "mamba_n_heads", 128)
    hf.require(inner % heads == 0, fields, "mamba_n_heads")
    hf.require(fields.get("mamba_d_head", "auto") in ("auto", inner // heads), fields, "mamba_d_head")
    switches = {field: bool(fields[field]) for field in ("mamba_conv_bias", "mamba_proj_bias") if field in fields}
    return fields | switches | {"mamba_d_head": inner // heads}


def _read_hybrid(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    keys = _with_scale_of_scores(fields, keys) | hybrids.read_time_step_limit(fields)
    keys = hybrids.with_layer_types(fields, keys, "mamba2", usually_full=())
    if "mamba2" in keys["token_mixers"]:  # Its convolution has the MLP's activation.
        hf.require(keys["mlp_activations"][0] == "silu", fields, "hidden_act")
    if fields.get("position_embedding_type") != "rope":
        keys["use_rope"] = False
    if keys["num_experts"] == 0:  # The shared MLP is then the only one.
        return hf.with_experts(fields, keys | {"base_mlp_dim": keys["base_shared_mlp_dim"]}, [], "num_local_experts")
    hf.require(keys["num_experts"] > 1, fields, "num_local_experts")
    return keys


def _write_hybrid(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    if "mamba2" not in spec.mixers_by_name:  # The class checks these sizes all the same.
        fields = fields | {"mamba_n_heads": 1, "mamba_n_groups": 1, "mamba_d_head": spec.embed}
    if spec.moe:
        fields = fields | {"intermediate_size": spec.moe.hidden}
    else:
        fields = fields | {"num_local_experts": 0, "shared_intermediate_size": fields["intermediate_size"]}
    return (
        hybrids.write_layer_types(fields, spec)
        | hybrids.write_time_step_limit(spec)
        | {"mamba_expand": fields["mamba_n_heads"] * fields["mamba_d_head"] // spec.embed}
        | {"position_embedding_type": "rope" if any(mixer.rope for mixer in spec.mixers) else "nope"}
    )


def _shared_mlp(ours: str) -> dict[str, str]:
    inputs = dict.fromkeys((f"{ours}/wi_0", f"{ours}/wi_1"), "shared_mlp.input_linear")
    return inputs | {f"{ours}/wo": "shared_mlp.output_linear"}


_FIELDS = (
    hf.sizes(vocab=32000, width=4096, mlp=11008, layers=32, heads=32)
    | hf.gqa(kv_heads=None, head_dim=None)
    | hf.named(attention_bias=False, embedding_multiplier=1.0, residual_multiplier=1.0, logits_scaling=1.0)
)
_STORED_EXPERTS = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}
ARCHITECTURES = {
    "granite": hf.Architecture(
        name="GraniteForCausalLM",
        fields=_FIELDS | hf.named(mlp_bias=False),
        keys={"decoder_block": "granite"},
        score_scale_field=_SCORES,
        usual={_SCORES: 1.0},
        read=lambda fields, keys: hf.uniform_layers(fields, _with_scale_of_scores(fields, keys)),
        yarn_by_halves=True,
    ),
    "granitemoehybrid": hf.Architecture(
        name="GraniteMoeHybridForCausalLM",
        fields=_FIELDS
        | hf.named(num_local_experts=8, num_experts_per_tok=2, mamba_conv_bias=True, mamba_proj_bias=False)
        | {
            "shared_intermediate_size": ("base_shared_mlp_dim", 1024),
            "mamba_n_heads": ("mamba_num_heads", 128),
            "mamba_d_head": ("mamba_head_dim", 64),
            "mamba_n_groups": ("mamba_num_groups", 1),
            "mamba_d_state": ("mamba_state_dim", 256),
            "mamba_d_conv": ("mamba_conv_kernel_dim", 4),
        },
        keys={"decoder_block": "granite"},
        parts=hf.LLAMA_PARTS
        | _shared_mlp("mlp")
        | _shared_mlp("shared_experts")
        | hf.stacked_experts("block_sparse_moe")
        | mamba.hf_parts("mamba"),
        joined=(
            Joined(("mlp/wi_0", "mlp/wi_1")),
            Joined(("shared_experts/wi_0", "shared_experts/wi_1")),
            Joined(hf.EXPERT_INPUTS),
            *mamba.HF_JOINED,
        ),
        stacks_experts=True,
        stacks_outputs_first=True,
        files=FileNames(read_as={file: own for own, file in _STORED_EXPERTS.items()}, written_as=_STORED_EXPERTS),
        score_scale_field=_SCORES,
        usual={_SCORES: 1.0},
        spellings={"layers_block_type": "layer_types"},
        also_read=("mamba_expand", "time_step_limit", "position_embedding_type"),
        prepare=_prepare_hybrid,
        restore=hybrids.without_infinity,
        read=_read_hybrid,
        write=_write_hybrid,
        yarn_by_halves=True,
        has_balance_loss=True,
    ),
}
