"""Says which changed keys the chosen architecture has no use for."""

from collections.abc import Mapping
from typing import Any

from MaxText import console
from MaxText.model.spec import ModelSpec
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.sections.model import ExpertKeys

_LLAMA3 = "llama3_rope_factor llama3_rope_low_freq_factor llama3_rope_high_freq_factor llama3_rope_original_seq_len"
_YARN = "original_seq_len rope_theta rope_factor beta_fast beta_slow mscale"
_TIMESCALES = "rope_min_timescale rope_max_timescale"
_LATENT = "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"


def announce_idle_keys(keys: Mapping[str, Any], spec: ModelSpec, fine_experts: bool) -> None:
    attention, moe, rope_type = spec.blocks[0].attention, spec.blocks[-1].moe, keys["rope_type"]
    rotary = f"rope_type rope_linear_scaling_factor {_TIMESCALES} {_LLAMA3} {_YARN}"
    # The first reason that holds for a key is the one given.
    reasons = [
        (not attention.rope, rotary, "the model has no rotary positions"),
        (not attention.rope and keys["partial_rotary_factor"], "partial_rotary_factor", "use_rope is off"),
        (rope_type != "llama3.1", _LLAMA3, "it needs rope_type=llama3.1"),
        (rope_type != "yarn", _YARN, "it needs rope_type=yarn; other types take their base from rope_max_timescale"),
        (rope_type == "yarn", _TIMESCALES, "rope_type=yarn takes its base from rope_theta"),
        (not attention.latent, _LATENT, "it needs attention_type=mla"),
        (attention.latent, "head_dim", "MLA's head sizes are qk_nope_head_dim, qk_rope_head_dim and v_head_dim"),
        (
            attention.latent and keys["base_num_kv_heads"] != keys["base_num_query_heads"],
            "base_num_kv_heads",
            "MLA has a key and a value for every query head",
        ),
        (
            len(spec.groups[0].pattern) > 1 and not attention.latent,
            "attention_type",
            "local and global layers alternate",
        ),
        (not spec.tied_head, "normalize_embedding_logits", "it needs logits_via_embedding=true"),
        (not spec.mtp_depths, "mtp_loss_scaling_factor", "it needs mtp_num_layers"),
        (not moe, " ".join(ExpertKeys.model_fields), "num_experts=1 makes the model dense"),
        (not fine_experts, "base_moe_mlp_dim shared_experts", "it needs decoder_block=deepseek"),
        (fine_experts and spec.blocks[0].moe, "base_mlp_dim", "no layer is dense; experts have base_moe_mlp_dim"),
        (not any(block.mlp for block in spec.blocks), "fused_mlp mlp_bias", "it does not apply to routed experts"),
        (not keys["sparse_matmul"], "megablox", "it needs sparse_matmul=true"),
        (not keys["routed_bias"], "routed_bias_update_rate", "it needs routed_bias=true"),
        (keys["n_routing_groups"] <= 1, "topk_routing_group", "it needs n_routing_groups"),
    ]
    idle = {key: reason for holds, names, reason in reversed(reasons) if holds for key in names.split()}
    for key, reason in idle.items():
        if keys[key] != defaults()[key]:
            console.warn_once(f"{key}={keys[key]} has no effect: {reason}.")
