"""What every kind of softmax attention does once it has its queries, keys and values."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.errors import Refusal
from MaxText.kernels.attention import indexing, scores
from MaxText.kernels.attention.fused import Operands
from MaxText.kernels.attention.options import AttentionOptions, Span, chunk_segments
from MaxText.model.execution import INDEXER_LOSS, MAX_LOGITS, Aux, Context, Execution, LayerCache, Outcome
from MaxText.model.layers import Dense
from MaxText.model.mixers.attention import indexer
from MaxText.model.mixers.attention.indexer import Indexer, IndexerSpec
from MaxText.model.pattern import Layer
from MaxText.model.remat import projection_costs
from MaxText.model.spec import HfScores, MixerCost, MixerSpec, ModelSpec, RopeSpec, TensorCost
from MaxText.model.weights import ZEROS, Init, declare
from MaxText.pyconfig.sections import model as section
from MaxText.pyconfig.sections.model import ModelKeys
from MaxText.pyconfig.usage import Condition

# Hugging Face's layer types.
FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"

_QUERY_AXES = ("activation_batch", "activation_length", "activation_heads", None)
_KV_AXES = ("activation_kv_batch", "activation_length", "activation_kv_heads", None)


@dataclasses.dataclass(frozen=True)
class TemperatureSpec:
    """Sharpens attention with distance: queries grow by 1 + scale * ln(1 + floor((position + offset) / interval))."""

    scale: float
    interval: int
    offset: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    """Softmax attention. A subclass says how the queries, keys and values are made."""

    name = "attention"
    stored_name = "self_attention"
    splits_sequences = True
    plain_norms = ("q_norm", "kv_norm", "index_key_norm")

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    rope: RopeSpec | None = None
    # None folds 1/sqrt(head_dim) into the query's initial weights, as MaxText does, instead of scaling at run time.
    query_scale: float | None = None
    bias: bool = False  # On the input projections.
    output_bias: bool = False
    window: int = 0  # How many tokens a query sees, its own included. 0: all.
    chunked: bool = False  # The window does not slide: a query sees back to the last multiple of it.
    sinks: bool = False
    output_gate: bool = False
    temperature: TemperatureSpec | None = None
    soft_cap: float = 0.0
    dropout_rate: float = 0.0
    indexer: IndexerSpec | None = None  # Makes it sparse.

    @abc.abstractmethod
    def qkv_weights(self, embed: int) -> int:
        """Counts the entries of the matrices that make the queries, keys and values."""

    @property
    def own_indexer(self) -> IndexerSpec | None:
        return None if self.indexer and self.indexer.borrowed else self.indexer

    @property
    def index_dim(self) -> int:
        return self.own_indexer.head_dim if self.own_indexer else 0

    @property
    def lends(self) -> bool:
        return bool(self.own_indexer and self.own_indexer.lent)

    @property
    def borrowed_parts(self) -> tuple[str, ...]:
        return tuple(indexer.HF_PARTS) if self.indexer and self.indexer.borrowed else ()

    @property
    def query_heads(self) -> int:
        return self.heads

    @property
    def tensor_parallel_heads(self) -> int:
        return self.kv_heads

    @property
    def hf_layer_type(self) -> str:
        if self.chunked:
            return CHUNKED
        return SLIDING if self.window else FULL

    def places_in(self, larger: Self) -> dict[str | None, Sequence[int]] | None:
        """A query head keeps its KV head. Where the groups get smaller, a KV head is copied for each of its parts."""
        sizes: dict[str, Any] = {"heads": larger.heads, "kv_heads": larger.kv_heads}
        if larger != dataclasses.replace(self, dropout_rate=larger.dropout_rate, **sizes):
            return None
        group, new_group = self.heads // self.kv_heads, larger.heads // larger.kv_heads
        copies = -(-group // new_group)
        if self.kv_heads * copies > larger.kv_heads:
            return None
        keys = [-1] * larger.kv_heads
        queries = [-1] * larger.heads
        for head in range(self.kv_heads):
            keys[head * copies : (head + 1) * copies] = [head] * copies
            start = head * copies * new_group
            queries[start : start + group] = range(head * group, (head + 1) * group)
        return {"kv_heads": keys, "q_heads": queries, "heads": queries, None: queries}

    def alone(self) -> Self:
        if not self.indexer:
            return self
        return dataclasses.replace(self, indexer=dataclasses.replace(self.indexer, lent=False, borrowed=False))

    def cost(self, embed: int, length: int) -> MixerCost:
        """Counts only the scores that the causal mask, the window and the indexer leave."""
        seen = self._mean_keys(length, length)
        read = self._mean_keys(length, self.indexer.top_k) if self.indexer and not self.indexer.warms_up else seen
        channels = self.heads * (self.head_dim + self.value_dim)
        out = self.heads * self.value_dim
        gate = out if self.output_gate else 0
        weights = self.qkv_weights(embed) + embed * (out + gate)
        flops = 6 * read * channels
        if own := self.own_indexer:
            weights += own.weights(embed)
            flops += own.flops(seen, read)
        return MixerCost(weights, mixing_flops=flops, activations=3 * channels + 2 * gate)

    def remat_tensors(self, embed: int, length: int) -> dict[str, TensorCost]:
        cost = self.cost(embed, length)
        mixed = self.heads * self.value_dim
        query = self.heads * self.head_dim
        if self.output_gate:  # It is kept with the queries.
            query += mixed
        qkv = query, self.kv_heads * self.head_dim, self.kv_heads * self.value_dim
        return {"context": TensorCost(mixed, cost.mixing_flops / 3)} | projection_costs(cost.weights, embed, qkv, mixed)

    def rotary_order(self, channels: int, first: int, theirs: HfScores) -> dict[str, Any]:
        """Returns the `order` of a module whose rotary channels start at `first`, if the two sides pair others.

        One side pairs neighbouring channels, and the other those half the rotary part apart.
        """
        if not self.rope or self.rope.interleaved == theirs.interleaved:
            return {}
        pairs = len(self.rope.frequencies)
        rotary = slice(first, first + 2 * pairs)
        order = np.arange(channels)
        order[rotary] = order[rotary].reshape((pairs, 2) if theirs.interleaved else (2, pairs)).T.flatten()
        return {"order": order}

    @classmethod
    def verdicts(cls, layers: Sequence[Self]) -> dict[Condition, object]:
        sliding = [each for each in layers if each.window and not each.chunked]
        return {
            section.GLOBAL_LAYER: any(not each.window for each in layers),
            section.SLIDING_LAYER: sliding,
            section.ROTARY_SLIDING_LAYER: any(each.rope for each in sliding),
            section.CHUNK_LAYER: any(each.chunked for each in layers),
            section.QK_NORM: False,
            section.UNROTATED_LAYER: any(each.temperature or not each.rope for each in layers),
        }

    @classmethod
    def settings(cls, layers: Sequence[Self]) -> dict[str, Any]:
        first = layers[0]
        temperature = next((each.temperature for each in layers if each.temperature), None)
        found = {
            "base_num_query_heads": first.heads,
            "base_num_kv_heads": first.kv_heads,
            "head_dim": first.head_dim,
            "attention_bias": first.bias,
            "attention_output_bias": first.output_bias,
            "use_qk_norm": False,
            "attention_sink": first.sinks,
            "attention_output_gate": first.output_gate,
            "temperature_tuning": bool(temperature),
            "attn_logits_soft_cap": first.soft_cap,
            "these rotary positions": [_rotation(each.rope) for each in layers],
            "this latent attention": None,
        }
        if temperature:
            found |= {
                "temperature_tuning_scale": temperature.scale,
                "temperature_tuning_interval": temperature.interval,
                "temperature_tuning_layers": "unrotated" if temperature.offset else "all",
            }
        return found | indexer.settings([each.indexer for each in layers if each.indexer])

    def _mean_keys(self, length: int, most: int) -> float:
        """Returns how many keys a query reads on average, if it reads at most so many."""
        window = min(self.window or length, length)
        most = min(most, window)
        if not self.chunked:
            return most - most**2 / (2 * length)
        chunks, rest = divmod(length, window)
        in_rest = min(most, rest)
        return (chunks * most * (2 * window - most) + in_rest * (2 * rest - in_rest)) / (2 * length)


def rounded(*values: float) -> list[str]:
    """Numbers are compared to 9 digits, since the two sides reach them by different formulas."""
    return [f"{value:.9g}" for value in values]


def _rotation(rope: RopeSpec | None) -> list[str] | None:
    return rounded(*rope.frequencies, rope.amplitude, *rope.long_frequencies, rope.short_length) if rope else None


def must_scale_queries(keys: ModelKeys) -> bool:
    """Whether the scale of the scores cannot be kept in the query weights."""
    return bool(keys.use_qk_norm or keys.attention_type == "mla" or keys.query_pre_attn_scalar or keys.clip_qkv)


def shared_fields(layer: Layer, rope: RopeSpec | None, query_rank: int, borrows: bool) -> dict[str, Any]:
    """Returns the fields of `AttentionSpec` that follow from the keys in the same way for every subclass."""
    keys = layer.keys
    if keys.fold_query_scale and must_scale_queries(keys):
        raise Refusal(
            "QK norm, MLA, clip_qkv and query_pre_attn_scalar scale their queries at run time. "
            "Set fold_query_scale=auto."
        )
    temperature = None
    is_everywhere = keys.temperature_tuning_layers == "all"
    if keys.temperature_tuning and (is_everywhere or not rope):
        offset = 0 if is_everywhere else 1
        temperature = TemperatureSpec(keys.temperature_tuning_scale, keys.temperature_tuning_interval, offset)
    windows = {"global": 0, "local_sliding": keys.sliding_window_size, "chunk": keys.chunk_attn_window_size}
    return {
        "heads": keys.base_num_query_heads * layer.head_scale,
        "rope": rope,
        "bias": bool(keys.attention_bias),
        "output_bias": bool(keys.attention_output_bias),
        "window": windows[layer.kind.reach],
        "chunked": layer.kind.reach == "chunk",
        "sinks": keys.attention_sink,
        "output_gate": bool(keys.attention_output_gate),
        "temperature": temperature,
        "soft_cap": keys.attn_logits_soft_cap,
        "dropout_rate": keys.attention_dropout_rate,
        "indexer": indexer.build(keys, rope, query_rank, borrows) if keys.use_indexer else None,
    }


class Softmax(nnx.Module):
    """Attends through the kernel or the cache, and projects the result. A subclass makes the operands."""

    def __init__(self, spec: AttentionSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec = spec
        self.execution = execution
        self.options = AttentionOptions(
            execution.matmul,
            window=spec.window,
            chunked=spec.chunked,
            soft_cap=spec.soft_cap,
            dropout_rate=spec.dropout_rate,
            float32_operands=execution.precision.float32_qk_product,
            float32_scores=execution.precision.float32_logits,
        )
        embed = {"embed": model.embed}
        if spec.sinks:
            self.sinks = declare((spec.heads,), (None,), ZEROS, "vector")
        if spec.own_indexer:
            self.indexer = Indexer(spec.own_indexer, model, execution)
        if spec.output_gate:
            gate_heads = {"q_heads": spec.heads, "kv": spec.value_dim}
            gate_init = model.init(Init("normal", model.embed**-0.5))
            self.output_gate = Dense(embed, gate_heads, gate_init, execution.matmul, spec.bias)
        out_init = model.init(Init("normal", (spec.heads * spec.value_dim) ** -0.5), ends_branch=True)
        self.out = Dense(
            {"heads": spec.heads, "kv": spec.value_dim}, embed, out_init, execution.matmul, spec.output_bias
        )

    def attend(
        self,
        operands: Operands,
        x: jax.Array,
        query_input: jax.Array,
        context: Context,
        cache: LayerCache | None,
        names_query_and_key: bool = True,
    ) -> Outcome:
        """Gives softmax(query . key) . value as [batch, length, heads, channels].

        `x` is the mixer's input, and `query_input` what the queries were projected from. An indexer reads both.
        """
        spec = self.spec
        execution = self.execution
        options = self.options
        query, key, value = operands
        if spec.temperature:
            steps = (context.positions + spec.temperature.offset) // spec.temperature.interval
            factor = 1 + spec.temperature.scale * jnp.log1p(steps.astype(jnp.float32))
            query = (query * factor[..., None, None]).astype(query.dtype)
        if names_query_and_key:
            query, key = named(query, key)
        value = checkpoint_name(value, "value_proj")
        sinks = self.sinks[...].astype(jnp.float32) if spec.sinks else None
        index = self.indexer(x, query_input, context) if spec.own_indexer else None

        if cache is not None:
            span = Span()
            if index:
                held, span, cache = cache.index_keys(index.key, context.positions, options)
                index = index._replace(key=held)
            packed, lent = self._choose(index, span, context)
            output, cache = cache.attend(query, key, value, context.positions, options, sinks, packed)
            return Outcome(output, cache, {}, lent)

        segments = chunk_segments(context.segment_ids if execution.packed else None, context.positions, options)
        span = Span.of_rows(segments, spec.window)
        packed, lent = self._choose(index, span, context)
        chosen = None if packed is None else scores.unpack(packed, key.shape[1])
        output = execution.attention(query, key, value, segments, options, context.dropout_key, sinks, chosen)
        is_token = jnp.ones(x.shape[:2], bool) if context.segment_ids is None else context.segment_ids != 0
        aux: Aux = {}
        if execution.record_logits:
            largest = scores.largest(query, key, span, packed, options, execution.layout)
            aux[MAX_LOGITS] = largest.max((0, 1), where=is_token[..., None], initial=0)
        if index and spec.indexer and spec.indexer.trains and execution.training:
            target = indexing.Target(query, key, sinks, packed, is_token)
            divergence = functools.partial(
                indexing.divergence, target=target, span=span, options=options, layout=execution.layout
            )
            aux[INDEXER_LOSS] = self.indexer.loss(divergence, x, query_input, context)
        return Outcome(output, None, aux, lent)

    def project_out(self, attended: jax.Array, x: jax.Array) -> jax.Array:
        """Maps [batch, length, heads, channels] to the mixer's output. `x` is its input."""
        if self.spec.output_gate:
            gate = self.execution.layout.constrain(self.output_gate(x), _QUERY_AXES)
            attended *= jax.nn.sigmoid(checkpoint_name(gate, "query_proj"))
        return checkpoint_name(self.out(attended), "out_proj")

    def split_queries(self, x: jax.Array) -> jax.Array:
        """Splits [batch, length, heads, channels] over the mesh. The length keeps its axes; the heads get the rest."""
        return self.execution.layout.constrain(x, _QUERY_AXES)

    def split_keys(self, x: jax.Array) -> jax.Array:
        """The same for keys or values."""
        return self.execution.layout.constrain(x, _KV_AXES)

    def _choose(
        self, index: indexing.Index | None, span: Span, context: Context
    ) -> tuple[jax.Array | None, dict[str, Any]]:
        """Returns the keys that each query reads, as bits, or None for all; and that choice, if later layers use it."""
        sparse = self.spec.indexer
        name = f"chosen_keys/{self.spec.hf_layer_type}"
        if not sparse or (sparse.warms_up and self.execution.training):
            return None, {}
        if index is None:
            return context.shared.get(name), {}
        keys = index.key.shape[1]
        if min(self.spec.window or keys, keys) <= sparse.top_k:
            return None, {}
        packed = indexing.choose(index, span, sparse.top_k, self.options, self.execution.layout)
        return packed, {name: packed} if sparse.lent else {}


def named(query: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    return checkpoint_name(query, "query_proj"), checkpoint_name(key, "key_proj")
