"""Turns the model keys into a `ModelSpec`. The only reader of `decoder_block`."""

import dataclasses
from typing import Literal

from MaxText.errors import Refusal
from MaxText.model.idle_keys import announce_idle_keys
from MaxText.model.rope import rope_spec
from MaxText.model.spec import AttentionSpec, BlockSpec, GroupSpec, LatentSpec, MlpSpec, ModelSpec, MoeSpec, NormSpec
from MaxText.pyconfig.section import AutoBool
from MaxText.pyconfig.sections.model import ExpertKeys, ModelKeys, PositionKeys


@dataclasses.dataclass(frozen=True)
class Family:
    """What `auto` keys mean for a family, and what else sets it apart from Llama."""

    norm_type: Literal["rms", "layer"] = "rms"
    zero_centered_gamma: bool = False
    biases: bool = False
    use_rope: bool = True
    use_qk_norm: bool = False
    fold_query_scale: bool = True
    residual: Literal["sequential", "parallel", "parallel_shared_norm"] = "sequential"
    alternating: bool = False  # Layers come in pairs: a local one, then a global one.
    fine_experts: bool = False  # Experts have a width of their own, and some are shared.
    stored_names: dict[str, str] = dataclasses.field(default_factory=dict)  # MaxText's, where not as in Llama.


_ATTENTION_NORM = {"pre_self_attention_layer_norm": "pre_self_attention_norm"}
_GEMMA_NAMES = _ATTENTION_NORM | {"post_self_attention_layer_norm": "pre_ffw_norm"}
_GPT3_NAMES = _ATTENTION_NORM | {"post_self_attention_layer_norm": "mlp/mlp_layer_norm"}
_DEEPSEEK_NAMES = {"MoeBlock_0": "DeepSeekMoeBlock_0/MoeBlock_0", "shared_experts": "DeepSeekMoeBlock_0/shared_experts"}
_GPT2 = Family(norm_type="layer", biases=True, use_rope=False, fold_query_scale=False)

FAMILIES = {
    "default": Family(residual="parallel_shared_norm", stored_names=_ATTENTION_NORM),
    "llama2": Family(),
    "mistral": Family(),
    "mixtral": Family(),
    "gemma": Family(stored_names=_GEMMA_NAMES),
    "gemma2": Family(alternating=True, stored_names=_GEMMA_NAMES),
    "gpt2": _GPT2,
    "gpt3": dataclasses.replace(_GPT2, zero_centered_gamma=True, stored_names=_GPT3_NAMES),
    "gpt_neox": dataclasses.replace(_GPT2, use_rope=True, residual="parallel"),
    "qwen3": Family(use_qk_norm=True),
    "deepseek": Family(fine_experts=True, stored_names=_DEEPSEEK_NAMES),
}


def model_spec(keys: ModelKeys, positions: PositionKeys, experts: ExpertKeys) -> ModelSpec:
    if keys.vocab_size == -1:
        raise Refusal("vocab_size=-1 takes the tokenizer's size, but none is named. Set tokenizer_path or vocab_size.")
    family = FAMILIES[keys.decoder_block]
    # Doublings go to the hidden sizes, then the width, then the depth, in turn.
    rounds, rest = divmod(keys.global_parameter_scale.bit_length() - 1, 3)
    hidden_scale, embed = 2 ** (rounds + (rest >= 1)), keys.base_emb_dim * 2 ** (rounds + (rest == 2))
    layers = keys.base_num_decoder_layers * 2**rounds

    residual = family.residual
    if _settled(keys.parallel_residual, residual != "sequential") == (residual == "sequential"):
        residual = "parallel" if keys.parallel_residual else "sequential"
    mlp = MlpSpec(
        keys.base_mlp_dim * hidden_scale, keys.mlp_activations, keys.fused_mlp, _settled(keys.mlp_bias, family.biases)
    )
    dense = BlockSpec(
        _attention(keys, positions, family, hidden_scale),
        mlp,
        post_attention_norm=keys.use_post_attn_norm,
        post_mlp_norm=keys.use_post_ffw_norm,
        residual=residual,
    )
    runs = [("layers", dense, layers)]
    if experts.num_experts > 1:
        prefix = experts.first_num_dense_layers
        if prefix >= layers:
            raise Refusal(f"first_num_dense_layers={prefix} leaves none of the {layers} layers for experts. Lower it.")
        hidden = experts.base_moe_mlp_dim * hidden_scale if family.fine_experts else mlp.hidden
        shared = dataclasses.replace(mlp, hidden=hidden * experts.shared_experts * family.fine_experts)
        moe = _moe(experts, hidden, keys.mlp_activations[0])
        sparse = dataclasses.replace(dense, mlp=shared if shared.hidden else None, moe=moe)
        name = "moe_layers" if prefix or family.fine_experts else "layers"
        runs = [("dense_layers", dense, prefix), (name, sparse, layers - prefix)]

    norm_type = family.norm_type if keys.norm_type == "auto" else keys.norm_type
    zero_centered = _settled(keys.zero_centered_gamma, family.zero_centered_gamma)
    spec = ModelSpec(
        vocab_size=keys.vocab_size,
        embed=embed,
        groups=tuple(GroupSpec(name, _pattern(block, family), repeats) for name, block, repeats in runs if repeats),
        norm=NormSpec(keys.normalization_layer_epsilon, norm_type == "layer", zero_centered),
        tied_head=keys.logits_via_embedding,
        logits_scale=embed**-0.5 if keys.logits_via_embedding and keys.normalize_embedding_logits else 1.0,
        logits_soft_cap=keys.final_logits_soft_cap,
        dropout_rate=keys.dropout_rate,
        vocab_multiple=keys.make_vocab_size_divisible_by,
        learned_positions=max(positions.trainable_position_size, 0),
        sinusoidal_positions=positions.use_untrainable_positional_embedding,
        init_std=keys.init_method_std,
        mtp_depths=keys.mtp_num_layers,
        mtp_weight=keys.mtp_loss_scaling_factor,
        stored_names=tuple(family.stored_names.items()),
    )
    announce_idle_keys(keys.model_dump() | positions.model_dump() | experts.model_dump(), spec, family.fine_experts)
    return spec


