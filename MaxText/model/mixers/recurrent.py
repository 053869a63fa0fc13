"""What the recurrent mixers share: convolved queries, keys and values, and the scan of `kernels/recurrence`."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels import recurrence
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.layers import Dense
from MaxText.model.mixers import convolution
from MaxText.model.mixers.convolution import Filter
from MaxText.model.remat import projection_costs
from MaxText.model.spec import MixerCost, MixerSpec, ModelSpec, StateArray, TensorCost
from MaxText.model.weights import ZEROS, Init, declare
from MaxText.parallel.layout import partition

LINEAR = "linear_attention"  # Hugging Face's layer type for all of them.
HEAD_AXES = ("activation_batch", "activation_length", "activation_heads", None)
_QKV = ("query", "key", "value")
_UNIT_LENGTH_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class RecurrentSpec(MixerSpec):
    """Linear attention, with a state [key_dim, value_dim] for each value head."""

    hf_layer_type = LINEAR
    plain_norms = ("output_norm",)
    corrects: ClassVar[bool]  # It follows the delta rule, whose queries and keys have unit length.

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: int  # How many tokens it spans.
    chunk: int  # How many tokens the kernel takes at a time.

    @abc.abstractmethod
    def gate_weights(self, embed: int) -> int:
        """Counts the entries of its matrices, but for those of the queries, the keys, the values and the output."""

    @property
    def convolved_channels(self) -> int:
        """The channels of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state(self) -> tuple[StateArray, ...]:
        last_inputs = StateArray((self.convolution, self.convolved_channels), (None, None))
        memory = StateArray((self.value_heads, self.key_dim, self.value_dim), ("cache_heads", None, None), float32=True)
        return last_inputs, memory

    @property
    def tensor_parallel_heads(self) -> int:
        return self.key_heads

    def cost(self, embed: int, length: int) -> MixerCost:
        """Counts the recurrence's two or three matmuls with the state, whatever the chunks add to that."""
        values = self.value_heads * self.value_dim
        weights = embed * (self.convolved_channels + values) + self.gate_weights(embed)
        matmuls = 3 if self.corrects else 2
        flops = 6 * (matmuls * values * self.key_dim + self.convolution * self.convolved_channels)
        return MixerCost(weights, flops, activations=3 * self.convolved_channels + 3 * values + 2 * self._kept_by_scan)

    def remat_tensors(self, embed: int, length: int) -> dict[str, TensorCost]:
        """The output gate is kept with the queries."""
        cost = self.cost(embed, length)
        key = self.key_heads * self.key_dim
        value = self.value_heads * self.value_dim
        projections = projection_costs(cost.weights, embed, (key + value, key, value), value)
        return {"context": TensorCost(self._kept_by_scan, cost.mixing_flops / 3)} | projections

    @property
    def _kept_by_scan(self) -> int:
        """Counts a token's share of the outputs and the states, and of the delta rule's solved systems."""
        of_head = self.value_dim + self.value_dim * self.key_dim // self.chunk
        if self.corrects:
            of_head += self.value_dim + self.key_dim + 5 * self.chunk  # Two of the three squares are float32.
        return self.value_heads * of_head


class Gates(NamedTuple):
    """Float32 [batch, length, value heads], as `kernels/recurrence` takes the first two."""

    log_decay: jax.Array
    strength: jax.Array
    skip: jax.Array | None = None  # How much of its own convolved value a token adds to its output.


def declare_rates(heads: int) -> jax.Array:
    """Returns the logarithm of each head's rate of decay. With `declare_steps`, memories span 1 to 1,000 tokens."""
    return declare((heads,), (None,), Init("constant", tuple(np.log(np.linspace(1, 16, heads)).tolist())), "vector")


def declare_steps(*shape: int) -> jax.Array:
    """Returns the bias before the softplus that multiplies that rate. It varies along its last axis."""
    steps = np.log(np.expm1(np.geomspace(1e-3, 0.1, shape[-1])))
    return declare(shape, (None,) * len(shape), Init("constant", tuple(steps.tolist())), "vector")


