"""The architecture, as frozen values. Nothing here knows of devices or precision."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class NormSpec:
    epsilon: float
    layer_norm: bool = False  # Subtracts the mean and adds a bias.
    zero_centered: bool = False  # Scales by 1 + gamma.


@dataclasses.dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # One for each rotated pair of channels.
    interleaved: bool = False  # Pairs are (2i, 2i + 1) instead of (i, i + pairs).


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec | None
    # None folds 1/sqrt(head_dim) into the query's initial weights, as MaxText does, instead of scaling at run time.
    query_scale: float | None = None
    fused: bool = False
    bias: bool = False
    qk_norm: bool = False
    window: int = 0
    soft_cap: float = 0.0
    dropout_rate: float = 0.0


@dataclasses.dataclass(frozen=True)
class MlpSpec:
    hidden: int
    activations: tuple[str, ...]
    fused: bool = False
    bias: bool = False


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    attention: AttentionSpec
    mlp: MlpSpec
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
    vocab_size: int
    embed: int
    groups: tuple[GroupSpec, ...]
    norm: NormSpec
    tied_head: bool = False
    logits_scale: float = 1.0
    logits_soft_cap: float = 0.0
    dropout_rate: float = 0.0

    @property
    def blocks(self) -> list[BlockSpec]:
        return [block for group in self.groups for _ in range(group.repeats) for _, block in group.pattern]
