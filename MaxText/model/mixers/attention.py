"""Softmax self-attention: grouped-query attention (GQA), and multi-head latent attention (MLA)."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.errors import Refusal
from MaxText.kernels.attention.options import AttentionOptions, chunk_segments
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.layers import Dense, Norm, unit_rms
from MaxText.model.pattern import Layer
from MaxText.model.remat import projection_costs
from MaxText.model.rope import rope_spec, rotate
from MaxText.model.spec import HfScores, MixerCost, MixerSpec, ModelSpec, NormSpec, RopeSpec, TensorCost
from MaxText.model.weights import ZEROS, Init, declare
from MaxText.pyconfig.sections import model as section
from MaxText.pyconfig.sections.model import ModelKeys
from MaxText.pyconfig.usage import Condition

# Hugging Face's layer types, and its usual names for the modules.
FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
QKV = ("self_attention/query", "self_attention/key", "self_attention/value")
HF_PARTS = {
    "self_attention/query": "self_attn.q_proj",
    "self_attention/key": "self_attn.k_proj",
    "self_attention/value": "self_attn.v_proj",
    "self_attention/out": "self_attn.o_proj",
    "self_attention/query_norm": "self_attn.q_norm",
    "self_attention/key_norm": "self_attn.k_norm",
}
HF_LATENT_PARTS = {
    "self_attention/wq_a": "self_attn.q_a_proj",
    "self_attention/q_norm": "self_attn.q_a_layernorm",
    "self_attention/wq_b": "self_attn.q_b_proj",
    "self_attention/wkv_a": "self_attn.kv_a_proj_with_mqa",
    "self_attention/kv_norm": "self_attn.kv_a_layernorm",
    "self_attention/wkv_b": "self_attn.kv_b_proj",
}

_LATENT_NORM = NormSpec(1e-6)  # DeepSeek's, whatever the other norms are.
_QUERY_AXES = ("activation_batch", "activation_length", "activation_heads", None)
_KV_AXES = ("activation_kv_batch", "activation_length", "activation_kv_heads", None)


@dataclasses.dataclass(frozen=True)
class TemperatureSpec:
    """Sharpens attention with distance: queries grow by 1 + scale * ln(1 + floor((position + 1) / interval))."""

    scale: float
    interval: int


@dataclasses.dataclass(frozen=True)
class LatentSpec:
    """The sizes of multi-head latent attention. A head has its plain channels first, then the rotary ones."""

    query_rank: int  # 0: queries have no bottleneck.
    kv_rank: int
    rotary_dim: int
    value_dim: int


@dataclasses.dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    """Softmax attention: grouped-query, or with `latent` multi-head latent attention."""

    name = "attention"
    stored_name = "self_attention"
    splits_sequences = True
    plain_norms = ("q_norm", "kv_norm")

    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec | None = None
    # None folds 1/sqrt(head_dim) into the query's initial weights, as MaxText does, instead of scaling at run time.
    query_scale: float | None = None
    fused: bool = False
    bias: bool = False  # On the input projections.
    output_bias: bool = False
    qk_norm: Literal["", "head", "all_heads", "weightless"] = ""
    window: int = 0  # How many tokens a query sees, its own included. 0: all.
    chunked: bool = False  # The window does not slide: a query sees back to the last multiple of it.
    sinks: bool = False
    output_gate: bool = False
    temperature: TemperatureSpec | None = None
    soft_cap: float = 0.0
    dropout_rate: float = 0.0
    latent: LatentSpec | None = None

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def cached_shapes(self) -> tuple[tuple[int, int], ...]:
        if self.latent:  # The value is the key's leading channels.
            return ((1, self.latent.kv_rank + self.latent.rotary_dim),)
        return (self.kv_heads, self.head_dim), (self.kv_heads, self.head_dim)

    @property
    def tensor_parallel_heads(self) -> int:
        return self.kv_heads

    @property
    def hf_layer_type(self) -> str:
        if self.chunked:
            return CHUNKED
        return SLIDING if self.window else FULL

    def module(self, model: ModelSpec, execution: Execution) -> nnx.Module:
        if self.latent:
            return LatentAttention(self, model, execution)
        return Attention(self, model, execution)

    def cost(self, embed: int, length: int) -> MixerCost:
        """Counts only the scores that the causal mask and the window leave."""
        window = min(self.window or length, length)
        mean_keys = window - window**2 / (2 * length)
        if self.chunked:
            chunks, rest = divmod(length, window)
            mean_keys = (chunks * window**2 + rest**2) / (2 * length)
        channels = self.heads * (self.head_dim + self.value_dim)
        out = self.heads * self.value_dim
        gate = out if self.output_gate else 0
        weights = self._qkv_weights(embed) + embed * (out + gate)
        return MixerCost(weights, mixing_flops=6 * mean_keys * channels, activations=3 * channels + 2 * gate)

    def remat_tensors(self, embed: int, length: int) -> dict[str, TensorCost]:
        cost = self.cost(embed, length)
        mixed = self.heads * self.value_dim
        query = self.heads * self.head_dim
        if self.output_gate:  # It is kept with the queries.
            query += mixed
        qkv = query, self.kv_heads * self.head_dim, self.kv_heads * self.value_dim
        return {"context": TensorCost(mixed, cost.mixing_flops / 3)} | projection_costs(cost.weights, embed, qkv, mixed)

    def hf_conversion(self, module: str, channels: int, theirs: HfScores) -> dict[str, Any]:
        conversion = {}
        has_rotary_channels = module in ("query", "key", "query_norm", "key_norm", "wq_b", "wkv_a")
        if has_rotary_channels and self.rope and self.rope.interleaved != theirs.interleaved:
            # RoPE rotates pairs. One side pairs neighbouring channels, and the other those half the rotary part apart.
            pairs = len(self.rope.frequencies)
            first = channels - self.latent.rotary_dim if self.latent else 0
            rotary = slice(first, first + 2 * pairs)
            order = np.arange(channels)
            order[rotary] = order[rotary].reshape((pairs, 2) if theirs.interleaved else (2, pairs)).T.flatten()
            conversion["order"] = order
        if module in ("query", "wq_b"):
            conversion["gain"] = self._query_gain(theirs)
        return conversion

    @classmethod
    def verdicts(cls, layers: Sequence[Self]) -> dict[Condition, object]:
        sliding = [each for each in layers if each.window and not each.chunked]
        return {
            section.SLIDING_LAYER: sliding,
            section.ROTARY_SLIDING_LAYER: any(each.rope for each in sliding),
            section.CHUNK_LAYER: any(each.chunked for each in layers),
            section.QK_NORM: any(each.qk_norm for each in layers),
            section.UNROTATED_LAYER: any(not each.rope for each in layers),
        }

    @classmethod
    def settings(cls, layers: Sequence[Self]) -> dict[str, Any]:
        first = layers[0]
        qk_norm = max(each.qk_norm for each in layers)
        temperature = next((each.temperature for each in layers if each.temperature), None)
        scales = [each.query_scale or 1 for each in layers]
        found = {
            "base_num_query_heads": first.heads,
            "base_num_kv_heads": first.kv_heads,
            "head_dim": first.head_dim,
            "attention_bias": first.bias,
            "attention_output_bias": first.output_bias,
            "use_qk_norm": bool(qk_norm),
            "attention_sink": first.sinks,
            "attention_output_gate": first.output_gate,
            "temperature_tuning": bool(temperature),
            "attn_logits_soft_cap": first.soft_cap,
            "these rotary positions": [_rotation(each.rope) for each in layers],
            "this latent attention": (first.latent, _rounded(*scales)) if first.latent else None,
        }
        if qk_norm:  # Without one, the query weights make up for another scale.
            found |= {"qk_norm_type": qk_norm, "this scale of the scores": _rounded(scales[0])}
        if temperature:
            found |= {
                "temperature_tuning_scale": temperature.scale,
                "temperature_tuning_interval": temperature.interval,
            }
        return found

    def _qkv_weights(self, embed: int) -> int:
        query_width = self.heads * self.head_dim
        latent = self.latent
        if not latent:
            return embed * (query_width + 2 * self.kv_heads * self.head_dim)
        query = latent.query_rank * (embed + query_width) if latent.query_rank else embed * query_width
        compression = embed * (latent.kv_rank + latent.rotary_dim)
        expansion = latent.kv_rank * self.heads * (self.head_dim - latent.rotary_dim + latent.value_dim)
        return query + compression + expansion

    def _query_gain(self, theirs: HfScores) -> Any:
        """Returns the factor on the query weights that gives us their scores: one, or one for each channel."""
        if self.latent:
            is_rotary = np.arange(self.head_dim) >= self.head_dim - self.latent.rotary_dim
            return np.where(is_rotary, theirs.rotary_gain, 1)
        if self.qk_norm:  # It would undo any factor. `settings` notes a different scale.
            return 1.0
        return theirs.query_scale / (self.query_scale or 1)


def _rounded(*values: float) -> list[str]:
    """Numbers are compared to 9 digits, since the two sides reach them by different formulas."""
    return [f"{value:.9g}" for value in values]


def _rotation(rope: RopeSpec | None) -> list[str] | None:
    return _rounded(*rope.frequencies, rope.amplitude, *rope.long_frequencies, rope.short_length) if rope else None


def build(layer: Layer) -> AttentionSpec:
    kind, keys, positions, _, head_scale = layer
    heads = keys.base_num_query_heads * head_scale
    kv_heads = keys.base_num_kv_heads * head_scale
    head_dim = keys.head_dim
    latent = None
    if keys.attention_type == "mla":
        if keys.use_qk_norm or keys.fused_qkv:
            raise Refusal(
                "attention_type=mla has its own projections and norms. Set use_qk_norm and fused_qkv to false."
            )
        latent = LatentSpec(keys.q_lora_rank, keys.kv_lora_rank, keys.qk_rope_head_dim, keys.v_head_dim)
        head_dim = keys.qk_nope_head_dim + keys.qk_rope_head_dim
        kv_heads = heads
    if keys.fused_qkv and kv_heads != heads:
        raise Refusal(
            f"fused_qkv stores equally many query and kv heads, but there are {heads} and {kv_heads}. "
            "Set fused_qkv=false."
        )
    if keys.fold_query_scale and must_scale_queries(keys):
        raise Refusal(
            "QK norm, MLA and query_pre_attn_scalar scale their queries at run time. Set fold_query_scale=auto."
        )

    query_scale = (keys.query_pre_attn_scalar or head_dim) ** -0.5
    rope = None
    if positions.use_rope and kind.rotary:
        rope = rope_spec(positions, latent.rotary_dim if latent else head_dim, kind.reach == "local_sliding")
    if rope and latent:  # DeepSeek applies YaRN's correction to the whole head.
        query_scale *= rope.amplitude**2
        rope = dataclasses.replace(rope, amplitude=1.0)
    temperature = None
    if keys.temperature_tuning and not rope:
        temperature = TemperatureSpec(keys.temperature_tuning_scale, keys.temperature_tuning_interval)
    windows = {"global": 0, "local_sliding": keys.sliding_window_size, "chunk": keys.chunk_attn_window_size}
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=rope,
        query_scale=None if keys.fold_query_scale else query_scale,
        fused=keys.fused_qkv,
        bias=bool(keys.attention_bias),
        output_bias=bool(keys.attention_output_bias),
        qk_norm=_qk_norm(keys, is_rotary=rope is not None),
        window=windows[kind.reach],
        chunked=kind.reach == "chunk",
        sinks=keys.attention_sink,
        output_gate=bool(keys.attention_output_gate),
        temperature=temperature,
        soft_cap=keys.attn_logits_soft_cap,
        dropout_rate=keys.attention_dropout_rate,
        latent=latent,
    )


def must_scale_queries(keys: ModelKeys) -> bool:
    """Whether the scale of the scores cannot be kept in the query weights."""
    return bool(keys.use_qk_norm or keys.attention_type == "mla" or keys.query_pre_attn_scalar)


def _qk_norm(keys: ModelKeys, is_rotary: bool) -> Literal["", "head", "all_heads", "weightless"]:
    assert keys.qk_norm_type != "auto"
    if not keys.use_qk_norm or (keys.qk_norm_type == "weightless" and not is_rotary):
        return ""
    return keys.qk_norm_type


MIXERS = {"attention": build}


class _Softmax(nnx.Module):
    """What every kind of softmax attention does once it has its queries, keys and values."""

    def __init__(self, spec: AttentionSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec = spec
        self.execution = execution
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


class Attention(_Softmax):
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

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        spec = self.spec
        if spec.fused:
            query, key, value = jnp.unstack(self.qkv_proj(x), axis=2)
        else:
            query = self.query(x)  # [batch, length, heads, head_dim]
            key = self.key(x)  # [batch, length, kv_heads, head_dim]
            value = self.value(x)
        query, key, value = _shard_heads(self.execution, query, key, value)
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


class LatentAttention(_Softmax):
    """DeepSeek's MLA, whose keys and values are expanded from one small vector per token, the latent.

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
            query, key, value = _shard_heads(execution, _join(query, rotary_query), key, value)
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


def _named(query: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    return checkpoint_name(query, "query_proj"), checkpoint_name(key, "key_proj")


def _shard_heads(
    execution: Execution, query: jax.Array, key: jax.Array, value: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits [batch, length, heads, channels] over the mesh. The length keeps its mesh axes; the heads get the rest."""
    constrain = execution.layout.constrain
    return constrain(query, _QUERY_AXES), constrain(key, _KV_AXES), constrain(value, _KV_AXES)
