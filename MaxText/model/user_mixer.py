"""What a plug-in's token mixer is written against. `MaxText.api` exports both classes."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Literal

import jax


@dataclasses.dataclass(frozen=True)
class Weight:
    """One weight of one layer of a `Mixer`.

    Attributes:
        shape: Its shape. A matrix has its input as the first axis.
        axes: A name from `logical_axis_rules`, or None, for each axis. "embed" and "mlp" shard as an MLP's axes do.
        role: Muon, quantization for inference and the FLOP count take up a "matrix", and leave a "vector" alone.
        std: If positive, the first values are normal with this standard deviation.
        constant: Otherwise, they all have this value.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    role: Literal["matrix", "vector"] = "matrix"
    std: float = 0.0
    constant: float = 0.0


class Mixer(abc.ABC):
    """A token mixer: what takes the place of attention in a block. The block adds the norm and the residual.

    It needs no code for decoding. The cache keeps its last `window` inputs, and it is called on those.
    """

    window: int = 0  # How many tokens one output depends on, its own included. 0: all earlier ones.

    @abc.abstractmethod
    def weights(self) -> Mapping[str, Weight]:
        """Returns the weights of one layer, by name."""

    @abc.abstractmethod
    def __call__(
        self, weights: Mapping[str, jax.Array], x: jax.Array, positions: jax.Array, segment_ids: jax.Array
    ) -> jax.Array:
        """Maps `x` [batch, length, embed] to the same shape. `x` and the weights have the run's `dtype`.

        `positions` and `segment_ids` are [batch, length]. An output may depend only on tokens that are not later and
        have its segment id: a sequence holds several documents, and segment 0 is padding.
        """

    def flops(self, length: int) -> float:
        """Returns the forward and backward FLOPs for one token, apart from products with the matrices."""
        return 0.0
