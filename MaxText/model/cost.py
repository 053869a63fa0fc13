"""The FLOPs and the memory that follow from an architecture, for one token."""

from MaxText.model.spec import BlockSpec, ModelSpec, MoeSpec

_FLOPS_PER_WEIGHT = 6  # A multiply and an add, in one forward and two backward matmuls.


def weight_flops(spec: ModelSpec) -> float:
    """Returns the forward and backward FLOPs of the matmuls with weights. Recomputation is not counted."""
    blocks = sum(_active_weights(block, spec.embed) for block in spec.trained_blocks)
    heads = (1 + spec.mtp_depths) * spec.embed * spec.vocab_size
    mtp_projections = spec.mtp_depths * 2 * spec.embed**2
    return _FLOPS_PER_WEIGHT * (blocks + heads + mtp_projections)


def attention_flops(spec: ModelSpec, length: int) -> float:
    """Returns the forward and backward FLOPs that the token mixers need besides, such as those of attention scores."""
    return sum(block.mixer.cost(spec.embed, length).mixing_flops for block in spec.trained_blocks)


def activation_values(spec: ModelSpec) -> int:
    """Returns roughly how many values the backward pass needs when nothing is recomputed."""
    total = 0
    for block in spec.trained_blocks:
        total += 8 * spec.embed + block.mixer.cost(spec.embed, 1).activations
        if block.mlp:
            total += 5 * block.mlp.hidden
        if block.moe:
            total += int(experts_run(block.moe) * (5 * block.moe.hidden + 2 * spec.embed))
    return total


def experts_run(moe: MoeSpec) -> float:
    """Returns how many experts' worth of work a token costs, with padding and the reference's waste."""
    if moe.kernel != "dense":
        return moe.top_k
    return moe.top_k * moe.capacity_factor if moe.capacity_factor else moe.experts


def expert_weights(moe: MoeSpec, embed: int) -> int:
    """Counts the entries of one routed expert's matrices."""
    return (len(moe.activations) + 1) * (moe.latent or embed) * moe.hidden


def _active_weights(block: BlockSpec, embed: int) -> int:
    """Counts the entries of the matrices that one token meets."""
    total = block.mixer.cost(embed, 1).weights
    if block.mlp:
        projections = len(block.mlp.activations) + 1
        total += projections * embed * block.mlp.hidden
    if block.moe:
        router = embed * block.moe.experts
        total += router + 2 * embed * block.moe.latent + block.moe.top_k * expert_weights(block.moe, embed)
    if block.gates_shared_experts:
        total += embed
    if block.layer_input:  # Its two matrices, and its part of the projection that makes the inputs.
        total += 3 * embed * block.layer_input.width
    return total
