"""Says which changed keys the chosen architecture has no use for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from MaxText import console
from MaxText.model.pattern import shortest_period
from MaxText.model.spec import AttentionSpec, DeltaNetSpec, ModelSpec
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.sections.model import ExpertKeys, ModelKeys

_LLAMA3 = [
    "llama3_rope_factor",
    "llama3_rope_low_freq_factor",
    "llama3_rope_high_freq_factor",
    "llama3_rope_original_seq_len",
]
_EXTENSION = ["original_seq_len", "rope_factor", "mscale"]
_YARN = ["rope_theta", "beta_fast", "beta_slow", "rope_truncate", "rope_interleave"]
_LONGROPE = ["longrope_short_factor", "longrope_long_factor"]
_TIMESCALES = ["rope_min_timescale", "rope_max_timescale"]
_SCALINGS = ["rope_type", "rope_linear_scaling_factor", *_LLAMA3, *_EXTENSION, *_YARN, *_LONGROPE]
_LATENT = ["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
_TEMPERATURE = ["temperature_tuning_scale", "temperature_tuning_interval"]
_DELTA_NET = [key for key in ModelKeys.model_fields if key.startswith("gdn_")]
_ATTENTION = [
    *(key for key in ModelKeys.model_fields if key.startswith(("attention_", "attn_", "nope_"))),
    "use_qk_norm",
    "query_pre_attn_scalar",
    "fused_qkv",
]

Keys = Mapping[str, Any]
Reasons = Iterator[tuple[Iterable[str], str]]  # Some keys, and why they have no effect.


class FamilyTraits(NamedTuple):
    """Which of the keys that only some families read this one does."""

    fine_experts: bool
    shares_experts: bool
    has_attention_pattern: bool
    has_attention_interval: bool


def announce_idle_keys(keys: Keys, spec: ModelSpec, family: FamilyTraits) -> None:
    """Warns once of each such key, with the first reason that holds for it."""
    reasons: dict[str, str] = {}
    found = [
        *_of_mixers(keys, spec, family),
        *_of_positions(keys, spec.attentions),
        *_of_attention(keys, spec.attentions, family),
        *_of_output(spec),
        *_of_experts(keys, spec, family),
    ]
    for names, reason in found:
        for name in names:
            reasons.setdefault(name, reason)
    for name, reason in reasons.items():
        value = list(keys[name]) if isinstance(keys[name], tuple) else keys[name]
        if value != defaults()[name]:
            console.warn_once(f"{name}={value!s:.60} has no effect: {reason}.")


def _of_mixers(keys: Keys, spec: ModelSpec, family: FamilyTraits) -> Reasons:
    if not spec.attentions:
        yield _ATTENTION, "no layer has attention"
    if not any(isinstance(block.mixer, DeltaNetSpec) for block in spec.blocks):
        yield _DELTA_NET, "no layer is gated_delta_net; see token_mixers"
    sets_the_cycle = family.has_attention_interval and not keys["token_mixers"]
    if not sets_the_cycle and keys["inhomogeneous_layer_cycle_interval"] != shortest_period(spec.blocks):
        yield ["inhomogeneous_layer_cycle_interval"], "the layers follow attention_pattern and token_mixers"


def _of_positions(keys: Keys, attentions: list[AttentionSpec]) -> Reasons:
    rotary = [attention for attention in attentions if attention.rope]
    if not rotary:
        yield [*_SCALINGS, *_TIMESCALES], "the model has no rotary positions"
        if keys["partial_rotary_factor"]:
            yield ["partial_rotary_factor"], "use_rope is off"
    if not any(attention.window and not attention.chunked for attention in rotary):
        yield ["local_rope_max_timescale"], "no local_sliding layer has rotary positions"
    if keys["rope_type"] != "llama3.1":
        yield _LLAMA3, "it needs rope_type=llama3.1"
    if keys["rope_type"] != "longrope":
        yield _LONGROPE, "it needs rope_type=longrope"
    if keys["rope_type"] == "yarn":
        yield _TIMESCALES, "rope_type=yarn takes its base from rope_theta"
    else:
        unused = _YARN if keys["rope_type"] == "longrope" else _YARN + _EXTENSION
        yield unused, "it needs rope_type=yarn; other types take their base from rope_max_timescale"
    if not keys["temperature_tuning"]:
        yield _TEMPERATURE, "it needs temperature_tuning=true"
    elif not any(attention.temperature for attention in attentions):
        yield ["temperature_tuning", *_TEMPERATURE], "every layer has rotary positions; see nope_layer_interval"


def _of_attention(keys: Keys, attentions: list[AttentionSpec], family: FamilyTraits) -> Reasons:
    if not any(attention.window and not attention.chunked for attention in attentions):
        yield ["sliding_window_size"], "no layer is local_sliding"
    if not any(attention.chunked for attention in attentions):
        yield ["chunk_attn_window_size"], "no layer is a chunk layer"
    if not any(attention.qk_norm for attention in attentions):
        yield ["qk_norm_type"], "no layer has a QK norm; see use_qk_norm"
    if any(attention.latent for attention in attentions):
        yield ["head_dim"], "MLA's head sizes are qk_nope_head_dim, qk_rope_head_dim and v_head_dim"
        if keys["base_num_kv_heads"] != keys["base_num_query_heads"]:
            yield ["base_num_kv_heads"], "MLA has a key and a value for every query head"
    else:
        yield _LATENT, "it needs attention_type=mla"
        if keys["attention_pattern"]:
            yield ["attention_type"], "attention_pattern says what each layer sees"
        elif family.has_attention_pattern:
            yield ["attention_type"], "local and global layers alternate"


def _of_output(spec: ModelSpec) -> Reasons:
    if not spec.tied_head:
        yield ["normalize_embedding_logits"], "it needs logits_via_embedding=true"
    if not spec.mtp_depths:
        yield ["mtp_loss_scaling_factor"], "it needs mtp_num_layers"


def _of_experts(keys: Keys, spec: ModelSpec, family: FamilyTraits) -> Reasons:
    if not spec.moe:
        yield ExpertKeys.model_fields, "num_experts=1 makes the model dense"
    has_shared_experts = any(block.moe and block.mlp for block in spec.blocks)
    if not family.fine_experts:
        yield ["base_moe_mlp_dim"], "it needs decoder_block=deepseek, or another whose experts have their own width"
    elif all(block.moe for block in spec.blocks):
        yield ["base_mlp_dim"], "no layer is dense; experts have base_moe_mlp_dim"
    if keys["base_shared_mlp_dim"]:
        yield ["shared_experts"], "base_shared_mlp_dim gives their width"
    elif not family.shares_experts:
        yield ["shared_experts"], "it needs decoder_block=deepseek; base_shared_mlp_dim works in any block"
    if not has_shared_experts:
        yield ["shared_expert_gate"], "the model has no shared experts"
    if not any(block.mlp for block in spec.blocks):
        yield ["fused_mlp", "mlp_bias"], "it does not apply to routed experts"
    if not (spec.moe and spec.moe.biased):
        yield ["routed_bias_update_rate"], "it needs routed_bias=true, and a block other than gpt_oss"
    if keys["n_routing_groups"] <= 1:
        yield ["topk_routing_group"], "it needs n_routing_groups"
