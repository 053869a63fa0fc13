"""Causal attention over packed sequences: picks a back end and runs it on each device's shard."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from MaxText import console
from MaxText.errors import Refusal
from MaxText.kernels import problems
from MaxText.kernels.attention import blockwise, cudnn, dot_product, fused, mosaic, ring
from MaxText.kernels.attention.fused import Operands
from MaxText.kernels.attention.options import AttentionOptions, Span, first_visible_key
from MaxText.kernels.attention.sequence import SequenceSplit
from MaxText.kernels.dropout import subkey
from MaxText.parallel.layout import Layout, partition
from MaxText.pyconfig.sections.execution import AttentionKeys

# What `autoselected` means where no race has chosen.
_FAST = {"tpu": "splash", "gpu": "cudnn_flash_te", "cpu": "blockwise"}
GPU_KERNELS: dict[str, Any] = {"cudnn_flash_te": cudnn, "tokamax": mosaic}
_AXES = ("activation_batch", "activation_length", "activation_heads")
_LENGTH_MULTIPLE = {"splash": 128, "tokamax": 128, "cudnn_flash_te": 2, "blockwise": 2}
# From this length on, a ring hides its traffic behind the matmuls, which an all-to-all of the heads cannot.
_RING_FROM_LENGTH = 32768


@dataclasses.dataclass(frozen=True)
class AttentionProblem:
    """What one device asks of a back end."""

    operands: tuple[jax.ShapeDtypeStruct, ...]
    options: AttentionOptions
    packed: bool
    sinks: bool
    dropout: bool
    split: SequenceSplit | None
    sparse: bool = False

    def obstacle(self, name: str, device: Any) -> str:
        """Returns what the back end of this name cannot do here, or nothing."""
        return _obstacle(name, device, self.operands[0], self.operands[2], self.options, self.dropout)


class _Shards(NamedTuple):
    """The mesh axes of each dimension."""

    batch: tuple[str, ...]
    length: tuple[str, ...]
    heads: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class AttentionKernel:
    """The back end that the key `attention` names, as a function of whole arrays. `options.py` gives their shapes."""

    keys: AttentionKeys
    layout: Layout

    def __post_init__(self) -> None:
        if self.name in GPU_KERNELS and self.layout.platform != "gpu":
            raise Refusal(f"attention={self.name} needs a GPU, not a {self.layout.platform}. Set attention=flash.")
        strategy = self.keys.context_parallel_strategy
        if strategy in ("auto", "all_gather") or not self.layout.offered("activation_length"):
            return
        if self.name == "dot_product" or (self.name == "splash" and strategy == "ring"):
            raise Refusal(
                f"{self.name} attention has no context_parallel_strategy={strategy}. "
                "Leave that key out, or set attention=blockwise."
            )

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
        sinks: jax.Array | None = None,
        chosen: jax.Array | None = None,
    ) -> jax.Array:
        if not options.dropout_rate:
            dropout_key = None
        if self.name == "dot_product":
            return dot_product.attend(query, key, value, segments, options, dropout_key, sinks, chosen)
        if self.name == "sage":
            options = dataclasses.replace(options, int8_scores=True)
            if not options.soft_cap and sinks is None:  # Without those, the softmax ignores what all keys share.
                key -= jax.lax.stop_gradient(key.astype(jnp.float32).mean(1, keepdims=True)).astype(key.dtype)

        layout = self.layout
        back_end = self._back_end(query, value, options, dropout_key is not None)
        strategy, (batch, length, heads) = self._split(query, key, dropout_key is not None, chosen is not None)
        if strategy == "ulysses":
            # Otherwise XLA reshards the whole stack of what the layers keep, and aborts if that is in host memory.
            query, key, value = (layout.constrain(x, (*_AXES, None)) for x in (query, key, value))
        if (repeats := layout.size(heads) // math.gcd(layout.size(heads), key.shape[2])) > 1:
            key = jnp.repeat(key, repeats, axis=2)  # There are too few kv heads to go round.
            value = jnp.repeat(value, repeats, axis=2)

        # Padding goes at the end, where causality hides it.
        queries = query.shape[1]
        multiple = _LENGTH_MULTIPLE[back_end]
        if strategy == "ring" and back_end in GPU_KERNELS:
            multiple *= 2  # Each of a device's two pieces goes to the kernel alone.
        spare = -queries % (layout.size(length) * multiple)
        operands, segments = jax.tree.map(
            functools.partial(_pad_length, spare), (Operands(query, key, value), segments)
        )
        if chosen is not None and spare:
            chosen = jnp.pad(chosen, [(0, 0), (0, spare), (0, spare)])
            chosen |= jnp.diag(jnp.arange(queries + spare) >= queries)  # A spare query sees itself.
        split = SequenceSplit(length, layout.size(length), strategy) if length else None
        shard = functools.partial(self.on_a_device, back_end, options, split, batch + length + heads)
        spec = partition(batch, length, heads)
        inputs = spec, partition(batch), PartitionSpec(), partition(heads), partition(batch, length)
        return layout.per_device(shard, inputs, spec)(operands, segments, dropout_key, sinks, chosen)[:, :queries]

    def _back_end(self, query: jax.Array, value: jax.Array, options: AttentionOptions, dropout: bool) -> str:
        """Returns the chosen back end if it can do this, and otherwise warns and returns `blockwise`."""
        if self.name in ("blockwise", "sage") or problems.are_collected():
            return "blockwise"
        if obstacle := _obstacle(self.name, self.layout.device, query, value, options, dropout):
            console.warn_once(f"{self.name} attention {obstacle}, so the slower blockwise kernel runs instead.")
            return "blockwise"
        return self.name

    def _split(self, query: jax.Array, key: jax.Array, dropout: bool, sparse: bool) -> tuple[str, _Shards]:
        """Returns the strategy for the sequence axis, or nothing without that axis, and the shards that it needs."""
        layout = self.layout
        batch, _, heads = layout.assign(_AXES, query.shape[:3])
        length = layout.offered("activation_length")
        if not length:
            return "", _Shards(batch, (), heads)
        ways = layout.size(heads + length)
        strategy = self.keys.context_parallel_strategy
        if strategy == "auto" and (layout.platform != "gpu" or dropout):
            strategy = "all_gather"
        elif strategy == "auto":
            strategy = "ring" if key.shape[2] % ways or query.shape[1] >= _RING_FROM_LENGTH else "ulysses"
            if strategy == "ring" and sparse:
                strategy = "all_gather" if key.shape[2] % ways else "ulysses"
        if strategy == "ring" and (dropout or sparse):
            lacking = "attention dropout" if dropout else "sparse form (use_indexer)"
            raise Refusal(f"Ring attention has no {lacking}. Set context_parallel_strategy=all_gather.")
        if strategy != "ulysses":
            return strategy, _Shards(batch, length, heads)
        if query.shape[2] % ways:
            raise Refusal(
                f"context_parallel_strategy=ulysses splits the heads, and {query.shape[2]} do not go into {ways} equal "
                "parts. Set context_parallel_strategy=ring."
            )
        return strategy, _Shards(batch, (), heads + length)

    def on_a_device(
        self,
        back_end: str,
        options: AttentionOptions,
        split: SequenceSplit | None,
        mesh_axes: tuple[str, ...],
        operands: Operands,
        segments: jax.Array | None,
        dropout_key: jax.Array | None,
        sinks: jax.Array | None,
        chosen: jax.Array | None = None,
    ) -> jax.Array:
        """Runs one device's shard. `mesh_axes` are those that tell it from the others."""
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        features = segments is not None, sinks is not None, dropout_key is not None
        problems.note(AttentionProblem(shapes, options, *features, split, sparse=chosen is not None))
        if mesh_axes:
            dropout_key = subkey(dropout_key, jax.lax.axis_index(mesh_axes))
        if split and split.strategy == "ring":
            return ring.attend(GPU_KERNELS.get(back_end, blockwise), operands, segments, options, split, sinks)
        if split:
            operands = Operands(split.deal(operands.query), split.whole(operands.key), split.whole(operands.value))
            chosen = None if chosen is None else split.deal(chosen)
        if back_end == "splash":
            from MaxText.kernels.attention import splash  # Pallas takes a second to import.

            if chosen is None:
                output = splash.attend(*operands, segments, options, self.keys, split, sinks)
            else:
                output = splash.attend_to_chosen(*operands, chosen, options, self.keys, sinks)
        elif back_end in GPU_KERNELS:
            span = dataclasses.replace(_span(operands, segments, options.window, split), chosen=chosen)
            output = fused.attend(GPU_KERNELS[back_end], operands, span, options, sinks)
        else:
            output = blockwise.attend(*operands, segments, options, dropout_key, split, sinks=sinks, chosen=chosen)
        return split.deal(output, back=True) if split else output


def _obstacle(name: str, device: Any, query: Any, value: Any, options: AttentionOptions, dropout: bool) -> str:
    if dropout and name in (*GPU_KERNELS, "splash"):
        return "has no attention dropout"
    if name in GPU_KERNELS:
        return GPU_KERNELS[name].obstacle(query, value, options, device)
    if name == "splash" and query.dtype == jnp.float16 and device.platform == "tpu":
        return "has no float16 form"
    return ""


def _span(operands: Operands, segments: jax.Array | None, window: int, split: SequenceSplit | None) -> Span:
    """Returns what a device's queries see of whole rows of keys."""
    if not split:
        return Span.of_rows(segments, window)
    batch, keys = operands.key.shape[:2]
    own = jnp.asarray(split.query_order(keys))[split.rank]
    first = first_visible_key(segments, (batch, keys), window)[:, own]
    return Span(first, jnp.broadcast_to(own, first.shape), causal=False)


def _pad_length(spare: int, x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, spare)] + [(0, 0)] * (x.ndim - 2)) if spare else x
