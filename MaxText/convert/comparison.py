"""Compares two architectures by what they compute, so that an import or an export loses nothing in silence."""

import dataclasses
from typing import Any

from MaxText.model.spec import AttentionSpec, BlockSpec, ModelSpec


def differences(ours: ModelSpec, theirs: ModelSpec) -> list[str]:
    """Returns what `ours` does differently, leaving out conventions that a change of the weights makes up for."""
    their_settings = settings(theirs)
    differing = {name: value for name, value in settings(ours).items() if value != their_settings.get(name)}
    return [name if " " in name else f"{name}={value}" for name, value in differing.items()]


def settings(spec: ModelSpec) -> dict[str, Any]:
    """Returns all that decides which function a model computes.

    An entry is named after its key. One that no key holds is named by words that fit into "cannot have ...".
    """
    # In `transformers`, layers differ in their windows and their experts alone. `_layer_pattern` notes any other way.
    first = spec.blocks[0]
    model = {
        "vocab_size": spec.vocab_size,
        "base_emb_dim": spec.embed,
        "final_logits_soft_cap": spec.logits_soft_cap,
        "use_post_attn_norm": first.post_attention_norm,
        "use_post_ffw_norm": first.post_mlp_norm,
        "norm_type": "layer" if spec.norm.layer_norm else "rms",
        "normalization_layer_epsilon": spec.norm.epsilon,
        "trainable_position_size": spec.learned_positions,
        "use_untrainable_positional_embedding": spec.sinusoidal_positions,
        "logits_via_embedding": spec.tied_head,
        "residual": first.residual,
        "these layers and windows": _layer_pattern(spec),
    }
    return _attention_settings(first.attention) | _mlp_settings(spec) | model | _expert_settings(spec.blocks[-1])


def _layer_pattern(spec: ModelSpec) -> list[tuple[bool, int, bool]]:
    """Returns for each block whether it has experts, its window, and whether it is otherwise like the first."""

    def remainder(block: BlockSpec) -> BlockSpec:
        return dataclasses.replace(block, mixer=dataclasses.replace(block.attention, window=0), mlp=None, moe=None)

    first = remainder(spec.blocks[0])
    return [(bool(block.moe), block.attention.window, remainder(block) == first) for block in spec.blocks]


def _attention_settings(attention: AttentionSpec) -> dict[str, Any]:
    rope = attention.rope
    return {
        "base_num_query_heads": attention.heads,
        "base_num_kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "attention_bias": attention.bias,
        "use_qk_norm": attention.qk_norm,
        "attn_logits_soft_cap": attention.soft_cap,
        # Numbers are compared to 9 digits, since the two sides reach them by different formulas.
        "these rotary positions": [f"{value:.9g}" for value in (*rope.frequencies, rope.amplitude)] if rope else None,
        "this latent attention": (attention.latent, f"{attention.query_scale:.9g}") if attention.latent else None,
    }


def _mlp_settings(spec: ModelSpec) -> dict[str, Any]:
    """Returns the settings of the dense feed-forward layers; in a model that has none, those of its experts."""
    first = spec.blocks[0]
    mlp = first.mlp or spec.blocks[-1].mlp
    widths = [layer.hidden for layer in (first.moe, mlp) if layer]
    activations: tuple[str, ...] = ()
    if mlp:
        activations = mlp.activations
    elif spec.moe:
        activations = (spec.moe.activation, "linear")
    return {
        "base_mlp_dim": widths[0],
        "mlp_activations": [name.replace("swish", "silu") for name in activations],
        "mlp_bias": bool(mlp and mlp.bias),
    }


def _expert_settings(block: BlockSpec) -> dict[str, Any]:
    moe = block.moe
    if not moe:
        return {}
    return {
        "num_experts": moe.experts,
        "num_experts_per_tok": moe.top_k,
        "base_moe_mlp_dim": moe.hidden,
        "shared_experts": block.mlp.hidden // moe.hidden if block.mlp else 0,
        "routed_score_func": moe.score,
        "norm_topk_prob": moe.normalized,
        "routed_scaling_factor": moe.scale,
        "n_routing_groups": moe.groups,
        "topk_routing_group": moe.top_groups,
        "routed_bias": moe.biased or moe.score == "sigmoid",  # DeepSeek-V3 always has one, which may be 0.
    }
