"""What layers keep of earlier tokens: their keys and values, or a recurrent state.

A layer's KV cache is [slots, length, kv_heads, channels], with one slot for each sequence that is being generated. The
token at position p is kept at index p; in a window or a chunk, at p modulo its size.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.inference.quantized import Quantized, quantize
from MaxText.kernels.attention import AttentionKernel
from MaxText.kernels.attention.options import MASKED, AttentionOptions, Span, chunk_segments
from MaxText.kernels.attention.scores import unpack
from MaxText.model.spec import MixerSpec
from MaxText.parallel.layout import Layout
from MaxText.pyconfig.sections.inference import DecodeKeys

_SLOT, _LENGTH, _HEAD, _CHANNEL = range(4)
_LOGICAL_AXES = ("cache_batch", "cache_sequence", "cache_heads", "cache_kv")


@dataclasses.dataclass(frozen=True)
class CacheFormat:
    """How keys and values are laid out in memory, and in which type."""

    layout: Layout
    dtype: jnp.dtype
    order: tuple[int, ...] = (_SLOT, _HEAD, _LENGTH, _CHANNEL)  # The axes as they are stored.
    quantization: str = ""
    shared_scale: tuple[int, ...] = (_HEAD, _CHANNEL)  # The axes along which quantized values share one scale.
    block: int = 0  # When positive, attention reads this many tokens at a time, up to the last one in use.

    @classmethod
    def from_keys(cls, keys: DecodeKeys, layout: Layout, dtype: jnp.dtype, order_was_given: bool) -> "CacheFormat":
        order = tuple(int(axis) for axis in keys.ar_cache_axis_order.split(","))
        # The key's default suits a TPU. Elsewhere it would cost a transposed copy of the cache for every token.
        follows_key = order_was_given or layout.platform == "tpu"
        return cls(
            layout,
            dtype,
            order=order if follows_key else cls.order,
            quantization=keys.kv_quant_dtype if keys.quantize_kvcache else "",
            shared_scale=(_CHANNEL,) if keys.kv_quant_axis == "dkv" else (_HEAD, _CHANNEL),
            block=keys.ragged_block_size if keys.use_ragged_attention else 0,
        )

    @property
    def length_axis(self) -> int:
        return self.order.index(_LENGTH)

    def encode(self, x: jax.Array) -> list[jax.Array]:
        """Returns [slots, length, kv_heads, channels] as it is stored: one array, or quantized values and scales."""
        parts = quantize(x, self.quantization, self.shared_scale) if self.quantization else [x.astype(self.dtype)]
        return [self.constrain(part.transpose(self.order)) for part in parts]

    def decode(self, parts: list[jax.Array]) -> jax.Array:
        """Returns stored arrays as one of the compute type. Its axes stay in the stored order."""
        return Quantized(*parts).dequantized(self.dtype) if self.quantization else parts[0]

    def constrain(self, x: jax.Array) -> jax.Array:
        """Shards a stored array by the rules for the cache's axes."""
        return self.layout.constrain(x, [_LOGICAL_AXES[axis] for axis in self.order])


class PromptCache(NamedTuple):
    """Stands in for a cache during prefill: attends through the usual kernel, and keeps the keys and values."""

    kernel: AttentionKernel
    # The keys, the values and any indexer's keys, each [1, length, kv_heads, channels]; or what is `carried`.
    entries: Any = ()

    def attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        positions: jax.Array,
        options: AttentionOptions,
        sinks: jax.Array | None = None,
        chosen: jax.Array | None = None,
    ) -> tuple[jax.Array, "PromptCache"]:
        segments = chunk_segments(None, positions, options)
        mask = None if chosen is None else unpack(chosen, key.shape[1])
        output = self.kernel(query, key, value, segments, options, sinks=sinks, chosen=mask)
        return output, self._replace(entries=(key, value, *self.entries))

    def index_keys(
        self, keys: jax.Array, positions: jax.Array, options: AttentionOptions
    ) -> tuple[jax.Array, Span, "PromptCache"]:
        span = Span.of_rows(chunk_segments(None, positions, options), options.window)
        return keys, span, self._replace(entries=(keys,))

    def recent_inputs(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, "PromptCache"]:
        """The inputs take the place of the keys. The values, which no cache reads, are a single channel."""
        return x, positions, self._replace(entries=(x[:, :, None], x[:, :, None, :1]))

    def carried(self) -> tuple[jax.Array, ...]:
        return ()

    def carrying(self, *arrays: jax.Array) -> "PromptCache":
        return self._replace(entries=arrays)


