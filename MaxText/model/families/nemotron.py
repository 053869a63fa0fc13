"""Nemotron-H and Nemotron 3. Each layer is one of Mamba-2, attention without positions, an MLP or experts."""

from typing import Any

from MaxText.model.families import Family, hf, hybrids
from MaxText.model.families.files import FileNames, Pieces
from MaxText.model.mixers import mamba
from MaxText.model.mixers.attention import FULL, HF_PARTS
from MaxText.model.mixers.recurrent import LINEAR
from MaxText.model.spec import BlockSpec, ModelSpec
from MaxText.pyconfig.files import defaults

FAMILIES = {
    "nemotron_h": Family(
        {"single_branch_layers": True, "use_rope": False, "fold_query_scale": False},
        token_mixers=("mamba2", "none"),
        fine_experts=True,
        shares_experts=True,
        ungated_experts=True,
        routed_score_func="sigmoid",
    ),
}

_TYPES = "layers_block_type"
_PATTERN = "hybrid_override_pattern"  # The published files have a letter for each layer instead.
_LETTERS = {LINEAR: "M", FULL: "*", "mlp": "-", "moe": "E"}
_MIXERS = {LINEAR: "mamba2", FULL: "attention", "mlp": "none", "moe": "none"}


def _prepare(fields: dict[str, Any]) -> dict[str, Any]:
    """The list of the layers' types decides the depth."""
    types = hybrids.stated_types(fields, _TYPES)
    if not types and _PATTERN in fields:
        by_letter = {letter: name for name, letter in _LETTERS.items()}
        letters = fields[_PATTERN]
        hf.require(isinstance(letters, str) and letters and set(letters) <= by_letter.keys(), fields, _PATTERN)
        types = [by_letter[letter] for letter in letters]
    types = types or [LINEAR, "moe", FULL, "mlp"]
    hf.require(set(types) <= _LETTERS.keys(), fields, _TYPES)
    return hf.without(fields, _PATTERN) | {_TYPES: types, "num_hidden_layers": len(types)}


def _restore(fields: dict[str, Any]) -> dict[str, Any]:
    return hybrids.without_infinity(hf.without(fields, _TYPES)) | {
        _PATTERN: "".join(_LETTERS[each] for each in fields[_TYPES])
    }


def _read(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    types = fields[_TYPES]
    dense = [layer for layer, each in enumerate(types) if each == "mlp"]
    keys = hybrids.with_mixers(keys | hybrids.read_time_step_limit(fields), [_MIXERS[each] for each in types], "mamba2")
    if not dense:
        keys["base_mlp_dim"] = defaults()["base_mlp_dim"]
    if "none" not in keys["token_mixers"]:
        keys = hf.without(keys, "mlp_")
    if "moe" not in types:
        return hf.with_experts(fields, keys, [], "n_routed_experts")
    hf.require(keys["num_experts"] > 1, fields, "n_routed_experts")
    return hf.with_routing_groups(keys) | {"mlp_only_layers": dense}


def _type_of(block: BlockSpec) -> str:
    if not block.has_mixer:
        return "moe" if block.moe else "mlp"
    return LINEAR if block.mixer.hf_layer_type == LINEAR else FULL


def _write(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    latent = {"moe_latent_size": fields["moe_latent_size"] or None}
    return fields | latent | hybrids.write_time_step_limit(spec) | {_TYPES: list(map(_type_of, spec.blocks))}


_PARTS = {
    "embedding": "model.embeddings",
    "decoder_norm": "model.norm_f",
    "logits_dense": "lm_head",
    "layer": "model.layers.{}",
    "pre_self_attention_layer_norm": "norm",
    "post_self_attention_layer_norm": "norm",
    "mlp/wi_0": "mixer.up_proj",
    "mlp/wo": "mixer.down_proj",
    "shared_experts/wi_0": "mixer.shared_experts.up_proj",
    "shared_experts/wo": "mixer.shared_experts.down_proj",
    "MoeBlock_0/gate": "mixer.gate",
    "MoeBlock_0/wi_0": "mixer.experts.up_proj",
    "MoeBlock_0/wo": "mixer.experts.down_proj",
    "MoeBlock_0/to_latent": "mixer.fc1_latent_proj",
    "MoeBlock_0/from_latent": "mixer.fc2_latent_proj",
    **{ours: theirs.replace("self_attn", "mixer") for ours, theirs in HF_PARTS.items() if theirs.endswith("_proj")},
    **mamba.hf_parts("mixer"),
}
ARCHITECTURES = {
    "nemotron_h": hf.Architecture(
        name="NemotronHForCausalLM",
        fields=hf.sizes(vocab=131072, width=4096, mlp=21504, layers=4, heads=32)
        | hf.named(n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=7688, n_group=1, topk_group=1)
        | hf.named(routed_scaling_factor=1.0, norm_topk_prob=True, mlp_bias=False, head_dim=128)
        | hf.named(mamba_num_heads=128, mamba_head_dim=64)
        | {
            "num_key_value_heads": ("base_num_kv_heads", 8),
            "layer_norm_epsilon": ("normalization_layer_epsilon", 1e-5),
            "moe_shared_expert_intermediate_size": ("base_shared_mlp_dim", 7688),
            "moe_latent_size": ("moe_latent_dim", None),
            "ssm_state_size": ("mamba_state_dim", 128),
            "n_groups": ("mamba_num_groups", 8),
            "conv_kernel": ("mamba_conv_kernel_dim", 4),
            "use_conv_bias": ("mamba_conv_bias", True),
            "use_bias": ("mamba_proj_bias", False),
        },
        # The class never ties its head, whatever the config says.
        keys={"decoder_block": "nemotron_h", "routed_bias": True, "logits_via_embedding": False},
        parts=_PARTS,
        joined=mamba.HF_JOINED,
        stacks_experts=True,
        stacks_outputs_first=True,
        files=FileNames(
            read_as={r"^backbone\.": "model."},
            written_as={r"^model\.": "backbone."},
            pieces=Pieces.of_experts("up_proj", "down_proj"),
        ),
        only={"mamba_hidden_act": "silu"},
        activation=("mlp_hidden_act", "relu2"),
        gated=False,
        rope_theta=None,
        context=4096,
        has_padding_idx=False,
        peft_refuses=("mamba/out",),
        spellings={
            "layer_types": _TYPES,
            "num_local_experts": "n_routed_experts",
            "mamba_n_groups": "n_groups",
            "mamba_d_conv": "conv_kernel",
            "mamba_dt_limit": "time_step_limit",
            "mamba_conv_bias": "use_conv_bias",
        },
        also_read=(_TYPES, _PATTERN, "time_step_limit"),
        prepare=_prepare,
        restore=_restore,
        read=_read,
        write=_write,
    ),
}
