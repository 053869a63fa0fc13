"""Gated DeltaNet: a token mixer whose cost is linear in the length, and whose cache has a fixed size."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.errors import Refusal
from MaxText.kernels import delta_rule
from MaxText.kernels.matmul import Matmul
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.layers import Dense, Norm
from MaxText.model.pattern import Layer
from MaxText.model.remat import projection_costs
from MaxText.model.spec import MixerCost, MixerSpec, ModelSpec, NormSpec, StateArray, TensorCost
from MaxText.model.weights import Init, Joined, declare
from MaxText.parallel.layout import partition

_HEAD_AXES = ("activation_batch", "activation_length", "activation_heads", None)
_UNIT_LENGTH_EPSILON = 1e-6

# Hugging Face's layer type, its config fields with our key and their default, and its names for the modules.
LINEAR = "linear_attention"
HF_FIELDS = {
    "linear_num_key_heads": ("gdn_num_key_heads", 16),
    "linear_num_value_heads": ("gdn_num_value_heads", 32),
    "linear_key_head_dim": ("gdn_key_head_dim", 128),
    "linear_value_head_dim": ("gdn_value_head_dim", 128),
    "linear_conv_kernel_dim": ("gdn_conv_kernel_dim", 4),
}
_INPUTS = tuple(f"linear_attention/{name}" for name in ("query", "key", "value", "output_gate"))
_RATES = ("linear_attention/strength", "linear_attention/decay")
_CONVOLUTIONS = tuple(f"linear_attention/{name}_conv" for name in ("query", "key", "value"))
HF_PARTS = {
    **dict.fromkeys(_INPUTS, "linear_attn.in_proj_qkvz"),
    **dict.fromkeys(_RATES, "linear_attn.in_proj_ba"),
    **dict.fromkeys(_CONVOLUTIONS, "linear_attn.conv1d.weight"),
    "linear_attention/log_decay_rate": "linear_attn.A_log",
    "linear_attention/decay_bias": "linear_attn.dt_bias",
    "linear_attention/output_norm": "linear_attn.norm",
    "linear_attention/out": "linear_attn.out_proj",
}
HF_JOINED = (Joined(_INPUTS, by="head"), Joined(_RATES, by="head", heads_of=_INPUTS[0]), Joined(_CONVOLUTIONS))


@dataclasses.dataclass(frozen=True)
class DeltaNetSpec(MixerSpec):
    """Linear attention, with a state [key_dim, value_dim] for each value head."""

    name = "gated_delta_net"
    stored_name = "linear_attention"
    hf_layer_type = LINEAR
    plain_norms = ("output_norm",)

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: int  # How many tokens it spans.
    chunk: int  # How many tokens the kernel takes at a time.

    @property
    def convolved_channels(self) -> int:
        """The channels of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state(self) -> tuple[StateArray, ...]:
        last_inputs = StateArray((self.convolution, self.convolved_channels), (None, None))
        memory = StateArray((self.value_heads, self.key_dim, self.value_dim), ("cache_heads", None, None), float32=True)
        return last_inputs, memory

    @property
    def tensor_parallel_heads(self) -> int:
        return self.key_heads

    def module(self, model: ModelSpec, execution: Execution) -> nnx.Module:
        return GatedDeltaNet(self, model, execution)

    def cost(self, embed: int, length: int) -> MixerCost:
        """Counts the recurrence's three matmuls with the state, whatever the chunks add to that."""
        values = self.value_heads * self.value_dim
        weights = embed * (self.convolved_channels + 2 * values + 2 * self.value_heads)
        flops = 6 * (3 * values * self.key_dim + self.convolution * self.convolved_channels)
        kept_by_kernel = 2 * (values * self.key_dim // self.chunk + self.value_heads * self.chunk)  # In float32.
        return MixerCost(weights, flops, activations=3 * self.convolved_channels + 4 * values + kept_by_kernel)

    def remat_tensors(self, embed: int, length: int) -> dict[str, TensorCost]:
        """The output gate is kept with the queries. The backward pass also needs the states, which have no name."""
        cost = self.cost(embed, length)
        key = self.key_heads * self.key_dim
        value = self.value_heads * self.value_dim
        projections = projection_costs(cost.weights, embed, (key + value, key, value), value)
        return {"": TensorCost(0, cost.mixing_flops / 3)} | projections

    @classmethod
    def settings(cls, layers: Sequence[Self]) -> dict[str, Any]:
        first = layers[0]
        return {
            "gdn_num_key_heads": first.key_heads,
            "gdn_num_value_heads": first.value_heads,
            "gdn_key_head_dim": first.key_dim,
            "gdn_value_head_dim": first.value_dim,
            "gdn_conv_kernel_dim": first.convolution,
        }


def build(layer: Layer) -> DeltaNetSpec:
    keys = layer.keys
    if keys.gdn_num_value_heads % keys.gdn_num_key_heads:
        raise Refusal(
            f"gdn_num_key_heads={keys.gdn_num_key_heads} does not divide "
            f"gdn_num_value_heads={keys.gdn_num_value_heads}. Set it to a divisor."
        )
    return DeltaNetSpec(
        key_heads=keys.gdn_num_key_heads * layer.head_scale,
        value_heads=keys.gdn_num_value_heads * layer.head_scale,
        key_dim=keys.gdn_key_head_dim,
        value_dim=keys.gdn_value_head_dim,
        convolution=keys.gdn_conv_kernel_dim,
        chunk=keys.gdn_chunk_size,
    )


MIXERS = {"gated_delta_net": build}


class _Qkv(NamedTuple):
    """Projections [batch, length, heads, channels], or their convolutions' weights [taps, heads, channels]."""

    query: jax.Array
    key: jax.Array
    value: jax.Array


class GatedDeltaNet(nnx.Module):
    """Projects, convolves over a few tokens, applies the rule of `kernels/delta_rule.py`, normalises and gates."""

    def __init__(self, spec: DeltaNetSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec = spec
        self.execution = execution
        embed = {"embed": model.embed}
        key_heads = {"heads": spec.key_heads, "kv": spec.key_dim}
        value_heads = {"heads": spec.value_heads, "kv": spec.value_dim}

        def projection(outputs: dict[str, int]) -> Dense:
            return Dense(embed, outputs, model.init(Init("normal", model.embed**-0.5)), execution.matmul)

        def convolution(heads: dict[str, int]) -> jax.Array:
            init = Init("normal", spec.convolution**-0.5)
            return declare((spec.convolution, *heads.values()), (None, *heads), init, "vector")

        def by_head(values: np.ndarray) -> jax.Array:
            return declare((spec.value_heads,), (None,), Init("constant", tuple(values.tolist())), "vector")

        self.query = projection(key_heads)
        self.key = projection(key_heads)
        self.value = projection(value_heads)
        self.output_gate = projection(value_heads)
        self.strength = projection({"heads": spec.value_heads})
        self.decay = projection({"heads": spec.value_heads})
        self.query_conv = convolution(key_heads)
        self.key_conv = convolution(key_heads)
        self.value_conv = convolution(value_heads)
        # The heads start with memories from about a thousand tokens down to one.
        self.log_decay_rate = by_head(np.log(np.linspace(1, 16, spec.value_heads)))
        self.decay_bias = by_head(np.log(np.expm1(np.geomspace(1e-3, 0.1, spec.value_heads))))
        self.output_norm = Norm(spec.value_dim, NormSpec(model.norm.epsilon))
        out_init = model.init(Init("normal", (spec.value_heads * spec.value_dim) ** -0.5), ends_branch=True)
        self.out = Dense(value_heads, embed, out_init, execution.matmul)

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        def projected(dense: Dense, name: str) -> jax.Array:
            return checkpoint_name(self.execution.layout.constrain(dense(x), _HEAD_AXES), name)

        qkv = _Qkv(
            projected(self.query, "query_proj"), projected(self.key, "key_proj"), projected(self.value, "value_proj")
        )
        taps = _Qkv(self.query_conv[...], self.key_conv[...], self.value_conv[...])
        rate = jnp.exp(self.log_decay_rate[...].astype(jnp.float32))
        log_decay = -rate * jax.nn.softplus(self.decay(x).astype(jnp.float32) + self.decay_bias[...])
        strength = jax.nn.sigmoid(self.strength(x).astype(jnp.float32))

        carried = () if cache is None else cache.carried()
        if cache is not None and carried:
            y, inputs, state = _next_token(qkv, taps, log_decay, strength, *carried)
            cache = cache.carrying(inputs, state)
        else:
            segments = jnp.ones(x.shape[:2], jnp.int32) if context.segment_ids is None else context.segment_ids
            y, state = self._on_the_mesh(qkv, taps, log_decay, strength, segments)
            if cache is not None:
                cache = cache.carrying(_last_inputs(qkv, segments, self.spec.convolution), state)
        y = self.execution.layout.constrain(y, _HEAD_AXES)
        y = self.output_norm(y) * jax.nn.silu(projected(self.output_gate, "query_proj"))
        return checkpoint_name(self.out(y), "out_proj"), cache

    def _on_the_mesh(
        self, qkv: _Qkv, taps: _Qkv, log_decay: jax.Array, strength: jax.Array, segments: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A device takes whole sequences of some heads, so the sequence axis splits the heads here."""
        layout = self.execution.layout
        batch, heads = layout.assign(("activation_batch", "activation_heads"), qkv.key.shape[::2])
        by_token = partition(batch, (), heads)
        inputs = by_token, partition((), heads), by_token, by_token, partition(batch)
        shard = functools.partial(_whole_sequences, self.spec.chunk, self.execution.matmul)
        run = layout.per_device(shard, inputs, (by_token, partition(batch, heads)))
        return run(qkv, taps, log_decay, strength, segments)


def _whole_sequences(
    chunk: int, matmul: Matmul, qkv: _Qkv, taps: _Qkv, log_decay: jax.Array, strength: jax.Array, segments: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the outputs and the last state. Padding leaves the state as it is."""
    is_token = segments != 0
    starts = is_token & (segments != jnp.roll(segments, 1, axis=1))
    index = jnp.arange(segments.shape[1])
    earlier_tokens = index - jax.lax.cummax(jnp.where(starts, index, 0), axis=1)  # Of the same document.
    convolved = _Qkv(*(_convolve(x, weights, earlier_tokens) for x, weights in zip(qkv, taps, strict=True)))
    log_decay, strength = (jnp.where(is_token[..., None], x, 0) for x in (log_decay, strength))
    return delta_rule.in_chunks(_operands(convolved, log_decay, strength, qkv.value.dtype), starts, chunk, matmul)


def _next_token(
    qkv: _Qkv, taps: _Qkv, log_decay: jax.Array, strength: jax.Array, inputs: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns one token's output, the convolution's new `inputs` [batch, taps, channels], and the new state."""
    inputs = jnp.concatenate([inputs[:, 1:], _side_by_side(qkv)], axis=1)
    weights = jnp.concatenate([each.reshape(len(each), -1) for each in taps], axis=-1)
    mixed = (inputs.astype(jnp.float32) * weights).sum(1)
    parts = jnp.split(mixed, [taps.query[0].size, 2 * taps.query[0].size], axis=-1)
    convolved = _Qkv(*(part.reshape(x.shape) for part, x in zip(parts, qkv, strict=True)))
    y, state = delta_rule.one_token(_operands(convolved, log_decay, strength, qkv.value.dtype), state)
    return y, inputs, state


def _convolve(x: jax.Array, weights: jax.Array, earlier_tokens: jax.Array) -> jax.Array:
    """Returns each channel's causal convolution within its document, in float32. The last tap is the token's own."""
    taps = len(weights)
    padded = jnp.pad(x, [(0, 0), (taps - 1, 0), (0, 0), (0, 0)])
    total = jnp.zeros(x.shape, jnp.float32)
    for tap in range(taps):
        is_in_document = (earlier_tokens >= taps - 1 - tap)[..., None, None]
        total += jnp.where(is_in_document, padded[:, tap : tap + x.shape[1]], 0).astype(jnp.float32) * weights[tap]
    return total


def _operands(convolved: _Qkv, log_decay: jax.Array, strength: jax.Array, dtype: jnp.dtype) -> delta_rule.Tokens:
    query, key, value = map(jax.nn.silu, convolved)
    query = _unit_length(query) * query.shape[-1] ** -0.5
    return delta_rule.Tokens(
        query.astype(dtype), _unit_length(key).astype(dtype), value.astype(dtype), log_decay, strength
    )


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _UNIT_LENGTH_EPSILON)


def _side_by_side(qkv: _Qkv) -> jax.Array:
    return jnp.concatenate([x.reshape(*x.shape[:2], -1) for x in qkv], axis=-1)


def _last_inputs(qkv: _Qkv, segments: jax.Array, taps: int) -> jax.Array:
    """Returns [batch, taps, channels] of a prompt's last tokens before its padding, with zeros before its first."""
    padded = jnp.pad(_side_by_side(qkv), [(0, 0), (taps, 0), (0, 0)])
    index = jnp.count_nonzero(segments, axis=1)[:, None] + jnp.arange(taps)
    return jnp.take_along_axis(padded, index[..., None], axis=1)
