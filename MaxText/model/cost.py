"""Arithmetic and memory that follow from the architecture."""

from MaxText.model.spec import AttentionSpec, BlockSpec, ModelSpec


def weight_flops(spec: ModelSpec) -> float:
    """Forward and backward FLOPs per token in products with weights. Recomputation is not counted."""
    blocks = sum(_active_weights(block, spec.embed) for block in _trained_blocks(spec))
    heads = (1 + spec.mtp_depths) * spec.embed * spec.vocab_size
    return 6 * (blocks + heads + spec.mtp_depths * 2 * spec.embed**2)


def attention_flops(spec: ModelSpec, length: int) -> float:
    """The same for scores and mixing, counting only what the causal mask and the window leave."""
    total = 0.0
    for attention in (block.attention for block in _trained_blocks(spec)):
        window = min(attention.window or length, length)
        mean_keys = window - window**2 / (2 * length)
        total += 6 * mean_keys * attention.heads * (attention.head_dim + attention.value_dim)
    return total


def activation_values(spec: ModelSpec) -> int:
    """Roughly how many values per token the backward pass needs when nothing is recomputed."""
    total = 0
    for block in _trained_blocks(spec):
        total += 8 * spec.embed + 3 * block.attention.heads * (block.attention.head_dim + block.attention.value_dim)
        if block.mlp:
            total += 5 * block.mlp.hidden
        if moe := block.moe:
            total += (moe.experts if moe.kernel == "dense" else moe.top_k) * (5 * moe.hidden + 2 * spec.embed)
    return total


def _trained_blocks(spec: ModelSpec) -> list[BlockSpec]:
    return spec.blocks + spec.blocks[-1:] * spec.mtp_depths


def _active_weights(block: BlockSpec, embed: int) -> int:
    dense = (len(block.mlp.activations) + 1) * block.mlp.hidden if block.mlp else 0
    routed = block.moe.experts + 3 * block.moe.top_k * block.moe.hidden if block.moe else 0
    return _attention_weights(block.attention, embed) + embed * (dense + routed)


def _attention_weights(spec: AttentionSpec, embed: int) -> int:
    if not (latent := spec.latent):
        return 2 * embed * (spec.heads + spec.kv_heads) * spec.head_dim
    queries = spec.heads * spec.head_dim
    to_queries = latent.query_rank * (embed + queries) if latent.query_rank else embed * queries
    expansion = latent.kv_rank * spec.heads * (spec.head_dim - latent.rotary_dim + latent.value_dim)
    return to_queries + embed * (latent.kv_rank + latent.rotary_dim + spec.heads * latent.value_dim) + expansion
