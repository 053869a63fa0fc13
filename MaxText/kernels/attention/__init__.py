"""Causal attention over packed rows: picks a back end and runs it on each device's shard."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from MaxText import console
from MaxText.errors import Refusal
from MaxText.kernels.attention import blockwise, dot_product
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.attention.sequence import SequenceSplit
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
        layout, dropout_key = self.layout, dropout_key if options.dropout_rate else None
        if self.name == "dot_product":
            return dot_product.attend(query, key, value, segments, options, dropout_key)
        if self.name == "sage":
            options = dataclasses.replace(options, int8_scores=True)
            if not options.soft_cap:  # Without a cap, the softmax ignores what all keys share.
                key -= jax.lax.stop_gradient(key.astype(jnp.float32).mean(1, keepdims=True)).astype(key.dtype)
        name, count = self._able(query, value, options, dropout_key is not None), query.shape[1]
        length = layout.offered("activation_length")
        if name == "cudnn_flash_te":  # It takes whole rows, so the sequence axis splits the heads instead.
            (batch, heads), length = layout.assign(("activation_batch", "activation_heads"), query.shape[::2]), ()
        else:
            axes = ("activation_batch", "activation_length", "activation_heads")
            batch, _, heads = layout.assign(axes, query.shape[:3])
        if key.shape[2] % layout.size(heads):  # Too few kv heads to go round.
            key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
        split = SequenceSplit(length, layout.size(length)) if length else None

        def shard(query: jax.Array, key: jax.Array, value: jax.Array, segments: Any, seed: Any) -> jax.Array:
            seed = subkey(seed, jax.lax.axis_index(batch + length + heads)) if batch + length + heads else seed
            if split:
                query, key, value = split.deal(query), split.whole(key), split.whole(value)
            mixed = self._local(name, (query, key, value, segments, options), seed, split)
            return split.deal(mixed, back=True) if split else mixed

        # Padding goes at the end, where causality hides it.
        spare = -count % (layout.size(length) * (128 if name == "splash" else 2))
        operands = jax.tree.map(
            lambda x: jnp.pad(x, [(0, 0), (0, spare)] + [(0, 0)] * (x.ndim - 2)) if spare else x,
            (query, key, value, segments),
        )
        spec = partition(batch, length, heads)
        run = layout.per_device(shard, (spec, spec, spec, partition(batch), PartitionSpec()), spec)
        return run(*operands, dropout_key)[:, :count]

    def _able(self, query: jax.Array, value: jax.Array, options: AttentionOptions, dropout: bool) -> str:
        """The chosen back end, if it can do this."""
        if self.name in ("blockwise", "sage"):
            return "blockwise"
        obstacle = "has no attention dropout" if dropout else ""
        if self.name == "cudnn_flash_te" and not obstacle:
            from MaxText.kernels.attention import cudnn

            obstacle = cudnn.obstacle(query, value, options, self.layout.mesh.devices.flat[0])
        if obstacle:
            console.warn_once(f"{self.name} attention {obstacle}, so the slower blockwise kernel runs instead.")
        return "blockwise" if obstacle else self.name

    def _local(self, name: str, operands: Any, seed: jax.Array | None, split: SequenceSplit | None) -> jax.Array:
        query, key, value, segments, options = operands
        if name == "splash":
            from MaxText.kernels.attention import splash  # Pallas takes a second to import.

            return splash.attend(query, key, value, segments, options, self.keys, split)
        if name == "cudnn_flash_te":
            from MaxText.kernels.attention import cudnn

            return cudnn.attend(*operands)
        return blockwise.attend(query, key, value, segments, options, seed, split)
