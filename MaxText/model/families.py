"""Turns the model keys into a `ModelSpec`. The only reader of `decoder_block`."""

from MaxText.errors import Refusal
from MaxText.model.rope import rope_spec
from MaxText.model.spec import AttentionSpec, BlockSpec, GroupSpec, MlpSpec, ModelSpec, NormSpec
from MaxText.pyconfig.sections.model import ExpertKeys, ModelKeys, PositionKeys


def model_spec(keys: ModelKeys, positions: PositionKeys, experts: ExpertKeys) -> ModelSpec:
    # Doublings go to the hidden sizes, then the width, then the depth, in turn.
    rounds, rest = divmod(keys.global_parameter_scale.bit_length() - 1, 3)
    hidden_scale, embed = 2 ** (rounds + (rest >= 1)), keys.base_emb_dim * 2 ** (rounds + (rest == 2))
    if keys.fused_qkv and keys.base_num_kv_heads != keys.base_num_query_heads:
        raise Refusal(
            f"fused_qkv stores equally many query and kv heads, but there are {keys.base_num_query_heads} "
            f"and {keys.base_num_kv_heads}. Set fused_qkv=false."
        )
    attention = AttentionSpec(
        heads=keys.base_num_query_heads * hidden_scale,
        kv_heads=keys.base_num_kv_heads * hidden_scale,
        head_dim=keys.head_dim,
        rope=rope_spec(positions, keys.head_dim),
        fused=keys.fused_qkv,
    )
    block = BlockSpec(attention, MlpSpec(keys.base_mlp_dim * hidden_scale, keys.mlp_activations, keys.fused_mlp))
    return ModelSpec(
        vocab_size=keys.vocab_size,
        embed=embed,
        groups=(GroupSpec("layers", (("", block),), keys.base_num_decoder_layers * 2**rounds),),
        norm=NormSpec(keys.normalization_layer_epsilon),
        tied_head=keys.logits_via_embedding,
        logits_scale=embed**-0.5 if keys.logits_via_embedding and keys.normalize_embedding_logits else 1.0,
        dropout_rate=keys.dropout_rate,
    )
