"""Softmax self-attention."""

from typing import cast

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.attention.options import AttentionOptions, chunk_segments
from MaxText.model.dense import Dense
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.mixers.base import Mixer, MixerCost
from MaxText.model.norm import Norm, unit_rms
from MaxText.model.rope import rotate
from MaxText.model.spec import AttentionSpec, ModelSpec
from MaxText.model.weights import ZEROS, Init, declare

_QUERY_AXES = ("activation_batch", "activation_length", "activation_heads", None)
_KV_AXES = ("activation_kv_batch", "activation_length", "activation_kv_heads", None)


class SoftmaxMixer(Mixer):
    """What every kind of softmax attention does once it has its queries, keys and values."""

    spec: AttentionSpec

    def __init__(self, spec: AttentionSpec, model: ModelSpec, execution: Execution) -> None:
        super().__init__(spec, model, execution)
        embed = {"embed": model.embed}
        if spec.sinks:
            self.sinks = declare((spec.heads,), (None,), ZEROS, "vector")
        if spec.output_gate:
            gate_heads = {"q_heads": spec.heads, "kv": spec.value_dim}
            gate_init = model.init(Init("normal", model.embed**-0.5))
            self.output_gate = Dense(embed, gate_heads, gate_init, execution.matmul, spec.bias)
        out_init = model.init(Init("normal", (spec.heads * spec.value_dim) ** -0.5), ends_branch=True)
        self.out = Dense(
            {"heads": spec.heads, "kv": spec.value_dim}, embed, out_init, execution.matmul, spec.output_bias
        )

    def attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, context: Context, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        """Returns softmax(query . key) . value as [batch, length, heads, channels], from the kernel or the cache."""
        spec = self.spec
        execution = self.execution
        if spec.temperature:
            steps = (context.positions + 1) // spec.temperature.interval
            factor = 1 + spec.temperature.scale * jnp.log1p(steps.astype(jnp.float32))
            query = (query * factor[..., None, None]).astype(query.dtype)
        if not spec.qk_norm:
            query, key = _named(query, key)
        value = checkpoint_name(value, "value_proj")
        sinks = self.sinks[...].astype(jnp.float32) if spec.sinks else None
        options = AttentionOptions(
            execution.matmul,
            window=spec.window,
            chunked=spec.chunked,
            soft_cap=spec.soft_cap,
            dropout_rate=spec.dropout_rate,
            float32_operands=execution.precision.float32_qk_product,
            float32_scores=execution.precision.float32_logits,
        )
        if cache is not None:
            return cache.attend(query, key, value, context.positions, options, sinks)
        segments = chunk_segments(context.segment_ids if execution.packed else None, context.positions, options)
        return execution.attention(query, key, value, segments, options, context.dropout_key, sinks), None

    def project_out(self, attended: jax.Array, x: jax.Array) -> jax.Array:
        """Maps [batch, length, heads, channels] to the mixer's output. `x` is its input."""
        if self.spec.output_gate:
            gate = self.execution.layout.constrain(self.output_gate(x), _QUERY_AXES)
            attended *= jax.nn.sigmoid(checkpoint_name(gate, "query_proj"))
        return checkpoint_name(self.out(attended), "out_proj")


class Attention(SoftmaxMixer):
    """Grouped-query attention, of which multi-head and multi-query attention are the two ends."""

    def __init__(self, spec: AttentionSpec, model: ModelSpec, execution: Execution) -> None:
        super().__init__(spec, model, execution)
        self.epsilon = model.norm.epsilon
        matmul = execution.matmul
        embed = {"embed": model.embed}
        heads = {"heads": spec.heads, "kv": spec.head_dim}
        init = model.init(Init("normal", model.embed**-0.5))
        std = cast(float, init.scale)
        query_std = std * spec.head_dim**-0.5 if spec.query_scale is None else std
        if spec.fused:
            fused_init = Init("normal", (query_std, std, std))
            self.qkv_proj = Dense(embed, {"qkv": 3, **heads}, fused_init, matmul, spec.bias, fused=True)
        else:
            query_heads = {"q_heads": spec.heads, "kv": spec.head_dim}
            kv_heads = {"kv_heads": spec.kv_heads, "kv_head_dim": spec.head_dim}
            self.query = Dense(embed, query_heads, Init("normal", query_std), matmul, spec.bias)
            self.key = Dense(embed, kv_heads, init, matmul, spec.bias)
            self.value = Dense(embed, kv_heads, init, matmul, spec.bias)
        if spec.qk_norm == "head":
            self.query_norm = Norm(spec.head_dim, model.norm)
            self.key_norm = Norm(spec.head_dim, model.norm)
        elif spec.qk_norm == "all_heads":
            self.query_norm = Norm(spec.head_dim, model.norm, spec.heads)
            self.key_norm = Norm(spec.head_dim, model.norm, spec.kv_heads)

    @staticmethod
    def cost(spec: AttentionSpec, embed: int, length: int) -> MixerCost:
        query_and_out = 2 * embed * spec.heads * spec.head_dim
        key_and_value = 2 * embed * spec.kv_heads * spec.head_dim
        return attention_cost(spec, embed, length, weights=query_and_out + key_and_value)

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        spec = self.spec
        if spec.fused:
            query, key, value = jnp.unstack(self.qkv_proj(x), axis=2)
        else:
            query = self.query(x)  # [batch, length, heads, head_dim]
            key = self.key(x)  # [batch, length, kv_heads, head_dim]
            value = self.value(x)
        query, key, value = shard_heads(self.execution, query, key, value)
        if spec.qk_norm:  # A norm's backward pass reads its input, so keeping its output would spare no matmul.
            query, key = _named(query, key)
        if spec.qk_norm in ("head", "all_heads"):
            query = self.query_norm(query)
            key = self.key_norm(key)
        if spec.rope:
            query = rotate(query, context.positions, spec.rope, context.segment_ids)
            key = rotate(key, context.positions, spec.rope, context.segment_ids)
        if spec.qk_norm == "weightless":
            query = unit_rms(query, self.epsilon).astype(query.dtype)
            key = unit_rms(key, self.epsilon).astype(key.dtype)
        if spec.query_scale is not None:
            query *= spec.query_scale
        attended, cache = self.attend(query, key, value, context, cache)
        return self.project_out(attended, x), cache


def _named(query: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    return checkpoint_name(query, "query_proj"), checkpoint_name(key, "key_proj")


def attention_cost(spec: AttentionSpec, embed: int, length: int, weights: int) -> MixerCost:
    """Counts only the scores that the causal mask and the window leave. Adds any output gate to the `weights`."""
    window = min(spec.window or length, length)
    mean_keys = window - window**2 / (2 * length)
    if spec.chunked:
        chunks, rest = divmod(length, window)
        mean_keys = (chunks * window**2 + rest**2) / (2 * length)
    channels = spec.heads * (spec.head_dim + spec.value_dim)
    gate = spec.heads * spec.value_dim if spec.output_gate else 0
    return MixerCost(weights + embed * gate, mixing_flops=6 * mean_keys * channels, activations=3 * channels + 2 * gate)


def shard_heads(
    execution: Execution, query: jax.Array, key: jax.Array, value: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits [batch, length, heads, channels] over the mesh. The length keeps its mesh axes; the heads get the rest."""
    constrain = execution.layout.constrain
    return constrain(query, _QUERY_AXES), constrain(key, _KV_AXES), constrain(value, _KV_AXES)
