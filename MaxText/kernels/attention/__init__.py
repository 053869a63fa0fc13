"""Causal attention over packed sequences: picks a back end and runs it on each device's shard."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from MaxText import console
from MaxText.errors import Refusal
from MaxText.kernels.attention import blockwise, cudnn, dot_product, mosaic
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.attention.sequence import SequenceSplit
from MaxText.kernels.dropout import subkey
from MaxText.parallel.layout import Layout, partition
from MaxText.pyconfig.sections.execution import AttentionKeys

_FAST = {"tpu": "splash", "gpu": "cudnn_flash_te", "cpu": "blockwise"}
# They take whole sequences, so for them the sequence axis splits the heads instead.
_GPU_KERNELS = {"cudnn_flash_te": cudnn, "tokamax": mosaic}
_LENGTH_MULTIPLE = {"splash": 128, "tokamax": 128, "cudnn_flash_te": 2, "blockwise": 2}


@dataclasses.dataclass(frozen=True)
class AttentionKernel:
    """The back end that the key `attention` names, as a function of whole arrays. `options.py` gives their shapes."""

    keys: AttentionKeys
    layout: Layout

    def __post_init__(self) -> None:
        if self.name in _GPU_KERNELS and self.layout.platform != "gpu":
            raise Refusal(f"attention={self.name} needs a GPU, not a {self.layout.platform}. Set attention=flash.")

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
    ) -> jax.Array:
        if not options.dropout_rate:
            dropout_key = None
        if self.name == "dot_product":
            return dot_product.attend(query, key, value, segments, options, dropout_key, sinks)
        if self.name == "sage":
            options = dataclasses.replace(options, int8_scores=True)
            if not options.soft_cap and sinks is None:  # Without those, the softmax ignores what all keys share.
                key -= jax.lax.stop_gradient(key.astype(jnp.float32).mean(1, keepdims=True)).astype(key.dtype)

        layout = self.layout
        back_end = self._back_end(query, value, options, dropout_key is not None, sinks is not None)
        if back_end in _GPU_KERNELS:
            batch, heads = layout.assign(("activation_batch", "activation_heads"), query.shape[::2])
            length: tuple[str, ...] = ()
        else:
            axes = ("activation_batch", "activation_length", "activation_heads")
            batch, _, heads = layout.assign(axes, query.shape[:3])
            length = layout.offered("activation_length")
        if key.shape[2] % layout.size(heads):  # Too few kv heads to go round.
            repeats = query.shape[2] // key.shape[2]
            key = jnp.repeat(key, repeats, axis=2)
            value = jnp.repeat(value, repeats, axis=2)

        # Padding goes at the end, where causality hides it.
        queries = query.shape[1]
        spare = -queries % (layout.size(length) * _LENGTH_MULTIPLE[back_end])
        operands = jax.tree.map(functools.partial(_pad_length, spare), (query, key, value, segments))
        split = SequenceSplit(length, layout.size(length)) if length else None
        shard = functools.partial(self._on_a_device, back_end, options, split, batch + length + heads)
        spec = partition(batch, length, heads)
        run = layout.per_device(shard, (spec, spec, spec, partition(batch), PartitionSpec(), partition(heads)), spec)
        return run(*operands, dropout_key, sinks)[:, :queries]

    def obstacle(self, query: jax.Array, value: jax.Array, options: AttentionOptions) -> str:
        """Returns what the chosen back end cannot do with such operands, or nothing."""
        if self.name in _GPU_KERNELS:
            return _GPU_KERNELS[self.name].obstacle(query, value, options, self.layout.device)
        if self.name == "splash" and query.dtype == jnp.float16 and self.layout.platform == "tpu":
            return "has no float16 form"
        return ""

    def _back_end(
        self, query: jax.Array, value: jax.Array, options: AttentionOptions, dropout: bool, sinks: bool
    ) -> str:
        """Returns the chosen back end if it can do this, and otherwise warns and returns `blockwise`."""
        if self.name in ("blockwise", "sage"):
            return "blockwise"
        obstacle = "has no attention dropout" if dropout else self.obstacle(query, value, options)
        if sinks and self.name in _GPU_KERNELS:
            obstacle = "has no sinks"
        if not obstacle:
            return self.name
        console.warn_once(f"{self.name} attention {obstacle}, so the slower blockwise kernel runs instead.")
        return "blockwise"

    def _on_a_device(
        self,
        back_end: str,
        options: AttentionOptions,
        split: SequenceSplit | None,
        mesh_axes: tuple[str, ...],
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        segments: jax.Array | None,
        dropout_key: jax.Array | None,
        sinks: jax.Array | None,
    ) -> jax.Array:
        if mesh_axes:
            dropout_key = subkey(dropout_key, jax.lax.axis_index(mesh_axes))
        if split:
            query = split.deal(query)
            key = split.whole(key)
            value = split.whole(value)
        if back_end == "splash":
            from MaxText.kernels.attention import splash  # Pallas takes a second to import.

            output = splash.attend(query, key, value, segments, options, self.keys, split, sinks)
        elif back_end in _GPU_KERNELS:
            output = _GPU_KERNELS[back_end].attend(query, key, value, segments, options)
        else:
            output = blockwise.attend(query, key, value, segments, options, dropout_key, split, sinks=sinks)
        return split.deal(output, back=True) if split else output


def _pad_length(spare: int, x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, spare)] + [(0, 0)] * (x.ndim - 2)) if spare else x
