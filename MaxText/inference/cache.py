"""The keys and values of earlier tokens. A token's slot is its position."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from MaxText.kernels.attention.dot_product import attend_where
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.model.transformer import Transformer


class KVCache(NamedTuple):
    keys: jax.Array  # [batch, slots, kv_heads, channels]
    values: jax.Array

    def attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, positions: jax.Array, options: AttentionOptions
    ) -> tuple[jax.Array, "KVCache"]:
        rows = jnp.arange(len(positions))[:, None]
        cache = KVCache(self.keys.at[rows, positions].set(key), self.values.at[rows, positions].set(value))
        visible = options.visible(positions, jnp.arange(self.keys.shape[1]))
        return attend_where(query, cache.keys, cache.values, visible, options), cache


def empty_caches(model: Transformer, batch: int, slots: int) -> list[KVCache]:
    model.check_length(slots - 1)  # The last token is never fed back.
    dtype = model.execution.dtype
    return [
        KVCache(*(jnp.zeros((batch, slots, *shape), dtype) for shape in block.attention.cached_shapes))
        for block in model.spec.blocks
    ]
