"""Arithmetic and memory that follow from the architecture."""

from MaxText.model.spec import BlockSpec, ModelSpec


def weight_flops(spec: ModelSpec) -> float:
    """Forward and backward FLOPs per token in products with weights. Recomputation is not counted."""
    return 6 * (sum(_active_weights(block, spec.embed) for block in spec.blocks) + spec.embed * spec.vocab_size)


def attention_flops(spec: ModelSpec, length: int) -> float:
    """The same for scores and mixing, counting only what the causal mask and the window leave."""
    total = 0.0
    for block in spec.blocks:
        window = min(block.attention.window or length, length)
        mean_keys = window - window**2 / (2 * length)
        total += 12 * mean_keys * block.attention.heads * block.attention.head_dim
    return total


def activation_values(spec: ModelSpec) -> int:
    """Roughly how many values per token the backward pass needs when nothing is recomputed."""
    return sum(
        8 * spec.embed + 6 * block.attention.heads * block.attention.head_dim + 5 * block.mlp.hidden
        for block in spec.blocks
    )


def _active_weights(block: BlockSpec, embed: int) -> int:
    attention = block.attention
    projections = 2 * (attention.heads + attention.kv_heads) * attention.head_dim
    return embed * (projections + (len(block.mlp.activations) + 1) * block.mlp.hidden)
