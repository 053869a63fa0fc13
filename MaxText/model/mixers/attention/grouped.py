"""Grouped-query attention (GQA), of which multi-head and multi-query attention are the two ends."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.errors import Refusal
from MaxText.kernels.attention.fused import Operands
from MaxText.model.execution import Context, Execution, LayerCache, Outcome
from MaxText.model.layers import Dense, Norm, unit_rms
from MaxText.model.mixers.attention.softmax import AttentionSpec, Softmax, rounded, shared_fields
from MaxText.model.pattern import Layer
from MaxText.model.rope import rope_spec, rotate
from MaxText.model.spec import HfScores, ModelSpec
from MaxText.model.weights import Init
from MaxText.pyconfig.sections import model as section
from MaxText.pyconfig.sections.model import ModelKeys
from MaxText.pyconfig.usage import Condition

QKV = ("self_attention/query", "self_attention/key", "self_attention/value")
HF_PARTS = {
    "self_attention/query": "self_attn.q_proj",
    "self_attention/key": "self_attn.k_proj",
    "self_attention/value": "self_attn.v_proj",
    "self_attention/out": "self_attn.o_proj",
    "self_attention/query_norm": "self_attn.q_norm",
    "self_attention/key_norm": "self_attn.k_norm",
}

QkNorm = Literal["", "head", "all_heads", "weightless"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedSpec(AttentionSpec):
    """Each key and value head serves an equal group of the query heads."""

    fused: bool = False
    qk_norm: QkNorm = ""
    value_norm: bool = False  # Without a scale.
    limit: float = 0.0  # When positive, queries, keys and values are clamped to it, after their norms.
    key_is_value: bool = False  # One projection gives both, before the key's norm and rotation.
    lends_kv: bool = False  # Later layers of the same reach may use its keys and values.
    borrows_kv: bool = False  # It makes only queries, and uses the last keys and values that were lent.

    @property
    def cached_shapes(self) -> tuple[tuple[int, int], ...]:
        return (self.kv_heads, self.head_dim), (self.kv_heads, self.head_dim)

    @property
    def lends(self) -> bool:
        return self.lends_kv or super().lends

    @property
    def borrowed_parts(self) -> tuple[str, ...]:
        return (*QKV[1:], "self_attention/key_norm") if self.borrows_kv else super().borrowed_parts

    def alone(self) -> Self:
        return dataclasses.replace(super().alone(), lends_kv=False, borrows_kv=False)

    def places_in(self, larger: Self) -> dict[str | None, Sequence[int]] | None:
        if self.qk_norm == "all_heads" and (larger.heads, larger.kv_heads) != (self.heads, self.kv_heads):
            return None
        return super().places_in(larger)

    def module(self, model: ModelSpec, execution: Execution) -> nnx.Module:
        return GroupedAttention(self, model, execution)

    def qkv_weights(self, embed: int) -> int:
        projections = 0 if self.borrows_kv else 2 - self.key_is_value
        return embed * self.head_dim * (self.heads + projections * self.kv_heads)

    def clip_factors(self, shrink: jax.Array) -> dict[str, jax.Array]:
        """A key that also serves other heads, other layers or as a value stays as it is, and the query takes all."""
        if self.qk_norm:
            return {}
        by_head = shrink[:, None]
        has_own_key = self.kv_heads == self.heads and not (self.key_is_value or self.lends_kv or self.borrows_kv)
        if self.fused:
            by_module = {"qkv_proj": jnp.stack([jnp.sqrt(by_head), jnp.sqrt(by_head), jnp.ones_like(by_head)])}
        elif has_own_key:
            by_module = dict.fromkeys(("query", "key"), jnp.sqrt(by_head))
        else:
            by_module = {"query": by_head}
        factors = {f"{module}/kernel": factor[None] for module, factor in by_module.items()}
        if self.bias:
            factors |= {f"{module}/bias": factor for module, factor in by_module.items()}
        return factors

    def hf_conversion(self, module: str, channels: int, theirs: HfScores) -> dict[str, Any]:
        if module not in ("query", "key", "query_norm", "key_norm"):
            return {}
        conversion = self.rotary_order(channels, 0, theirs)
        if module == "query" and not self._has_fixed_scale:
            conversion["gain"] = theirs.query_scale / (self.query_scale or 1)
        return conversion

    @classmethod
    def verdicts(cls, layers: Sequence[Self]) -> dict[Condition, object]:
        return super().verdicts(layers) | {section.QK_NORM: any(each.qk_norm for each in layers)}

    @classmethod
    def settings(cls, layers: Sequence[Self]) -> dict[str, Any]:
        local = next((each for each in layers if each.window), layers[0])
        whole = next((each for each in layers if not each.window), layers[0])
        qk_norm = max(each.qk_norm for each in layers)
        found = super().settings(layers) | {
            "base_num_kv_heads": local.kv_heads,
            "head_dim": local.head_dim,
            "global_num_kv_heads": 0 if whole.kv_heads == local.kv_heads else whole.kv_heads,
            "global_head_dim": 0 if whole.head_dim == local.head_dim else whole.head_dim,
            "use_qk_norm": bool(qk_norm),
            "use_value_norm": local.value_norm,
            "clip_qkv": local.limit,
            "share_kv_projections": whole.key_is_value,
            "num_kv_shared_layers": sum(each.borrows_kv for each in layers),
        }
        if qk_norm:
            found["qk_norm_type"] = qk_norm
        if any(each._has_fixed_scale for each in layers):
            found["this scale of the scores"] = rounded(local.query_scale or 1, whole.query_scale or 1)
        return found

    @property
    def _has_fixed_scale(self) -> bool:
        """Otherwise the query weights can make up for another scale of the scores."""
        return bool(self.qk_norm or self.limit)


def build(layer: Layer, borrows: bool) -> GroupedSpec:
    keys = layer.keys
    is_global = layer.kind.reach == "global"
    kv_heads = keys.global_num_kv_heads if is_global and keys.global_num_kv_heads else keys.base_num_kv_heads
    head_dim = keys.global_head_dim if is_global and keys.global_head_dim else keys.head_dim
    key_is_value = is_global and keys.share_kv_projections
    if keys.base_num_query_heads % kv_heads:  # Only now, since loaded weights may have implied one of the two.
        key = "base_num_kv_heads" if kv_heads == keys.base_num_kv_heads else "global_num_kv_heads"
        raise Refusal(
            f"{key}={kv_heads} does not divide base_num_query_heads={keys.base_num_query_heads}. Set it to a divisor."
        )
    if keys.fused_qkv and kv_heads != keys.base_num_query_heads:
        raise Refusal(
            "fused_qkv stores equally many query and kv heads, but there are "
            f"{keys.base_num_query_heads * layer.head_scale} and {kv_heads * layer.head_scale}. Set fused_qkv=false."
        )
    if keys.fused_qkv and (key_is_value or keys.num_kv_shared_layers):
        raise Refusal("fused_qkv stores three projections, but layers that share keys have fewer. Set fused_qkv=false.")

    rope = None
    if layer.positions.use_rope and layer.kind.rotary:
        rope = rope_spec(layer.positions, head_dim, layer.kind.reach == "local_sliding")
    if rope and key_is_value:  # An import that paired other channels would reorder the values too.
        rope = dataclasses.replace(rope, interleaved=False)
    return GroupedSpec(
        **shared_fields(layer, rope, 0, borrows),
        kv_heads=kv_heads * layer.head_scale,
        head_dim=head_dim,
        value_dim=head_dim,
        query_scale=None if keys.fold_query_scale else (keys.query_pre_attn_scalar or head_dim) ** -0.5,
        fused=keys.fused_qkv,
        qk_norm=_qk_norm(keys, is_rotary=rope is not None),
        value_norm=bool(keys.use_value_norm),
        limit=keys.clip_qkv,
        key_is_value=key_is_value,
        lends_kv=bool(keys.num_kv_shared_layers) and not borrows,
        borrows_kv=bool(keys.num_kv_shared_layers) and borrows,
    )


def _qk_norm(keys: ModelKeys, is_rotary: bool) -> QkNorm:
    assert keys.qk_norm_type != "auto"
    if not keys.use_qk_norm or (keys.qk_norm_type == "weightless" and not is_rotary):
        return ""
    return keys.qk_norm_type


class GroupedAttention(Softmax):
    spec: GroupedSpec

    def __init__(self, spec: GroupedSpec, model: ModelSpec, execution: Execution) -> None:
        super().__init__(spec, model, execution)
        self.epsilon = model.norm.epsilon
        matmul = execution.matmul
        embed = {"embed": model.embed}
        init = model.init(Init("normal", model.embed**-0.5))
        std = cast(float, init.scale)
        query_std = std * spec.head_dim**-0.5 if spec.query_scale is None else std
        kv_heads = {"kv_heads": spec.kv_heads, "kv_head_dim": spec.head_dim}
        if spec.fused:
            outputs = {"qkv": 3, "heads": spec.heads, "kv": spec.head_dim}
            self.qkv_proj = Dense(embed, outputs, Init("normal", (query_std, std, std)), matmul, spec.bias, fused=True)
        else:
            query_heads = {"q_heads": spec.heads, "kv": spec.head_dim}
            self.query = Dense(embed, query_heads, Init("normal", query_std), matmul, spec.bias)
        if not (spec.fused or spec.borrows_kv):
            self.key = Dense(embed, kv_heads, init, matmul, spec.bias)
        if not (spec.fused or spec.borrows_kv or spec.key_is_value):
            self.value = Dense(embed, kv_heads, init, matmul, spec.bias)
        if spec.qk_norm in ("head", "all_heads"):
            is_joint = spec.qk_norm == "all_heads"
            self.query_norm = Norm(spec.head_dim, model.norm, spec.heads if is_joint else 0)
            if not spec.borrows_kv:
                self.key_norm = Norm(spec.head_dim, model.norm, spec.kv_heads if is_joint else 0)

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> Outcome:
        spec = self.spec
        shared_name = f"keys_and_values/{spec.hf_layer_type}"
        if spec.borrows_kv:
            query = self.query(x)
            key, value = context.shared[shared_name]
        else:
            query, key, value = self._project(x)
            key = self._positioned(self.split_keys(key), "key", context)
            value = self.split_keys(value)
            if spec.value_norm:
                value = unit_rms(value, self.epsilon).astype(value.dtype)
            value = self._clamped(value)
        query = self._positioned(self.split_queries(query), "query", context)
        if spec.query_scale is not None:
            query *= spec.query_scale

        operands = Operands(query, key, value)
        attended, cache, aux, lent = self.attend(operands, x, x, context, cache, names_query_and_key=not spec.qk_norm)
        if spec.lends_kv:
            lent = lent | {shared_name: (key, value)}
        return Outcome(self.project_out(attended, x), cache, aux, lent)

    def _project(self, x: jax.Array) -> Operands:
        """Returns the queries [batch, length, heads, head_dim], and the keys and values, which have `kv_heads`."""
        if self.spec.fused:
            return Operands(*jnp.unstack(self.qkv_proj(x), axis=2))
        query = self.query(x)
        key = self.key(x)
        return Operands(query, key, key if self.spec.key_is_value else self.value(x))

    def _positioned(self, heads: jax.Array, kind: str, context: Context) -> jax.Array:
        """Returns the queries or the keys after their norm and their rotation."""
        spec = self.spec
        if spec.qk_norm:  # A norm's backward pass reads its input, so keeping its output would spare no matmul.
            heads = checkpoint_name(heads, f"{kind}_proj")
        if spec.qk_norm in ("head", "all_heads"):
            heads = getattr(self, f"{kind}_norm")(heads)
        heads = self._clamped(heads)
        if spec.rope:
            heads = rotate(heads, context.positions, spec.rope, context.segment_ids)
        if spec.qk_norm == "weightless":
            heads = unit_rms(heads, self.epsilon).astype(heads.dtype)
        return heads

    def _clamped(self, heads: jax.Array) -> jax.Array:
        return jnp.clip(heads, -self.spec.limit, self.spec.limit) if self.spec.limit else heads
