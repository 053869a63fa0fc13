"""The architecture, as frozen values. Nothing here knows of devices or precision."""

import dataclasses
from typing import Literal

from MaxText.model.user_mixer import Mixer
from MaxText.model.weights import ZEROS, Init


@dataclasses.dataclass(frozen=True)
class NormSpec:
    """RMSNorm, or LayerNorm."""

    epsilon: float
    layer_norm: bool = False  # Subtracts the mean and adds a bias.
    zero_centered: bool = False  # Scales by 1 + gamma.


@dataclasses.dataclass(frozen=True)
class RopeSpec:
    """Rotary position embedding, with any scaling already applied to its frequencies."""

    frequencies: tuple[float, ...]  # One for each rotated pair of channels.
    interleaved: bool = False  # Pairs are (2i, 2i + 1) instead of (i, i + pairs).
    amplitude: float = 1.0  # Multiplies the rotated channels.
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, for a document of more than `short_length` tokens.
    short_length: int = 0


@dataclasses.dataclass(frozen=True)
class TemperatureSpec:
    """Sharpens attention with distance: queries grow by 1 + scale * ln(1 + floor((position + 1) / interval))."""

    scale: float
    interval: int


@dataclasses.dataclass(frozen=True)
class LatentSpec:
    """The sizes of multi-head latent attention. A head has its plain channels first, then the rotary ones."""

    query_rank: int  # 0: queries have no bottleneck.
    kv_rank: int
    rotary_dim: int
    value_dim: int


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """Softmax attention: grouped-query, or with `latent` multi-head latent attention."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec | None
    # None folds 1/sqrt(head_dim) into the query's initial weights, as MaxText does, instead of scaling at run time.
    query_scale: float | None = None
    fused: bool = False
    bias: bool = False  # On the input projections.
    output_bias: bool = False
    qk_norm: Literal["", "head", "all_heads", "weightless"] = ""
    window: int = 0  # How many tokens a query sees, its own included. 0: all.
    chunked: bool = False  # The window does not slide: a query sees back to the last multiple of it.
    sinks: bool = False
    output_gate: bool = False
    temperature: TemperatureSpec | None = None
    soft_cap: float = 0.0
    dropout_rate: float = 0.0
    latent: LatentSpec | None = None

    @property
    def kind(self) -> str:
        """The mixer's row in `mixers.MIXERS`."""
        return "latent_attention" if self.latent else "attention"

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def cached_shapes(self) -> tuple[tuple[int, int], ...]:
        """The [heads, channels] of each array that the cache keeps of a token: its key and its value."""
        if self.latent:  # The value is the key's leading channels.
            return ((1, self.latent.kv_rank + self.latent.rotary_dim),)
        return (self.kv_heads, self.head_dim), (self.kv_heads, self.head_dim)