class Recurrent(nnx.Module):
    """Declares the projections and the convolutions, and runs them and the scan. A subclass adds the gates."""

    def __init__(
        self, spec: RecurrentSpec, model: ModelSpec, execution: Execution, bias: bool = False, conv_bias: bool = False
    ) -> None:
        self.spec = spec
        self.execution = execution
        self.has_conv_bias = conv_bias
        key_heads = {"heads": spec.key_heads, "kv": spec.key_dim}
        value_heads = {"heads": spec.value_heads, "kv": spec.value_dim}
        for name, heads in zip(_QKV, (key_heads, key_heads, value_heads), strict=True):
            setattr(self, name, self.projection(model, heads, bias))
            setattr(self, f"{name}_conv", convolution.declare_taps(spec.convolution, heads))
            if conv_bias:
                setattr(self, f"{name}_conv_bias", declare(tuple(heads.values()), tuple(heads), ZEROS, "vector"))
        out_init = model.init(Init("normal", (spec.value_heads * spec.value_dim) ** -0.5), ends_branch=True)
        self.out = Dense(value_heads, {"embed": model.embed}, out_init, execution.matmul, bias)

    def projection(self, model: ModelSpec, outputs: dict[str, int], bias: bool = False) -> Dense:
        """Returns a map from the mixer's input."""
        init = model.init(Init("normal", model.embed**-0.5))
        return Dense({"embed": model.embed}, outputs, init, self.execution.matmul, bias)

    def named(self, x: jax.Array, name: str) -> jax.Array:
        """Shards [batch, length, heads, channels], and names it for the remat policy."""
        return checkpoint_name(self.execution.layout.constrain(x, HEAD_AXES), name)

    def mix(
        self, x: jax.Array, gates: Gates, context: Context, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        """Maps the mixer's input to [batch, length, value heads, value_dim]."""
        qkv = [self.named(getattr(self, name)(x), f"{name}_proj") for name in _QKV]
        filters = [self._filter(name) for name in _QKV]
        carried = () if cache is None else cache.carried()
        if cache is not None and carried:
            y, inputs, state = self._next_token(qkv, filters, gates, *carried)
            cache = cache.carrying(inputs, state)
        else:
            segments = convolution.segments_of(context, x)
            y, state = self._on_the_mesh(qkv, filters, gates, segments)
            if cache is not None:
                inputs = convolution.last_inputs(_side_by_side(qkv), segments, self.spec.convolution)
                cache = cache.carrying(inputs, state)
        return self.execution.layout.constrain(y, HEAD_AXES), cache

    def _filter(self, name: str) -> Filter:
        bias = getattr(self, f"{name}_conv_bias")[...][None] if self.has_conv_bias else None
        return Filter(getattr(self, f"{name}_conv")[...], bias)

    def _on_the_mesh(
        self, qkv: list[jax.Array], filters: list[Filter], gates: Gates, segments: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A device takes whole sequences of some heads, so the sequence axis splits the heads here."""
        layout = self.execution.layout
        batch, heads = layout.assign(("activation_batch", "activation_heads"), qkv[2].shape[::2])
        # Devices whose value heads share a key head each get a copy of it.
        copies = math.lcm(self.spec.key_heads, layout.size(heads)) // self.spec.key_heads
        if copies > 1:
            qkv = [*_repeated(qkv[:2], copies), qkv[2]]
            filters = [*_repeated(filters[:2], copies), filters[2]]
        by_token = partition(batch, (), heads)
        inputs = by_token, partition((), heads), by_token, partition(batch)
        run = layout.per_device(self._whole_sequences, inputs, (by_token, partition(batch, heads)))
        return run(qkv, filters, gates, segments)

    def _whole_sequences(
        self, qkv: list[jax.Array], filters: list[Filter], gates: Gates, segments: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the outputs and the last state. Padding leaves the state as it is."""
        starts = convolution.document_starts(segments)
        convolved = [convolution.convolve(x, weights, starts) for x, weights in zip(qkv, filters, strict=True)]
        gates = jax.tree.map(lambda gate: jnp.where(jnp.expand_dims(segments, range(2, gate.ndim)), gate, 0), gates)
        tokens = self._operands(convolved, gates)
        y, state = recurrence.in_chunks(tokens, starts, self.spec.chunk, self.execution.matmul, self.spec.corrects)
        return _with_skip(y, tokens, gates), state

    def _next_token(
        self, qkv: list[jax.Array], filters: list[Filter], gates: Gates, inputs: jax.Array, state: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns one token's output, the convolutions' new `inputs` [batch, taps, channels], and the new state."""
        inputs = jnp.concatenate([inputs[:, 1:], _side_by_side(qkv)], axis=1)
        keys = self.spec.key_heads * self.spec.key_dim
        convolved = [
            convolution.convolve_last(part.reshape(len(part), *weights.taps.shape), weights)
            for part, weights in zip(jnp.split(inputs, [keys, 2 * keys], axis=-1), filters, strict=True)
        ]
        tokens = self._operands(convolved, gates)
        y, state = recurrence.one_token(tokens, state, self.spec.corrects)
        return _with_skip(y, tokens, gates), inputs, state

    def _operands(self, convolved: list[jax.Array], gates: Gates) -> recurrence.Tokens:
        query, key, value = map(jax.nn.silu, convolved)
        if self.spec.corrects:
            query = _unit_length(query) * query.shape[-1] ** -0.5
            key = _unit_length(key)
        query, key, value = (x.astype(self.execution.dtype) for x in (query, key, value))
        return recurrence.Tokens(query, key, value, gates.log_decay, gates.strength)


def _with_skip(y: jax.Array, tokens: recurrence.Tokens, gates: Gates) -> jax.Array:
    if gates.skip is None:
        return y
    return (y + gates.skip[..., None] * tokens.value).astype(y.dtype)


def _repeated(tree: Any, copies: int) -> Any:
    """Repeats each head of the arrays [..., heads, channels]."""
    return jax.tree.map(lambda x: jnp.repeat(x, copies, axis=-2), tree)


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _UNIT_LENGTH_EPSILON)


def _side_by_side(qkv: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([x.reshape(*x.shape[:2], -1) for x in qkv], axis=-1)
