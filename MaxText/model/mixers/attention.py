"""Softmax self-attention."""

from typing import cast

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.attention.options import AttentionOptions
from MaxText.model.dense import Dense
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.mixers.base import Mixer, MixerCost
from MaxText.model.norm import Norm
from MaxText.model.rope import rotate
from MaxText.model.spec import AttentionSpec, ModelSpec
from MaxText.model.weights import Init

_QUERY_AXES = ("activation_batch", "activation_length", "activation_heads", None)
_KV_AXES = ("activation_kv_batch", "activation_length", "activation_kv_heads", None)


class Attention(Mixer):
    """Grouped-query attention, of which multi-head and multi-query attention are the two ends."""

    spec: AttentionSpec

    def __init__(self, spec: AttentionSpec, model: ModelSpec, execution: Execution) -> None:
        super().__init__(spec, model, execution)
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
        if spec.qk_norm:
            self.query_norm = Norm(spec.head_dim, model.norm)
            self.key_norm = Norm(spec.head_dim, model.norm)
        out_init = model.init(Init("normal", (spec.heads * spec.head_dim) ** -0.5), ends_branch=True)
        self.out = Dense(heads, embed, out_init, matmul, spec.bias)

    @staticmethod
    def cost(spec: AttentionSpec, embed: int, length: int) -> MixerCost:
        query_and_out = 2 * embed * spec.heads * spec.head_dim
        key_and_value = 2 * embed * spec.kv_heads * spec.head_dim
        return attention_cost(spec, length, weights=query_and_out + key_and_value)

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        spec = self.spec
        if spec.fused:
            query, key, value = jnp.unstack(self.qkv_proj(x), axis=2)
        else:
            query = self.query(x)  # [batch, length, heads, head_dim]
            key = self.key(x)  # [batch, length, kv_heads, head_dim]
            value = self.value(x)
        query, key, value = shard_heads(self.execution, query, key, value)
        if spec.qk_norm:
            query = self.query_norm(query)
            key = self.key_norm(key)
        if spec.rope:
            query = rotate(query, context.positions, spec.rope)
            key = rotate(key, context.positions, spec.rope)
        if spec.query_scale is not None:
            query *= spec.query_scale
        attended, cache = attend(query, key, value, spec, self.execution, context, cache)
        return checkpoint_name(self.out(attended), "out_proj"), cache


def attention_cost(spec: AttentionSpec, length: int, weights: int) -> MixerCost:
    """Counts only the scores that the causal mask and the window leave."""
    window = min(spec.window or length, length)
    mean_keys = window - window**2 / (2 * length)
    channels = spec.heads * (spec.head_dim + spec.value_dim)
    return MixerCost(weights, mixing_flops=6 * mean_keys * channels, activations=3 * channels)


def shard_heads(
    execution: Execution, query: jax.Array, key: jax.Array, value: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits [batch, length, heads, channels] over the mesh. The length keeps its mesh axes; the heads get the rest."""
    constrain = execution.layout.constrain
    return constrain(query, _QUERY_AXES), constrain(key, _KV_AXES), constrain(value, _KV_AXES)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    spec: AttentionSpec,
    execution: Execution,
    context: Context,
    cache: LayerCache | None,
) -> tuple[jax.Array, LayerCache | None]:
    """Returns softmax(query . key) . value as [batch, length, heads, channels], from the kernel or the cache."""
    query = checkpoint_name(query, "query_proj")
    key = checkpoint_name(key, "key_proj")
    value = checkpoint_name(value, "value_proj")
    options = AttentionOptions(
        execution.matmul,
        window=spec.window,
        soft_cap=spec.soft_cap,
        dropout_rate=spec.dropout_rate,
        float32_operands=execution.precision.float32_qk_product,
        float32_scores=execution.precision.float32_logits,
    )
    if cache is not None:
        return cache.attend(query, key, value, context.positions, options)
    segment_ids = context.segment_ids if execution.packed else None
    return execution.attention(query, key, value, segment_ids, options, context.dropout_key), None
