"""DeepSeek's multi-head latent attention (MLA), whose keys and values are expanded from one small vector per token.

A head has plain channels, which come from that latent, and then rotary ones, whose key all heads share. In a layer
without RoPE, those channels stay and are not rotated.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from MaxText.errors import Refusal
from MaxText.kernels.attention.fused import Operands
from MaxText.model.execution import Context, Execution, LayerCache, Outcome
from MaxText.model.layers import Dense, Norm
from MaxText.model.mixers.attention.softmax import AttentionSpec, Softmax, rounded, shared_fields
from MaxText.model.pattern import Layer
from MaxText.model.rope import rope_spec, rotate
from MaxText.model.spec import HfScores, ModelSpec, NormSpec
from MaxText.model.weights import Init

HF_LATENT_PARTS = {
    "self_attention/wq_a": "self_attn.q_a_proj",
    "self_attention/q_norm": "self_attn.q_a_layernorm",
    "self_attention/wq_b": "self_attn.q_b_proj",
    "self_attention/wkv_a": "self_attn.kv_a_proj_with_mqa",
    "self_attention/kv_norm": "self_attn.kv_a_layernorm",
    "self_attention/wkv_b": "self_attn.kv_b_proj",
}
_LATENT_NORM = NormSpec(1e-6)  # DeepSeek's, whatever the other norms are.
_ONLY_FOR_GQA = (
    "use_qk_norm",
    "use_value_norm",
    "fused_qkv",
    "clip_qkv",
    "global_head_dim",
    "global_num_kv_heads",
    "share_kv_projections",
    "num_kv_shared_layers",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentSpec(AttentionSpec):
    """The sizes of MLA. `head_dim` counts both kinds of channels."""

    query_rank: int  # 0: queries have no bottleneck.
    kv_rank: int
    rotary_dim: int

    @property
    def plain_dim(self) -> int:
        return self.head_dim - self.rotary_dim

    @property
    def cached_shapes(self) -> tuple[tuple[int, int], ...]:
        return ((1, self.kv_rank + self.rotary_dim),)  # The value is the key's leading channels.

    def module(self, model: ModelSpec, execution: Execution) -> nnx.Module:
        return LatentAttention(self, model, execution)

    def qkv_weights(self, embed: int) -> int:
        query_width = self.heads * self.head_dim
        query = self.query_rank * (embed + query_width) if self.query_rank else embed * query_width
        compression = embed * (self.kv_rank + self.rotary_dim)
        expansion = self.kv_rank * self.heads * (self.plain_dim + self.value_dim)
        return query + compression + expansion

    def clip_factors(self, shrink: jax.Array) -> dict[str, jax.Array]:
        """The rotary key serves all heads, so it stays as it is, and the rotary query takes the whole factor."""
        by_head = shrink[None, :, None]
        query = jnp.where(np.arange(self.head_dim) < self.plain_dim, jnp.sqrt(by_head), by_head)
        key_and_value = jnp.where(np.arange(self.plain_dim + self.value_dim) < self.plain_dim, jnp.sqrt(by_head), 1)
        return {"wq_b/kernel" if self.query_rank else "query/kernel": query, "wkv_b/kernel": key_and_value}

    def hf_conversion(self, module: str, channels: int, theirs: HfScores) -> dict[str, Any]:
        if module == "index_query" and self.indexer:
            return self.indexer.hf_conversion(theirs)
        if module not in ("query", "wq_b", "wkv_a"):
            return {}
        conversion = self.rotary_order(channels, channels - self.rotary_dim, theirs)
        if module != "wkv_a":
            conversion["gain"] = np.where(np.arange(self.head_dim) < self.plain_dim, 1, theirs.rotary_gain)
        return conversion

    @classmethod
    def settings(cls, layers: Sequence[Self]) -> dict[str, Any]:
        first = layers[0]
        sizes = first.query_rank, first.kv_rank, first.rotary_dim, first.value_dim
        scales = rounded(*(each.query_scale or 1 for each in layers))
        return super().settings(layers) | {"this latent attention": (sizes, scales)}


def build(layer: Layer, borrows: bool) -> LatentSpec:
    keys = layer.keys
    if others := [key for key in _ONLY_FOR_GQA if getattr(keys, key)]:
        raise Refusal(f"attention_type=mla has its own projections and norms. Switch off {', '.join(others)}.")
    head_dim = keys.qk_nope_head_dim + keys.qk_rope_head_dim
    query_scale = (keys.query_pre_attn_scalar or head_dim) ** -0.5
    rope = None
    if layer.positions.use_rope and layer.kind.rotary:
        rope = rope_spec(layer.positions, keys.qk_rope_head_dim, layer.kind.reach == "local_sliding")
    if rope:  # DeepSeek applies YaRN's correction to the whole head.
        query_scale *= rope.amplitude**2
        rope = dataclasses.replace(rope, amplitude=1.0)
    return LatentSpec(
        **shared_fields(layer, rope, keys.q_lora_rank, borrows),
        kv_heads=keys.base_num_query_heads * layer.head_scale,
        head_dim=head_dim,
        value_dim=keys.v_head_dim,
        query_scale=query_scale,
        query_rank=keys.q_lora_rank,
        kv_rank=keys.kv_lora_rank,
        rotary_dim=keys.qk_rope_head_dim,
    )


class LatentAttention(Softmax):
    spec: LatentSpec

    def __init__(self, spec: LatentSpec, model: ModelSpec, execution: Execution) -> None:
        super().__init__(spec, model, execution)

        def dense(width: int, outputs: dict[str, int], bias: bool = False) -> Dense:
            return Dense({"embed": width}, outputs, model.init(Init("normal", width**-0.5)), execution.matmul, bias)

        query_heads = {"q_heads": spec.heads, "kv": spec.head_dim}
        if spec.query_rank:
            self.wq_a = dense(model.embed, {"mlp": spec.query_rank}, spec.bias)
            self.q_norm = Norm(spec.query_rank, _LATENT_NORM)
            self.wq_b = dense(spec.query_rank, query_heads)
        else:
            self.query = dense(model.embed, query_heads)
        self.wkv_a = dense(model.embed, {"mlp": spec.kv_rank + spec.rotary_dim}, spec.bias)
        self.kv_norm = Norm(spec.kv_rank, _LATENT_NORM)
        self.wkv_b = dense(spec.kv_rank, {"kv_heads": spec.heads, "kv_head_dim": spec.plain_dim + spec.value_dim})

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> Outcome:
        spec = self.spec
        matmul = self.execution.matmul
        assert spec.query_scale
        query_input = self.q_norm(self._unsplit(self.wq_a(x))) if spec.query_rank else x
        query = self.wq_b(query_input) if spec.query_rank else self.query(x)  # [batch, length, heads, head_dim]
        query, rotary_query = jnp.split(query * spec.query_scale, [spec.plain_dim], axis=-1)
        compressed = self._unsplit(self.wkv_a(x))[:, :, None]  # [batch, length, 1, kv_rank + rotary_dim]
        latent, rotary_key = jnp.split(compressed, [spec.kv_rank], axis=-1)
        latent = self.kv_norm(latent)
        if spec.rope:
            rotary_query = rotate(rotary_query, context.positions, spec.rope, context.segment_ids)
            rotary_key = rotate(rotary_key, context.positions, spec.rope, context.segment_ids)

        if cache is None:
            key, value = jnp.split(self.wkv_b(latent[:, :, 0]), [spec.plain_dim], axis=-1)
            key = _join(key, jnp.broadcast_to(rotary_key, rotary_query.shape))
            operands = Operands(self.split_queries(_join(query, rotary_query)), *map(self.split_keys, (key, value)))
            outcome = self.attend(operands, x, query_input, context, None)
            attended = outcome.output
        else:
            # The cache holds the latent alone, so its expansion moves to the queries and to the result.
            to_key, to_value = jnp.split(self.wkv_b.kernel[...], [spec.plain_dim], axis=-1)
            query = matmul.wide("bshc,rhc->bshr", query, to_key).astype(x.dtype)
            operands = Operands(_join(query, rotary_query), _join(latent, rotary_key), latent)
            outcome = self.attend(operands, x, query_input, context, cache)
            attended = matmul.wide("bshr,rhc->bshc", outcome.output, to_value).astype(x.dtype)
        return outcome._replace(output=self.project_out(attended, x))

    def _unsplit(self, latent: jax.Array) -> jax.Array:
        """Keeps the channels of [batch, length, rank] on one device, since every head reads them all."""
        return self.execution.layout.constrain(latent, ("activation_batch", "activation_length", None))


def _join(plain: jax.Array, rotary: jax.Array) -> jax.Array:
    return jnp.concatenate([plain, rotary], axis=-1)