class _OnlineSoftmax(NamedTuple):
    """Attention over the blocks of keys so far. The output is `weighted_values / denominator`."""

    running_max: jax.Array  # [slots, kv_heads, group, 1]
    denominator: jax.Array  # [slots, kv_heads, group, 1]
    weighted_values: jax.Array  # [slots, kv_heads, group, value channels]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """One layer's cache, for all slots. Latent attention stores no values: they are its keys' leading channels."""

    stored: list[
        list[jax.Array]
    ]  # The keys, any values, and any indexer's keys; each as `CacheFormat.encode` gives it.
    spec: MixerSpec = dataclasses.field(metadata={"static": True})
    format: CacheFormat = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, spec: MixerSpec, format: CacheFormat, slots: int) -> "KVCache":
        """Returns a cache of length 1."""
        shapes = [*spec.cached_shapes, (1, spec.index_dim)] if spec.index_dim else spec.cached_shapes
        return cls([format.encode(jnp.zeros((slots, 1, *shape))) for shape in shapes], spec, format)

    @property
    def length(self) -> int:
        """The tokens that each slot has room for."""
        return self.stored[0][0].shape[self.format.length_axis]

    @property
    def _parts(self) -> int:
        """How many of the stored arrays attention itself reads."""
        return len(self.spec.cached_shapes)

    def resized(self, length: int) -> "KVCache":
        """Returns the cache grown or cut for sequences of this length. The tokens in use must fit."""
        new_length = min(self.spec.window or length, length)
        padding = [(0, 0, 0)] * 4
        padding[self.format.length_axis] = (0, new_length - self.length, 0)  # Negative padding cuts.
        stored = jax.tree.map(lambda x: self.format.constrain(lax.pad(x, jnp.zeros((), x.dtype), padding)), self.stored)
        return dataclasses.replace(self, stored=stored)

    def with_prompt(self, slot: jax.Array, entries: Sequence[jax.Array], length: jax.Array) -> "KVCache":
        """Returns the cache with a prompt of `length` tokens in one slot. `entries` are a `PromptCache`'s."""
        indices = jnp.arange(min(self.length, entries[0].shape[1]))
        # A prompt that is longer than the window wraps around, and each index keeps the last position that falls on it.
        wraps = jnp.maximum(length - 1 - indices, 0) // self.length
        positions = indices + wraps * self.length
        start = [slot if axis == _SLOT else 0 for axis in self.format.order]
        kept = [x[:, positions] for x in (*entries[: self._parts], *entries[2:])]
        return self._updated(kept, lambda old, new: lax.dynamic_update_slice(old, new, start))

    def attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        positions: jax.Array,
        options: AttentionOptions,
        sinks: jax.Array | None = None,
        chosen: jax.Array | None = None,
    ) -> tuple[jax.Array, "KVCache"]:
        """Adds one token to each slot, and attends from it to all that the slot holds.

        Takes `query` [slots, 1, heads, channels], `key` and `value` [slots, 1, kv_heads, channels] and `positions`
        [slots, 1]. Returns the output [slots, 1, heads, value channels], and the new cache.
        """
        slots, _, heads, channels = query.shape
        indices = positions[:, 0] % self.length
        cache = self._updated([key, value][: self._parts], lambda old, new: self._set_tokens(old, new, indices))
        grouped_query = query.reshape(slots, key.shape[2], -1, channels)
        if chosen is not None:  # From the order of the positions to that of the indices.
            first_held = self._held_positions(positions)[:, 0]
            chosen = jax.vmap(jnp.roll)(unpack(chosen[:, 0], self.length), first_held)
        if options.chunked:  # The later indices still hold the chunk before.
            positions %= options.window
        output = cache._attend_to_stored(grouped_query, positions, options, sinks, chosen, value.shape[-1])
        return output.astype(query.dtype).reshape(slots, 1, heads, -1), cache

    def recent_inputs(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, "KVCache"]:
        """Adds `x` [slots, 1, embed] as a key, for a mixer that is not attention.

        Returns all that the slots hold in order, [slots, length, embed], its positions, and the new cache.
        """
        inputs, cache = self._added_and_in_order(0, x[:, :, None], positions)
        return inputs.squeeze(_HEAD), self._held_positions(positions), cache

    def index_keys(
        self, keys: jax.Array, positions: jax.Array, options: AttentionOptions
    ) -> tuple[jax.Array, Span, "KVCache"]:
        """Adds an indexer's `keys` [slots, 1, 1, channels]. Returns all that the slots hold, in order."""
        held, cache = self._added_and_in_order(self._parts, keys, positions)
        last = jnp.minimum(positions, self.length - 1)
        first = last - positions % options.window if options.chunked else jnp.zeros_like(last)
        return held, Span(first, last, causal=False), cache

    def _added_and_in_order(self, part: int, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, "KVCache"]:
        indices = positions[:, 0] % self.length
        cache = self._updated([x], lambda old, new: self._set_tokens(old, new, indices), first=part)
        held = jnp.moveaxis(self.format.decode(cache.stored[part]), range(4), self.format.order)
        if self.spec.window:
            held = jnp.take_along_axis(held, self._held_positions(positions)[..., None, None] % self.length, axis=1)
        return held, cache

    def _held_positions(self, positions: jax.Array) -> jax.Array:
        return jnp.maximum(positions - self.length + 1, 0) + jnp.arange(self.length)

    def _updated(
        self, entries: Sequence[jax.Array], write: Callable[[jax.Array, jax.Array], jax.Array], first: int = 0
    ) -> "KVCache":
        """Returns the cache with `write(old, new)` in place of one stored array for each entry, from the `first`."""
        stored = list(self.stored)
        for part, x in enumerate(entries, first):
            pairs = zip(stored[part], self.format.encode(x), strict=True)
            stored[part] = [self.format.constrain(write(old, new)) for old, new in pairs]
        return dataclasses.replace(self, stored=stored)

    def _set_tokens(self, old: jax.Array, new: jax.Array, indices: jax.Array) -> jax.Array:
        """Writes each slot's one new token at that slot's entry of `indices` [slots]. Both arrays are stored ones."""
        order = self.format.order
        index_by_axis = {_SLOT: jnp.arange(len(indices)), _LENGTH: indices}
        where = tuple(index_by_axis.get(axis, slice(None)) for axis in order)
        new = new.squeeze(self.format.length_axis)
        # Two index arrays side by side keep their place in the result; apart, they move to its front.
        if abs(order.index(_SLOT) - order.index(_LENGTH)) > 1:
            slot_axis = [axis for axis in order if axis != _LENGTH].index(_SLOT)
            new = jnp.moveaxis(new, slot_axis, 0)
        return old.at[where].set(new, unique_indices=True, mode="promise_in_bounds")

    def _attend_to_stored(
        self,
        query: jax.Array,
        positions: jax.Array,
        options: AttentionOptions,
        sinks: jax.Array | None,
        chosen: jax.Array | None,  # [slots, length]
        value_channels: int,
    ) -> jax.Array:
        """Maps `query` [slots, kv_heads, group, channels] to [slots, kv_heads, group, value channels]."""
        format = self.format
        block = min(format.block or self.length, self.length)
        stored_axes = "".join("bskd"[axis] for axis in format.order)

        def add_block(number: Any, so_far: _OnlineSoftmax) -> _OnlineSoftmax:
            first = jnp.minimum(number * block, self.length - block)  # The last block may overlap the one before.
            parts = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, block, format.length_axis), self.stored)
            keys = format.decode(parts[0])
            values = format.decode(parts[self._parts - 1])
            indices = first + jnp.arange(block)
            visible = (indices >= number * block) & (indices <= positions[:, :, None, None])
            if chosen is not None:
                visible &= lax.dynamic_slice_in_dim(chosen, first, block, 1)[:, None, None]
            scores = jnp.where(visible, options.scores(f"bkgd,{stored_axes}->bkgs", query, keys), MASKED)
            running_max = jnp.maximum(so_far.running_max, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - running_max)
            rescale = jnp.exp(so_far.running_max - running_max)
            added = options.matmul.wide(f"bkgs,{stored_axes}->bkgd", weights, values)[..., :value_channels]
            denominator = so_far.denominator * rescale + weights.sum(-1, keepdims=True)
            return _OnlineSoftmax(running_max, denominator, so_far.weighted_values * rescale + added)

        zeros = jnp.zeros((*query.shape[:-1], 1))
        start = _OnlineSoftmax(zeros + MASKED, zeros, jnp.zeros((*query.shape[:-1], value_channels)))
        if sinks is not None:
            start = start._replace(running_max=zeros + sinks.reshape(*query.shape[1:3], 1), denominator=zeros + 1)
        if block == self.length:
            result = add_block(0, start)
        else:
            blocks_in_use = jnp.minimum(positions.max(), self.length - 1) // block + 1
            result = lax.fori_loop(0, blocks_in_use, add_block, start)
        return result.weighted_values / result.denominator


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecurrentCache:
    """One recurrent layer's state, for all slots. Its size is fixed, and it is never quantized."""

    arrays: tuple[jax.Array, ...]  # [slots, ...] for each entry of the spec's `state`.
    spec: MixerSpec = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, spec: MixerSpec, format: CacheFormat, slots: int) -> "RecurrentCache":
        zeros = [jnp.zeros((slots, *each.shape), jnp.float32 if each.float32 else format.dtype) for each in spec.state]
        return cls((), spec, format.layout).carrying(*zeros)

    def resized(self, length: int) -> "RecurrentCache":
        return self

    def with_prompt(self, slot: jax.Array, entries: Sequence[jax.Array], length: jax.Array) -> "RecurrentCache":
        """Returns the cache with what a prompt has left in one slot. `entries` are a `PromptCache`'s."""
        return self.carrying(*(old.at[slot].set(new[0]) for old, new in zip(self.arrays, entries, strict=True)))

    def carried(self) -> tuple[jax.Array, ...]:
        return self.arrays

    def carrying(self, *arrays: jax.Array) -> "RecurrentCache":
        axes = [("cache_batch", *each.axes) for each in self.spec.state]
        return dataclasses.replace(self, arrays=tuple(map(self.layout.constrain, arrays, axes)))


Cache = KVCache | RecurrentCache


def empty_cache(spec: MixerSpec, format: CacheFormat, slots: int) -> Cache:
    """Returns the kind of cache that a mixer needs."""
    if spec.cached_shapes:
        return KVCache.empty(spec, format, slots)
    return RecurrentCache.empty(spec, format, slots)  # Without a mixer, it holds no arrays.
