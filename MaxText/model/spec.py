"""The architecture, as frozen values. None of them depends on the devices or the precision."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
from flax import nnx

from MaxText.model.execution import Execution
from MaxText.model.weights import ZEROS, Init
from MaxText.pyconfig.usage import Condition

NO_MIXER = "none"  # The entry of `token_mixers` for a layer without one.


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


class MixerCost(NamedTuple):
    """What a mixer costs for one token."""

    weights: int  # The entries of its matrices.
    mixing_flops: float  # Forward and backward, apart from the matmuls with those.
    activations: int  # Roughly how many values the backward pass needs when nothing is recomputed.


class TensorCost(NamedTuple):
    """What it costs for one token to keep a named tensor for the backward pass, or to recompute it."""

    values: float
    flops: float  # Of the forward pass that makes it.


class StateArray(NamedTuple):
    """One array that a recurrent mixer carries from token to token. The cache adds a first axis for its slots."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]  # Logical names, such as `cache_heads`.
    float32: bool = False  # Otherwise it has the compute type.


class HfScores(NamedTuple):
    """How a Hugging Face model computes attention scores, where converting the weights makes up for a difference."""

    query_scale: float  # What grouped-query attention multiplies its scores by.
    rotary_gain: float  # What MLA multiplies its rotary channels' scores by, beyond what the keys give.
    interleaved: bool  # RoPE pairs neighbouring channels.


