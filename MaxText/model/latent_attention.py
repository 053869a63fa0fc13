"""Multi-head latent attention: all heads' keys and values are expanded from one small vector per token."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.attention import attend, by_head
from MaxText.model.dense import Dense
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.norm import Norm
from MaxText.model.rope import rotate
from MaxText.model.spec import AttentionSpec, ModelSpec, NormSpec
from MaxText.model.weights import Init

_LATENT_NORM = NormSpec(1e-6)  # DeepSeek's, whatever the other norms are.


class LatentAttention(nnx.Module):
    def __init__(self, spec: AttentionSpec, model: ModelSpec, execution: Execution) -> None:
        assert spec.latent and spec.query_scale
        latent, embed = spec.latent, model.embed
        self.spec, self.execution, self.rank = spec, execution, latent.kv_rank
        self.plain_dim = spec.head_dim - latent.rotary_dim
        self.bottleneck, self.scale = bool(latent.query_rank), spec.query_scale

        def dense(size: int, outputs: dict[str, int], bias: bool = False) -> Dense:
            return Dense({"embed": size}, outputs, model.init(Init("normal", size**-0.5)), execution.matmul, bias)

        queries = {"q_heads": spec.heads, "kv": spec.head_dim}
        if self.bottleneck:
            self.wq_a = dense(embed, {"mlp": latent.query_rank}, spec.bias)
            self.q_norm = Norm(latent.query_rank, _LATENT_NORM)
            self.wq_b = dense(latent.query_rank, queries)
        else:
            self.query = dense(embed, queries)
        self.wkv_a = dense(embed, {"mlp": latent.kv_rank + latent.rotary_dim}, spec.bias)
        self.kv_norm = Norm(latent.kv_rank, _LATENT_NORM)
        self.wkv_b = dense(latent.kv_rank, {"kv_heads": spec.heads, "kv_head_dim": self.plain_dim + latent.value_dim})
        init = model.init(Init("normal", (spec.heads * latent.value_dim) ** -0.5), ends_branch=True)
        self.out = Dense(
            {"heads": spec.heads, "kv": latent.value_dim}, {"embed": embed}, init, execution.matmul, spec.bias
        )

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        spec, execution = self.spec, self.execution
        query = self.wq_b(self.q_norm(self._whole(self.wq_a(x)))) if self.bottleneck else self.query(x)
        query, rotary_query = jnp.split(query * self.scale, [self.plain_dim], axis=-1)
        latent, rotary_key = jnp.split(self._whole(self.wkv_a(x))[:, :, None], [self.rank], axis=-1)
        latent = self.kv_norm(latent)
        if spec.rope:
            rotary_query, rotary_key = (
                rotate(part, context.positions, spec.rope) for part in (rotary_query, rotary_key)
            )

        if cache is None:
            key, value = jnp.split(self.wkv_b(latent[:, :, 0]), [self.plain_dim], axis=-1)
            key = _join(key, jnp.broadcast_to(rotary_key, rotary_query.shape))
            query, key, value = by_head(execution, _join(query, rotary_query), key, value)
            mixed, _ = attend(query, key, value, spec, execution, context, None)
        else:  # The cache holds the latent alone, so its expansion moves to the queries and to the result.
            to_key, to_value = jnp.split(self.wkv_b.kernel[...], [self.plain_dim], axis=-1)
            query = execution.matmul.wide("bshc,rhc->bshr", query, to_key).astype(x.dtype)
            query, key = _join(query, rotary_query), _join(latent, rotary_key)
            mixed, cache = attend(query, key, latent, spec, execution, context, cache)
            mixed = execution.matmul.wide("bshr,rhc->bshc", mixed, to_value).astype(x.dtype)
        return checkpoint_name(self.out(mixed), "out_proj"), cache

    def _whole(self, latent: jax.Array) -> jax.Array:
        """Every head reads all of a latent."""
        return self.execution.layout.constrain(latent, ("activation_batch", "activation_length", None))


def _join(plain: jax.Array, rotary: jax.Array) -> jax.Array:
    return jnp.concatenate([plain, rotary], axis=-1)
