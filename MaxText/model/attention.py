"""Grouped-query self-attention."""

from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.attention.options import AttentionOptions
from MaxText.model.dense import Dense
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.norm import Norm
from MaxText.model.rope import rotate
from MaxText.model.spec import AttentionSpec, ModelSpec
from MaxText.model.weights import Init


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec, self.execution = spec, execution
        embed, matmul = {"embed": model.embed}, execution.matmul
        init = model.init(Init("normal", model.embed**-0.5))
        std = cast(float, init.scale)
        query_std = std * spec.head_dim**-0.5 if spec.query_scale is None else std
        heads = {"heads": spec.heads, "kv": spec.head_dim}
        if spec.fused:
            self.qkv_proj = Dense(embed, {"qkv": 3} | heads, Init("normal", (query_std, std, std)), matmul, spec.bias)
        else:
            q_heads = {"q_heads": spec.heads, "kv": spec.head_dim}
            kv_heads = {"kv_heads": spec.kv_heads, "kv_head_dim": spec.head_dim}
            self.query = Dense(embed, q_heads, Init("normal", query_std), matmul, spec.bias)
            self.key = Dense(embed, kv_heads, init, matmul, spec.bias)
            self.value = Dense(embed, kv_heads, init, matmul, spec.bias)
        if spec.qk_norm:
            self.query_norm = Norm(spec.head_dim, model.norm)
            self.key_norm = Norm(spec.head_dim, model.norm)
        out_init = model.init(Init("normal", (spec.heads * spec.head_dim) ** -0.5), ends_branch=True)
        self.out = Dense(heads, embed, out_init, matmul, spec.bias)

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        spec = self.spec
        if spec.fused:
            query, key, value = jnp.unstack(self.qkv_proj(x), axis=2)
        else:
            query, key, value = self.query(x), self.key(x), self.value(x)
        query, key, value = by_head(self.execution, query, key, value)
        if spec.qk_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        if spec.rope:
            query, key = rotate(query, context.positions, spec.rope), rotate(key, context.positions, spec.rope)
        if spec.query_scale is not None:
            query *= spec.query_scale
        mixed, cache = attend(query, key, value, spec, self.execution, context, cache)
        return checkpoint_name(self.out(mixed), "out_proj"), cache


def by_head(execution: Execution, query: jax.Array, key: jax.Array, value: jax.Array) -> list[jax.Array]:
    """Splits [batch, length, heads, channels] over the mesh. The length keeps its mesh axes; the heads get the rest."""
    layout = execution.layout
    query_axes = ("activation_batch", "activation_length", "activation_heads", None)
    kv_axes = ("activation_kv_batch", "activation_length", "activation_kv_heads", None)
    return [layout.constrain(x, axes) for x, axes in ((query, query_axes), (key, kv_axes), (value, kv_axes))]


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    spec: AttentionSpec,
    execution: Execution,
    context: Context,
    cache: LayerCache | None,
) -> tuple[jax.Array, LayerCache | None]:
    """Each query's mixture of the values, from the kernel or through the cache."""
    query, key = checkpoint_name(query, "query_proj"), checkpoint_name(key, "key_proj")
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
    segments = context.segment_ids if execution.packed else None
    return execution.attention(query, key, value, segments, options, context.dropout_key), None
