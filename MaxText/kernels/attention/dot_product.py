"""The reference: builds the whole score matrix."""

import jax
import jax.numpy as jnp

from MaxText.kernels.attention.options import MASKED, AttentionOptions, name_context
from MaxText.kernels.dropout import dropout


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    options: AttentionOptions,
    dropout_key: jax.Array | None = None,
    sinks: jax.Array | None = None,
    chosen: jax.Array | None = None,
) -> jax.Array:
    if chosen is not None:
        return attend_where(query, key, value, chosen, options, dropout_key, sinks)
    index = jnp.arange(key.shape[1])
    visible = options.visible(index, index)[None]
    if segments is not None:
        visible &= segments[:, :, None] == segments[:, None, :]
    return attend_where(query, key, value, visible, options, dropout_key, sinks)


def attend_where(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    visible: jax.Array,  # [batch, queries, keys]
    options: AttentionOptions,
    dropout_key: jax.Array | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    batch, length, heads, channels = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, channels)
    scores = options.scores("bqkgd,bskd->bkgqs", grouped, key)
    if not (options.float32_scores or options.float32_operands):
        scores = scores.astype(query.dtype).astype(jnp.float32)
    scores = jnp.where(visible[:, None, None], scores, MASKED)
    if sinks is None:
        weights = jax.nn.softmax(scores, axis=-1)
    else:
        sink_scores = jnp.broadcast_to(sinks.reshape(key.shape[2], -1, 1, 1), (*scores.shape[:-1], 1))
        weights = jax.nn.softmax(jnp.concatenate([scores, sink_scores], axis=-1), axis=-1)[..., :-1]
    weights = dropout(weights, options.dropout_rate, dropout_key)
    output = options.matmul.wide("bkgqs,bskd->bkgqd", weights, value).transpose(0, 3, 1, 2, 4)
    return name_context(output.astype(query.dtype).reshape(batch, length, heads, -1))
