"""DeepSeek's multi-head latent attention (MLA)."""

import jax
import jax.numpy as jnp

from MaxText.model.dense import Dense
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.mixers.attention import SoftmaxMixer, attention_cost, shard_heads
from MaxText.model.mixers.base import MixerCost
from MaxText.model.norm import Norm
from MaxText.model.rope import rotate
from MaxText.model.spec import AttentionSpec, ModelSpec, NormSpec
from MaxText.model.weights import Init

_LATENT_NORM = NormSpec(1e-6)  # DeepSeek's, whatever the other norms are.


class LatentAttention(SoftmaxMixer):
    """Attention whose keys and values are expanded from one small vector per token, the latent.

    A head has plain channels, which come from the latent, and then rotary ones, whose key all heads share.
    """

    def __init__(self, spec: AttentionSpec, model: ModelSpec, execution: Execution) -> None:
        super().__init__(spec, model, execution)
        assert spec.latent and spec.query_scale
        latent = spec.latent
        self.latent = latent
        self.query_scale = spec.query_scale
        self.plain_dim = spec.head_dim - latent.rotary_dim

        def dense(width: int, outputs: dict[str, int], bias: bool = False) -> Dense:
            return Dense({"embed": width}, outputs, model.init(Init("normal", width**-0.5)), execution.matmul, bias)

        query_heads = {"q_heads": spec.heads, "kv": spec.head_dim}
        if latent.query_rank:
            self.wq_a = dense(model.embed, {"mlp": latent.query_rank}, spec.bias)
            self.q_norm = Norm(latent.query_rank, _LATENT_NORM)
            self.wq_b = dense(latent.query_rank, query_heads)
        else:
            self.query = dense(model.embed, query_heads)
        self.wkv_a = dense(model.embed, {"mlp": latent.kv_rank + latent.rotary_dim}, spec.bias)
        self.kv_norm = Norm(latent.kv_rank, _LATENT_NORM)
        self.wkv_b = dense(latent.kv_rank, {"kv_heads": spec.heads, "kv_head_dim": self.plain_dim + latent.value_dim})

    @staticmethod
    def cost(spec: AttentionSpec, embed: int, length: int) -> MixerCost:
        assert spec.latent
        latent = spec.latent
        query_width = spec.heads * spec.head_dim
        query = latent.query_rank * (embed + query_width) if latent.query_rank else embed * query_width
        compression = embed * (latent.kv_rank + latent.rotary_dim)
        expansion = latent.kv_rank * spec.heads * (spec.head_dim - latent.rotary_dim + latent.value_dim)
        out = spec.heads * latent.value_dim * embed
        return attention_cost(spec, embed, length, weights=query + compression + expansion + out)

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        spec = self.spec
        execution = self.execution
        query = self._project_query(x) * self.query_scale  # [batch, length, heads, head_dim]
        query, rotary_query = jnp.split(query, [self.plain_dim], axis=-1)
        compressed = self._unsplit(self.wkv_a(x))[:, :, None]  # [batch, length, 1, kv_rank + rotary_dim]
        latent, rotary_key = jnp.split(compressed, [self.latent.kv_rank], axis=-1)
        latent = self.kv_norm(latent)
        if spec.rope:
            rotary_query = rotate(rotary_query, context.positions, spec.rope, context.segment_ids)
            rotary_key = rotate(rotary_key, context.positions, spec.rope, context.segment_ids)

        if cache is None:
            key, value = jnp.split(self.wkv_b(latent[:, :, 0]), [self.plain_dim], axis=-1)
            key = _join(key, jnp.broadcast_to(rotary_key, rotary_query.shape))
            query, key, value = shard_heads(execution, _join(query, rotary_query), key, value)
            attended, _ = self.attend(query, key, value, context, None)
        else:
            # The cache holds the latent alone, so its expansion moves to the queries and to the result.
            to_key, to_value = jnp.split(self.wkv_b.kernel[...], [self.plain_dim], axis=-1)
            query = execution.matmul.wide("bshc,rhc->bshr", query, to_key).astype(x.dtype)
            query = _join(query, rotary_query)
            key = _join(latent, rotary_key)
            attended, cache = self.attend(query, key, latent, context, cache)
            attended = execution.matmul.wide("bshr,rhc->bshc", attended, to_value).astype(x.dtype)
        return self.project_out(attended, x), cache

    def _project_query(self, x: jax.Array) -> jax.Array:
        if not self.latent.query_rank:
            return self.query(x)
        return self.wq_b(self.q_norm(self._unsplit(self.wq_a(x))))

    def _unsplit(self, latent: jax.Array) -> jax.Array:
        """Keeps the channels of [batch, length, rank] on one device, since every head reads them all."""
        return self.execution.layout.constrain(latent, ("activation_batch", "activation_length", None))


def _join(plain: jax.Array, rotary: jax.Array) -> jax.Array:
    return jnp.concatenate([plain, rotary], axis=-1)
