"""Compares two architectures by what they compute, so that an import or an export loses nothing in silence."""

from typing import Any

from MaxText.model.spec import BlockSpec, ModelSpec


def differences(ours: ModelSpec, theirs: ModelSpec) -> list[str]:
    """Returns what `ours` does differently, leaving out conventions that a change of the weights makes up for."""
    our_settings = settings(ours)
    their_settings = settings(theirs)
    if their_settings.get("routed_bias"):  # Theirs may be 0.
        our_settings.pop("routed_bias", None)
    differing = {name: value for name, value in our_settings.items() if value != their_settings.get(name)}
    return [name if " " in name else f"{name}={value}" for name, value in differing.items()]


def settings(spec: ModelSpec) -> dict[str, Any]:
    """Returns all that decides which function a model computes.

    An entry is named after its key. One that no key holds is named by words that fit into "cannot have ...". Layers
    differ only as `pattern.LayerKind` says, so each of the other settings is read from one layer that has it.
    """
    pre_norms = {block.pre_norms for block in spec.blocks}
    mlp_widths = {(bool(block.moe), block.mlp.hidden) for block in spec.blocks if block.mlp}
    model = {
        "vocab_size": spec.vocab_size,
        "base_emb_dim": spec.embed,
        "final_logits_soft_cap": spec.logits_soft_cap,
        "norm_position": "post_in_attention" if len(pre_norms) > 1 else "pre" if all(pre_norms) else "post",
        "use_post_attn_norm": all(block.post_attention_norm for block in spec.blocks if block.has_mixer),
        "use_post_ffw_norm": all(block.post_mlp_norm for block in spec.blocks if block.has_feed_forward),
        "norm_type": "layer" if spec.norm.layer_norm else "rms",
        "normalization_layer_epsilon": spec.norm.epsilon,
        "trainable_position_size": spec.learned_positions,
        "use_untrainable_positional_embedding": spec.sinusoidal_positions,
        "logits_via_embedding": spec.tied_head,
        "residual": min(block.residual for block in spec.blocks),  # A layer of one branch counts as sequential.
        "residual_multiplier": spec.branch_scale,
        "hidden_size_per_layer_input": spec.layer_input.width if spec.layer_input else 0,
        "vocab_size_per_layer_input": spec.layer_input and (spec.layer_input.rows or spec.vocab_size),
        "use_double_wide_mlp": len(mlp_widths) > len({has_experts for has_experts, _ in mlp_widths}),
        "this scaling of the layers": spec.blocks[0].scales_output,
        "these layers and windows": [_layer(block) for block in spec.blocks],
    }
    mixers: dict[str, Any] = {}
    for layers in spec.mixers_by_name.values():
        mixers |= layers[0].settings(layers)
    return mixers | _mlp_settings(spec) | model | _expert_settings(spec)


def _layer(block: BlockSpec) -> tuple[Any, ...]:
    return block.has_feed_forward, bool(block.moe), block.mixer.name, block.mixer.hf_layer_type, block.mixer.window


def _mlp_settings(spec: ModelSpec) -> dict[str, Any]:
    """Returns the settings of the dense feed-forward layers; in a model that has none, those of its experts."""
    dense = next((block.mlp for block in spec.blocks if block.mlp and not block.moe), None)
    mlp = dense or next((block.mlp for block in spec.blocks if block.mlp), None)
    sized = dense or spec.moe
    activated = mlp or spec.moe
    if not sized or not activated:
        return {}
    return {
        "base_mlp_dim": sized.hidden,
        "mlp_activations": [name.replace("swish", "silu") for name in activated.activations],
        "mlp_activations_limit": activated.limit or -1.0,
        "mlp_bias": bool(mlp and mlp.bias),
    }


def _expert_settings(spec: ModelSpec) -> dict[str, Any]:
    block = next((block for block in spec.blocks if block.moe), None)
    if not block or not block.moe:
        return {}
    moe = block.moe
    shared_width = block.mlp.hidden if block.mlp else 0
    return {
        "num_experts": moe.experts,
        "num_experts_per_tok": moe.top_k,
        "base_moe_mlp_dim": moe.hidden,
        "moe_latent_dim": moe.latent,
        "this gating of the experts": len(moe.activations),
        "shared_experts": shared_width // moe.hidden,
        "base_shared_mlp_dim": shared_width,
        "shared_expert_gate": block.gates_shared_experts,
        "these norms and scales of the experts": (block.separate_moe_norms, moe.expert_scale),
        "routed_score_func": moe.score,
        "norm_topk_prob": moe.normalized,
        "routed_scaling_factor": moe.scale,
        "n_routing_groups": moe.groups,
        "topk_routing_group": moe.top_groups,
        "routed_bias": moe.biased,
        "router_logit_bias": moe.logit_bias,
        "routed_mlp_bias": moe.expert_bias,
        "routed_weight_on_input": moe.weighs_input,
    }
