"""The keys and values of earlier tokens. A token's place is its position; in a sliding window, modulo the window."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.inference.quantized import quantize
from MaxText.kernels.attention import AttentionKernel
from MaxText.kernels.attention.options import MASKED, AttentionOptions
from MaxText.model.spec import AttentionSpec
from MaxText.parallel.layout import Layout

_AXES = ("cache_batch", "cache_sequence", "cache_heads", "cache_kv")


@dataclasses.dataclass(frozen=True)
class CacheFormat:
    layout: Layout
    dtype: jnp.dtype
    order: tuple[int, ...] = (0, 2, 1, 3)  # Of [slots, places, heads, channels] in memory.
    quantization: str = ""
    shared_scale: tuple[int, ...] = (2, 3)
    block: int = 0  # When positive, attention reads this many places at a time, up to the last one in use.

    def stored(self, x: jax.Array) -> list[jax.Array]:
        parts = quantize(x, self.quantization, self.shared_scale) if self.quantization else [x.astype(self.dtype)]
        return [self.spread(part.transpose(self.order)) for part in parts]

    def read(self, parts: list[jax.Array]) -> jax.Array:
        return (parts[0].astype(jnp.float32) * parts[1]).astype(self.dtype) if self.quantization else parts[0]

    def spread(self, x: jax.Array) -> jax.Array:
        return self.layout.constrain(x, [_AXES[axis] for axis in self.order])

    @property
    def place_axis(self) -> int:
        return self.order.index(1)


class PromptCache(NamedTuple):
    """Attends within a prompt through the usual kernel, and hands out its keys and values."""

    kernel: AttentionKernel
    entries: Any = None

    def attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, positions: jax.Array, options: AttentionOptions
    ) -> tuple[jax.Array, "PromptCache"]:
        return self.kernel(query, key, value, None, options), self._replace(entries=(key, value))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """One layer's, for all slots. Latent attention stores no values: they are the leading channels of its keys."""

    held: list[list[jax.Array]]  # Keys, then any values; each with its scales, if quantized.
    spec: AttentionSpec = dataclasses.field(metadata={"static": True})
    format: CacheFormat = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, spec: AttentionSpec, format: CacheFormat, slots: int) -> "KVCache":
        shapes = spec.cached_shapes[: 1 if spec.latent else 2]
        return cls([format.stored(jnp.zeros((slots, 1, *shape))) for shape in shapes], spec, format)

    @property
    def places(self) -> int:
        return self.held[0][0].shape[self.format.place_axis]

    def resized(self, length: int) -> "KVCache":
        """With room for sequences of this length. What is in use must fit."""
        change = [(0, 0, 0)] * 4
        change[self.format.place_axis] = (0, min(self.spec.window or length, length) - self.places, 0)
        held = jax.tree.map(lambda x: self.format.spread(lax.pad(x, jnp.zeros((), x.dtype), change)), self.held)
        return dataclasses.replace(self, held=held)

    def with_prompt(self, slot: jax.Array, entries: tuple[jax.Array, jax.Array], length: jax.Array) -> "KVCache":
        places = jnp.arange(min(self.places, entries[0].shape[1]))
        latest = places + jnp.maximum(length - 1 - places, 0) // self.places * self.places
        start = [slot * (axis == 0) for axis in self.format.order]
        return self._written(
            [x[:, latest] for x in entries], lambda old, new: lax.dynamic_update_slice(old, new, start)
        )

    def attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, positions: jax.Array, options: AttentionOptions
    ) -> tuple[jax.Array, "KVCache"]:
        """Of one new token in each slot."""
        order, (slots, _, heads, channels) = self.format.order, query.shape
        where = [jnp.arange(slots), positions[:, 0] % self.places, slice(None), slice(None)]

        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            # Two index arrays side by side keep their place in the result; apart, they move to its front.
            adjacent = abs(order.index(0) - order.index(1)) == 1
            new = new.squeeze(order.index(1))
            new = new if adjacent else jnp.moveaxis(new, [axis for axis in order if axis != 1].index(0), 0)
            return old.at[tuple(where[axis] for axis in order)].set(new, unique_indices=True, mode="promise_in_bounds")

        cache = self._written([key, value], write)
        mixed = cache._mix(query.reshape(slots, key.shape[2], -1, channels), positions, options)
        return mixed.astype(query.dtype).reshape(slots, 1, heads, -1), cache

    def _written(self, entries: list[jax.Array], write: Any) -> "KVCache":
        new = [self.format.stored(x) for x in entries[: len(self.held)]]
        return dataclasses.replace(self, held=jax.tree.map(self.format.spread, jax.tree.map(write, self.held, new)))

    def _mix(self, query: jax.Array, positions: jax.Array, options: AttentionOptions) -> jax.Array:
        form, block = self.format, min(self.format.block or self.places, self.places)
        stored = "".join("bskd"[axis] for axis in form.order)

        def visit(index: Any, carry: Any) -> Any:
            peak, total, mixed = carry
            first = jnp.minimum(index * block, self.places - block)  # The last block may overlap the one before.
            held = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, block, form.place_axis), self.held)
            keys, values = form.read(held[0]), form.read(held[-1])
            places = first + jnp.arange(block)
            visible = (places >= index * block) & (places <= positions[:, :, None, None])
            scores = jnp.where(visible, options.scores(f"bkgd,{stored}->bkgs", query, keys), MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            added = options.matmul.wide(f"bkgs,{stored}->bkgd", weights, values)[..., : mixed.shape[-1]]
            return new_peak, total * fade + weights.sum(-1, keepdims=True), mixed * fade + added

        zero = jnp.zeros((*query.shape[:-1], 1))
        start = zero + MASKED, zero, jnp.zeros((*query.shape[:-1], self.spec.cached_shapes[1][1]))
        in_use = jnp.minimum(positions.max(), self.places - 1) // block + 1
        _, total, mixed = visit(0, start) if block == self.places else lax.fori_loop(0, in_use, visit, start)
        return mixed / total
