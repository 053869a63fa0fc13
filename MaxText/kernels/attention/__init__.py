"""Causal attention over packed rows: picks a back end and runs it on each device's shard."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from MaxText import console
from MaxText.errors import Refusal
from MaxText.kernels.attention import blockwise, cudnn, dot_product
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.dropout import subkey
from MaxText.parallel.layout import Layout, partition
from MaxText.pyconfig.sections.execution import AttentionKeys

_FAST = {"tpu": "splash", "gpu": "cudnn_flash_te", "cpu": "blockwise"}


@dataclasses.dataclass(frozen=True)
class AttentionKernel:
    keys: AttentionKeys
    layout: Layout

    def __post_init__(self) -> None:
        if self.name == "cudnn_flash_te" and self.layout.platform != "gpu":
            raise Refusal(f"attention=cudnn_flash_te needs a GPU, not a {self.layout.platform}. Set attention=flash.")

    @property
    def name(self) -> str:
        asked = self.keys.attention
        return _FAST[self.layout.platform] if asked in ("autoselected", "flash") else asked

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        segments: jax.Array | None,
        options: AttentionOptions,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        dropout_key = dropout_key if options.dropout_rate else None
        if self.name == "dot_product":
            return dot_product.attend(query, key, value, segments, options, dropout_key)
        batch, heads = self.layout.assign(("activation_batch", "activation_heads"), query.shape[::2])
        if key.shape[2] % self.layout.size(heads):  # Too few kv heads to go round.
            key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))

        def shard(
            query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None, seed: jax.Array | None
        ) -> jax.Array:
            seed = subkey(seed, jax.lax.axis_index(batch + heads)) if batch + heads else seed
            return self._local(query, key, value, segments, options, seed)

        spec = partition(batch, (), heads)
        inputs = (spec, spec, spec, partition(batch), PartitionSpec())
        return self.layout.per_device(shard, inputs, spec)(query, key, value, segments, dropout_key)

    def _local(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        segments: jax.Array | None,
        options: AttentionOptions,
        dropout_key: jax.Array | None,
    ) -> jax.Array:
        if self.name != "blockwise":
            obstacle = "" if dropout_key is None else "has no dropout"
            if self.name == "splash" and not obstacle:
                from MaxText.kernels.attention import splash  # Pallas takes a second to import.

                return splash.attend(query, key, value, segments, options, self.keys)
            if not (obstacle := obstacle or cudnn.obstacle(query, value, options)):
                return cudnn.attend(query, key, value, segments, options)
            console.warn_once(f"{self.name} attention {obstacle}, so the slower blockwise kernel runs instead.")
        return blockwise.attend(query, key, value, segments, options, dropout_key)