class MixerSpec(abc.ABC):
    """All that the rest of the package asks of a token mixer. Each module of `mixers/` has a frozen subclass."""

    name: str  # Its entry in `token_mixers`.
    stored_name = "mixer"  # Of its weights within a block.
    window = 0  # How many tokens an output depends on, its own included. 0: all earlier ones.
    head_dim = 0  # Of the heads that it gives the attention kernel. 0: it does not call that.
    rope: RopeSpec | None = None
    splits_sequences = False  # Under context parallelism, it need not gather each sequence on one device.
    plain_norms: ClassVar[tuple[str, ...]] = ()  # Its norms that never scale by 1 + gamma.

    @abc.abstractmethod
    def module(self, model: "ModelSpec", execution: Execution) -> nnx.Module:
        """Returns the module that declares its weights.

        That is called with `x` [batch, length, embed], a `Context` and a `LayerCache` or None. It returns an `Outcome`:
        an array of the same shape, and the cache with these tokens added.
        """

    @abc.abstractmethod
    def cost(self, embed: int, length: int) -> MixerCost:
        """Returns the mean cost of a token in a sequence of this length."""

    def remat_tensors(self, embed: int, length: int) -> dict[str, TensorCost]:
        """Returns the cost of each tensor that it names for `remat.py`. What no policy can spare has the name ""."""
        cost = self.cost(embed, length)
        return {"": TensorCost(0, 2 * cost.weights + cost.mixing_flops / 3)}

    @property
    def cached_shapes(self) -> tuple[tuple[int, int], ...]:
        """The [heads, channels] of each array that the KV cache keeps of every token."""
        return ()

    @property
    def state(self) -> tuple[StateArray, ...]:
        """The arrays that a recurrent mixer decodes from, instead of a KV cache."""
        return ()

    @property
    def index_dim(self) -> int:
        """The channels of the indexer's key, which the KV cache keeps too. 0: it has no indexer."""
        return 0

    @property
    def lends(self) -> bool:
        """Whether it may leave something in `Context.shared` for later layers."""
        return False

    @property
    def borrowed_parts(self) -> tuple[str, ...]:
        """The modules that it lacks, since it takes their results from an earlier layer."""
        return ()

    def alone(self) -> Self:
        """Returns the mixer as it would be if it neither lent nor borrowed."""
        return self

    def places_in(self, larger: Self) -> dict[str | None, Sequence[int]] | None:
        """Says how `grow` fits it into a larger mixer that computes the same. None: it does not fit.

        Each logical axis that grows gets, for each of its entries, the old entry that it copies, or -1 for a new one.
        """
        return {} if larger == self else None

    @property
    def query_heads(self) -> int:
        """The number of heads whose largest logit it can record. 0: it has no softmax."""
        return 0

    def clip_factors(self, shrink: jax.Array) -> dict[str, jax.Array]:
        """Returns the factors on its weights, by name, that multiply each head's logits by `shrink` [heads].

        A factor has as many axes as its weight, and broadcasts against it.
        """
        return {}

    @property
    def tensor_parallel_heads(self) -> int:
        """The number of heads, which tensor parallelism must divide. 0: it has none."""
        return 0

    @property
    def hf_layer_type(self) -> str:
        """Its entry in the `layer_types` of a Hugging Face config. Empty: it can be neither imported nor exported."""
        return ""

    def hf_conversion(self, module: str, channels: int, theirs: HfScores) -> dict[str, Any]:
        """Returns the `order` and the `gain` that `hf_links.Link` applies to one of its modules, if it needs any."""
        return {}

    @classmethod
    def verdicts(cls, layers: Sequence[Self]) -> dict[Condition, object]:
        """Says whether a model's layers of this class meet the conditions on its keys, if any but `with_mixer`."""
        return {}

    @classmethod
    def settings(cls, layers: Sequence[Self]) -> dict[str, Any]:
        """Returns what decides the function of a model's layers of this class, as `comparison.settings` names it."""
        return {}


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
    latent: int = 0  # When positive, the experts work in this width, between two projections that all share.
    latent_bias: bool = False
    expert_bias: bool = False
    weighs_input: bool = False  # A routing weight multiplies the expert's input, and not its output.
    expert_scale: bool = False  # A learned factor for each expert multiplies its routing weight.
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
class LayerInputSpec:
    """Per-layer embeddings."""

    width: int
    rows: int  # Of their table. 0: as many as the embedding has.
    activation: str


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """One decoder block: a token mixer, then a feed-forward layer that is dense, of experts, or both.

    Either of the two branches may be absent.
    """

    mixer: MixerSpec
    mlp: MlpSpec | None  # Beside `moe`, it is the shared experts.
    moe: MoeSpec | None = None
    gates_shared_experts: bool = False
    # The router, the routed experts and the shared ones each norm their input, and the experts their outputs too.
    separate_moe_norms: bool = False
    layer_input: LayerInputSpec | None = None
    scales_output: bool = False  # By a stored factor that does not train.
    pre_norms: bool = True
    post_attention_norm: bool = False
    post_mlp_norm: bool = False
    # parallel: both branches read the block's input. parallel_shared_norm: and through one norm.
    residual: Literal["sequential", "parallel", "parallel_shared_norm"] = "sequential"

    @property
    def has_mixer(self) -> bool:
        return self.mixer.name != NO_MIXER

    @property
    def has_feed_forward(self) -> bool:
        return bool(self.mlp or self.moe)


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
    branch_scale: float = 1.0  # Multiplies what each branch adds to the residual stream.
    logits_scale: float = 1.0
    logits_soft_cap: float = 0.0
    dropout_rate: float = 0.0
    drops_embeddings: bool = True  # Otherwise dropout applies to the branches alone.
    vocab_multiple: int = 1
    learned_positions: int = 0
    sinusoidal_positions: bool = False
    init_std: float = 0.0  # 0: each weight's usual initialiser.
    zero_branch_ends: bool = False  # The last matrix of each branch starts at zero.
    mtp_depths: int = 0  # Of multi-token prediction.
    mtp_weight: float = 0.0
    indexer_weight: float = 0.0  # Of the loss of sparse attention's indexers.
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
    def mixers(self) -> list[MixerSpec]:
        """The token mixer of every block, in order."""
        return [block.mixer for block in self.blocks]

    @property
    def mixers_by_name(self) -> dict[str, list[MixerSpec]]:
        names = sorted({mixer.name for mixer in self.mixers})
        return {name: [mixer for mixer in self.mixers if mixer.name == name] for name in names}

    @property
    def rope_switch(self) -> int:
        """The length past which LongRoPE rotates a whole document differently. 0: there is none."""
        return max((mixer.rope.short_length for mixer in self.mixers if mixer.rope), default=0)

    @property
    def mtp_block(self) -> BlockSpec:
        """The block of each depth of multi-token prediction, which copies the decoder's last."""
        last = self.blocks[-1]
        return dataclasses.replace(last, mixer=last.mixer.alone(), layer_input=None)

    @property
    def trained_blocks(self) -> list[BlockSpec]:
        """The decoder's blocks, and then those of multi-token prediction."""
        return self.blocks + [self.mtp_block] * self.mtp_depths

    @property
    def layer_input(self) -> LayerInputSpec | None:
        """The per-layer embeddings, which all of the decoder's blocks have or none."""
        return self.blocks[0].layer_input

    def init(self, usual: Init, ends_branch: bool = False) -> Init:
        """Returns a weight's initialiser. Under `init_std`, as in GPT-2, a branch's last matrix shrinks with depth."""
        if ends_branch and self.zero_branch_ends:
            return ZEROS
        if not self.init_std:
            return usual
        if ends_branch:
            branches = sum(block.has_mixer + block.has_feed_forward for block in self.blocks)
            return Init("normal", self.init_std * branches**-0.5)
        return Init("normal", self.init_std)