def _settled(key: AutoBool, usual: bool) -> bool:
    return usual if key == "auto" else key


def _attention(keys: ModelKeys, positions: PositionKeys, family: Family, hidden_scale: int) -> AttentionSpec:
    heads, kv_heads = keys.base_num_query_heads * hidden_scale, keys.base_num_kv_heads * hidden_scale
    head_dim, latent, qk_norm = keys.head_dim, None, _settled(keys.use_qk_norm, family.use_qk_norm)
    if keys.attention_type == "mla":
        latent = LatentSpec(keys.q_lora_rank, keys.kv_lora_rank, keys.qk_rope_head_dim, keys.v_head_dim)
        head_dim, kv_heads = keys.qk_nope_head_dim + keys.qk_rope_head_dim, heads
        if qk_norm or keys.fused_qkv:
            raise Refusal(
                "attention_type=mla has its own projections and norms. Set use_qk_norm and fused_qkv to false."
            )
    local = keys.attention_type == "local_sliding" or family.alternating
    if local and not keys.sliding_window_size:
        raise Refusal("The model has local attention layers, but sliding_window_size=0. Give them a window.")
    if keys.sliding_window_size and not (local or latent):
        raise Refusal(
            f"sliding_window_size={keys.sliding_window_size} does not apply to attention_type=global. "
            "Set attention_type=local_sliding."
        )
    if keys.fused_qkv and kv_heads != heads:
        raise Refusal(
            f"fused_qkv stores equally many query and kv heads, but there are {heads} and {kv_heads}. "
            "Set fused_qkv=false."
        )
    folded = _settled(keys.fold_query_scale, family.fold_query_scale and not (qk_norm or latent))
    if folded and (qk_norm or latent):
        raise Refusal("QK norm and MLA scale their queries at run time. Set fold_query_scale=auto.")
    rope, scale = None, head_dim**-0.5
    if _settled(positions.use_rope, family.use_rope):
        rope = rope_spec(positions, latent.rotary_dim if latent else head_dim)
    if rope and latent:  # DeepSeek applies YaRN's correction to the whole head.
        rope, scale = dataclasses.replace(rope, amplitude=1.0), scale * rope.amplitude**2
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=rope,
        query_scale=None if folded else scale,
        fused=keys.fused_qkv,
        bias=_settled(keys.attention_bias, family.biases),
        qk_norm=qk_norm,
        window=keys.sliding_window_size,
        soft_cap=keys.attn_logits_soft_cap,
        dropout_rate=keys.attention_dropout_rate,
        latent=latent,
    )


def _moe(keys: ExpertKeys, hidden: int, activation: str) -> MoeSpec:
    grouped = keys.n_routing_groups > 1
    return MoeSpec(
        experts=keys.num_experts,
        top_k=keys.num_experts_per_tok,
        hidden=hidden,
        activation=activation,
        score=keys.routed_score_func or "softmax",
        normalized=_settled(keys.norm_topk_prob, keys.routed_score_func != "softmax"),
        scale=keys.routed_scaling_factor,
        groups=keys.n_routing_groups if grouped else 1,
        top_groups=keys.topk_routing_group if grouped else 1,
        biased=keys.routed_bias,
        bias_rate=keys.routed_bias_update_rate,
        capacity_factor=max(keys.capacity_factor, 0),
        balance_weight=keys.load_balance_loss_weight,
        kernel="dense" if not keys.sparse_matmul else "megablox" if keys.megablox else "tiled",
    )


def _pattern(block: BlockSpec, family: Family) -> tuple[tuple[str, BlockSpec], ...]:
    if not family.alternating:
        return (("", block),)
    unlimited = dataclasses.replace(block, attention=dataclasses.replace(block.attention, window=0))
    return ("_local", block), ("_global", unlimited)
