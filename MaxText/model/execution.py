"""How a model is run, as opposed to what it computes, and what one call is given."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp

from MaxText.kernels.attention import AttentionKernel
from MaxText.kernels.attention.options import AttentionOptions, Span
from MaxText.kernels.dropout import subkey
from MaxText.kernels.matmul import Matmul
from MaxText.parallel.layout import Layout
from MaxText.pyconfig.sections.cluster import PipelineKeys
from MaxText.pyconfig.sections.execution import ExpertKernelKeys, MemoryKeys
from MaxText.pyconfig.sections.precision import PrecisionKeys

# The logical axes of the residual stream [batch, length, embed].
RESIDUAL = ("activation_batch", "activation_norm_length", "activation_embed")


@dataclasses.dataclass(frozen=True)
class Execution:
    """The mesh, the number formats and the kernels with which a `ModelSpec` is run."""

    layout: Layout
    precision: PrecisionKeys
    memory: MemoryKeys  # With `auto` settled.
    matmul: Matmul
    attention: AttentionKernel
    experts: ExpertKernelKeys
    pipeline: PipelineKeys
    layer_axis: int = 1  # Where a stored weight has its layers.
    packed: bool = True  # False promises one document per sequence, with any padding at its end.
    masked_loss: bool = False  # Whether many tokens are expected to have no loss, as prompts and padding do.
    iota_embed: bool = False  # Embeds by a matmul with one-hot vectors instead of a gather.
    padding_idx: int = -1  # The token whose embedding gets no gradient as an input.
    training: bool = False
    record_activations: bool = False
    record_logits: bool = False  # The largest attention logit of each head.

    @property
    def dtype(self) -> jnp.dtype:
        return self.matmul.dtype

    def beside_weights(self, x: jax.Array) -> jax.Array:
        """Constrains a [batch, length, width] array that a projection reads or writes, and so its gradient.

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
    segment_ids: jax.Array | None = None  # [batch, length] of documents, with 0 for padding. None: one document.
    dropout_key: jax.Array | None = None  # None: no dropout.
    shared: Mapping[str, Any] = {}  # What earlier blocks have lent, by name.
    layer_inputs: jax.Array | None = None  # [batch, length, blocks, width]. A block gets its own entry.

    def with_lent(self, lent: Mapping[str, Any]) -> "Context":
        return self._replace(shared={**self.shared, **lent})

    def folded(self, index: Any) -> "Context":
        """Returns the context of the part with this index, which has a dropout key of its own."""
        return self._replace(dropout_key=subkey(self.dropout_key, index))


class LayerCache(Protocol):
    """What one block keeps of earlier tokens while it decodes. A pytree, with the methods that its mixer calls."""

    def attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        positions: jax.Array,
        options: AttentionOptions,
        sinks: jax.Array | None = None,
        chosen: jax.Array | None = None,
    ) -> tuple[jax.Array, Self]:
        """Adds the new keys and values, and attends over all, or over those of `index_keys` whose bit is `chosen`."""

    def index_keys(
        self, keys: jax.Array, positions: jax.Array, options: AttentionOptions
    ) -> tuple[jax.Array, Span, Self]:
        """Adds an indexer's new keys. Returns a stretch of keys in their order, and which of them each query sees."""

    def recent_inputs(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, Self]:
        """Adds a mixer's new inputs. Returns a stretch of inputs that holds them, and its consecutive positions."""

    def carried(self) -> tuple[jax.Array, ...]:
        """Returns a recurrent mixer's arrays, as `MixerSpec.state` lists them; or none, if the sequence starts here."""

    def carrying(self, *arrays: jax.Array) -> Self:
        """Returns the cache with these in their place."""


# A block's by-products, such as the router's counts. Each is a sum over the sequences, but see `is_mean`.
Aux = dict[str, Any]
MAX_LOGITS = "max_logits"  # [heads]. This one is a maximum.
INDEXER_LOSS = "indexer_loss"


class Outcome(NamedTuple):
    """What a block or a token mixer returns. A mixer that has only the first two may return them as a pair."""

    output: jax.Array
    cache: LayerCache | None
    aux: Aux = {}
    lent: dict[str, Any] = {}  # Later blocks find these in `Context.shared`.


def is_mean(aux_name: str) -> bool:
    """Whether that entry of an `Aux` is a statistic of the activations."""
    return aux_name.startswith("activ_")