@dataclasses.dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet: linear attention. Its cache holds a state [key_dim, value_dim] for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: int  # How many tokens it spans.
    chunk: int  # How many tokens the kernel takes at a time.

    @property
    def kind(self) -> str:
        return "gated_delta_net"

    @property
    def convolved_channels(self) -> int:
        """The channels of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclasses.dataclass(frozen=True)
class PluggedInSpec:
    """A token mixer that a plug-in has added. Its cache holds its inputs."""

    name: str
    embed: int
    window: int  # How many tokens an output depends on, its own included. 0: all.
    definition: Mixer = dataclasses.field(compare=False, repr=False)

    @property
    def kind(self) -> str:
        return "plugged_in"

    @property
    def cached_shapes(self) -> tuple[tuple[int, int], ...]:
        return ((1, self.embed),)


# The spec of any token mixer. Each has a `kind`, and those that cache every token a `window` and `cached_shapes`.
MixerSpec = AttentionSpec | DeltaNetSpec | PluggedInSpec


@dataclasses.dataclass(frozen=True)
class MlpSpec:
    """A dense feed-forward layer, with one input projection for each activation."""

    hidden: int
    activations: tuple[str, ...]
    fused: bool = False
    bias: bool = False
    limit: float = 0.0  # When positive, cuts off the first projection from above, and the others on both sides.


@dataclasses.dataclass(frozen=True)
class MoeSpec:
    """Routed experts, each a feed-forward layer, of which a token visits `top_k`."""

    experts: int
    top_k: int
    hidden: int
    activations: tuple[str, ...]  # Of an expert's one or two input projections.
    limit: float = 0.0  # As in `MlpSpec`.
    expert_bias: bool = False
    weighs_input: bool = False  # A routing weight multiplies the expert's input, and not its output.
    logit_bias: bool = False  # The router has a bias that is learned by gradient.
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True  # The chosen experts' weights sum to 1, before `scale`.
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    biased: bool = False  # The choice has a bias that is steered towards an even load.
    bias_rate: float = 0.0
    capacity_factor: float = 0.0  # 0: no token is dropped.
    balance_weight: float = 0.0
    random_routing: bool = False
    # Both of the first two multiply the tokens in runs, but only the first may use that TPU kernel.
    kernel: Literal["grouped", "dense"] = "grouped"


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """One decoder block: a token mixer, then a feed-forward layer that is dense, of experts, or both."""

    mixer: MixerSpec
    mlp: MlpSpec | None  # Beside `moe`, it is the shared experts.
    moe: MoeSpec | None = None
    gates_shared_experts: bool = False
    pre_norms: bool = True
    post_attention_norm: bool = False
    post_mlp_norm: bool = False
    # parallel: both branches read the block's input. parallel_shared_norm: and through one norm.
    residual: Literal["sequential", "parallel", "parallel_shared_norm"] = "sequential"


@dataclasses.dataclass(frozen=True)
class GroupSpec:
    """A pattern of blocks that repeats. Its weights are stacked, and it is compiled once."""

    name: str
    pattern: tuple[tuple[str, BlockSpec], ...]  # Each block with the suffix of its weights' names.
    repeats: int


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """A whole architecture. The weights, their count and the FLOPs all follow from it."""

    vocab_size: int
    embed: int
    groups: tuple[GroupSpec, ...]
    norm: NormSpec
    tied_head: bool = False
    embedding_scale: float = 1.0
    logits_scale: float = 1.0
    logits_soft_cap: float = 0.0
    dropout_rate: float = 0.0
    vocab_multiple: int = 1
    learned_positions: int = 0
    sinusoidal_positions: bool = False
    init_std: float = 0.0  # 0: each weight's usual initialiser.
    zero_branch_ends: bool = False  # The last matrix of each branch starts at zero.
    mtp_depths: int = 0  # Of multi-token prediction.
    mtp_weight: float = 0.0
    stored_names: tuple[tuple[str, str], ...] = ()  # Parts of a block for which MaxText's family has other names.

    @property
    def padded_vocab_size(self) -> int:
        return self.vocab_size + -self.vocab_size % self.vocab_multiple

    @property
    def blocks(self) -> list[BlockSpec]:
        """Every block of the decoder, in order. They may all differ, so none stands for the others."""
        return [block for group in self.groups for _ in range(group.repeats) for _, block in group.pattern]

    @property
    def moe(self) -> MoeSpec | None:
        """The experts, which are alike in every block that has any."""
        return next((block.moe for block in self.blocks if block.moe), None)

    @property
    def attentions(self) -> list[AttentionSpec]:
        """The mixers that are softmax attention, in order."""
        return [block.mixer for block in self.blocks if isinstance(block.mixer, AttentionSpec)]

    @property
    def rope_switch(self) -> int:
        """The length past which LongRoPE rotates a whole document differently. 0: there is none."""
        return max((attention.rope.short_length for attention in self.attentions if attention.rope), default=0)

    @property
    def mtp_block(self) -> BlockSpec:
        """The block of each depth of multi-token prediction, which copies the decoder's last."""
        return self.blocks[-1]

    def init(self, usual: Init, ends_branch: bool = False) -> Init:
        """Returns a weight's initialiser. Under `init_std`, as in GPT-2, a branch's last matrix shrinks with depth."""
        if ends_branch and self.zero_branch_ends:
            return ZEROS
        if not self.init_std:
            return usual
        if ends_branch:
            return Init("normal", self.init_std * (2 * len(self.blocks)) ** -0.5)
        return Init("normal", self.init_std)
