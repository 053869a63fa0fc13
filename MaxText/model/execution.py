"""How a model is run, as opposed to what it computes, and what one call is given."""

import dataclasses
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp

from MaxText.kernels.attention import AttentionKernel
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.matmul import Matmul
from MaxText.parallel.layout import Layout
from MaxText.pyconfig.sections.cluster import PipelineKeys
from MaxText.pyconfig.sections.execution import MemoryKeys
from MaxText.pyconfig.sections.precision import PrecisionKeys

RESIDUAL = ("activation_batch", "activation_norm_length", "activation_embed")


@dataclasses.dataclass(frozen=True)
class Execution:
    layout: Layout
    precision: PrecisionKeys
    memory: MemoryKeys  # With `auto` settled.
    matmul: Matmul
    attention: AttentionKernel
    pipeline: PipelineKeys
    layer_axis: int = 1
    packed: bool = True  # False promises one document per row, with any padding at its end.
    iota_embed: bool = False
    record_activations: bool = False

    @property
    def dtype(self) -> jnp.dtype:
        return self.matmul.dtype

    def beside_weights(self, x: jax.Array) -> jax.Array:
        """For a [batch, length, width] array that a projection reads or writes, and so for its gradient.

        If tensor_sequence splits its length and, with another axis, the weight, XLA can return the weight's gradient
        with its shards out of order. Gathering first leaves XLA no such choice.
        """
        axes = self.layout.offered("activation_mlp")
        if "tensor_sequence" not in axes or len(axes) < 2:
            return x
        return self.layout.constrain(x, ("activation_batch", "activation_length", None))


class Context(NamedTuple):
    """What the layers know of their input besides its values."""

    positions: jax.Array  # [batch, length]
    segment_ids: jax.Array | None = None  # Documents, with 0 for padding. None: one document, no padding.
    dropout_key: jax.Array | None = None  # None: no dropout.


class LayerCache(Protocol):
    """One layer's earlier keys and values. A pytree."""

    def attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, positions: jax.Array, options: AttentionOptions
    ) -> tuple[jax.Array, Self]:
        """Adds the new keys and values, and attends over all."""


# By-products of a layer. One whose name starts with `activ_` is a mean; every other is a sum over the rows.
Aux = dict[str, Any]
