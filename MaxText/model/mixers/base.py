"""What the block, the cost model and inference ask of every token mixer."""

from typing import Any, ClassVar, NamedTuple

import jax
from flax import nnx

from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.spec import ModelSpec


class MixerCost(NamedTuple):
    """What a mixer costs for one token."""

    weights: int  # The entries of its matrices.
    mixing_flops: float  # Forward and backward, apart from the products with those.
    activations: int  # Roughly how many values the backward pass needs when nothing is recomputed.


class Mixer(nnx.Module):
    """A token mixer. The constructor declares its weights, `cost` its FLOPs, and its spec the cache that it needs."""

    stored_name: ClassVar[str] = "self_attention"  # Of its weights within a block.

    def __init__(self, spec: Any, model: ModelSpec, execution: Execution) -> None:
        self.spec = spec
        self.execution = execution

    @staticmethod
    def cost(spec: Any, embed: int, length: int) -> MixerCost:
        """Returns the mean cost of a token in a sequence of this length."""
        raise NotImplementedError

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        """Maps [batch, length, embed] to the same shape. Also returns the cache, if any, with these tokens added."""
        raise NotImplementedError
