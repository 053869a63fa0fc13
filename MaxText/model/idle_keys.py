"""Says which changed keys the chosen architecture has no use for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from MaxText import console
from MaxText.model.spec import AttentionSpec, ModelSpec
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.sections.model import ExpertKeys

_LLAMA3 = [
    "llama3_rope_factor",
    "llama3_rope_low_freq_factor",
    "llama3_rope_high_freq_factor",
    "llama3_rope_original_seq_len",
]
_YARN = ["original_seq_len", "rope_theta", "rope_factor", "beta_fast", "beta_slow", "mscale"]
_TIMESCALES = ["rope_min_timescale", "rope_max_timescale"]
_ROTARY = ["rope_type", "rope_linear_scaling_factor", *_TIMESCALES, *_LLAMA3, *_YARN]
_LATENT = ["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]

Keys = Mapping[str, Any]
Reasons = Iterator[tuple[Iterable[str], str]]  # Some keys, and why they have no effect.


def announce_idle_keys(keys: Keys, spec: ModelSpec, fine_experts: bool, alternating: bool) -> None:
    """Warns once of each such key, with the first reason that holds for it."""
    reasons: dict[str, str] = {}
    found = [*_of_attention(keys, spec, alternating), *_of_output(spec), *_of_experts(keys, spec, fine_experts)]
    for names, reason in found:
        for name in names:
            reasons.setdefault(name, reason)
    for name, reason in reasons.items():
        if keys[name] != defaults()[name]:
            console.warn_once(f"{name}={keys[name]} has no effect: {reason}.")


def _of_attention(keys: Keys, spec: ModelSpec, alternating: bool) -> Reasons:
    attentions = [block.mixer for block in spec.blocks if isinstance(block.mixer, AttentionSpec)]
    if not any(attention.rope for attention in attentions):
        yield _ROTARY, "the model has no rotary positions"
        if keys["partial_rotary_factor"]:
            yield ["partial_rotary_factor"], "use_rope is off"
    if keys["rope_type"] != "llama3.1":
        yield _LLAMA3, "it needs rope_type=llama3.1"
    if keys["rope_type"] == "yarn":
        yield _TIMESCALES, "rope_type=yarn takes its base from rope_theta"
    else:
        yield _YARN, "it needs rope_type=yarn; other types take their base from rope_max_timescale"

    if any(attention.latent for attention in attentions):
        yield ["head_dim"], "MLA's head sizes are qk_nope_head_dim, qk_rope_head_dim and v_head_dim"
        if keys["base_num_kv_heads"] != keys["base_num_query_heads"]:
            yield ["base_num_kv_heads"], "MLA has a key and a value for every query head"
    else:
        yield _LATENT, "it needs attention_type=mla"
        if alternating:
            yield ["attention_type"], "local and global layers alternate"


def _of_output(spec: ModelSpec) -> Reasons:
    if not spec.tied_head:
        yield ["normalize_embedding_logits"], "it needs logits_via_embedding=true"
    if not spec.mtp_depths:
        yield ["mtp_loss_scaling_factor"], "it needs mtp_num_layers"


def _of_experts(keys: Keys, spec: ModelSpec, fine_experts: bool) -> Reasons:
    if not spec.moe:
        yield ExpertKeys.model_fields, "num_experts=1 makes the model dense"
    if not fine_experts:
        yield ["base_moe_mlp_dim", "shared_experts"], "it needs decoder_block=deepseek"
    elif all(block.moe for block in spec.blocks):
        yield ["base_mlp_dim"], "no layer is dense; experts have base_moe_mlp_dim"
    if not any(block.mlp for block in spec.blocks):
        yield ["fused_mlp", "mlp_bias"], "it does not apply to routed experts"
    if not keys["sparse_matmul"]:
        yield ["megablox"], "it needs sparse_matmul=true"
    if not keys["routed_bias"]:
        yield ["routed_bias_update_rate"], "it needs routed_bias=true"
    if keys["n_routing_groups"] <= 1:
        yield ["topk_routing_group"], "it needs n_routing_groups"
