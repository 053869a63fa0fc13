"""Kimi Delta Attention (KDA): the delta rule with a decay for each channel of the keys."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.layers import Dense, Norm
from MaxText.model.mixers.recurrent import HEAD_AXES, Gates, Recurrent, RecurrentSpec, declare_rates, declare_steps
from MaxText.model.pattern import Layer
from MaxText.model.spec import ModelSpec, NormSpec
from MaxText.model.weights import Init

_CHUNK = 64


@dataclasses.dataclass(frozen=True)
class KdaSpec(RecurrentSpec):
    """Queries, keys and values have the same heads. The decay and the output gate have the rank of one head's size."""

    name = "kda"
    stored_name = "delta_attention"
    corrects = True

    def module(self, model: ModelSpec, execution: Execution) -> nnx.Module:
        return DeltaAttention(self, model, execution)

    def gate_weights(self, embed: int) -> int:
        low_rank = self.key_dim * (embed + self.key_heads * self.key_dim)
        return 2 * low_rank + embed * self.key_heads

    @classmethod
    def settings(cls, layers: Sequence[Self]) -> dict[str, Any]:
        first = layers[0]
        return {
            "kda_num_heads": first.key_heads,
            "kda_head_dim": first.key_dim,
            "kda_conv_kernel_dim": first.convolution,
        }


def build(layer: Layer) -> KdaSpec:
    keys = layer.keys
    heads = keys.kda_num_heads * layer.head_scale
    return KdaSpec(heads, heads, keys.kda_head_dim, keys.kda_head_dim, keys.kda_conv_kernel_dim, _CHUNK)


MIXERS = {"kda": build}


class DeltaAttention(Recurrent):
    """Normalises each head of the rule's output, and gates it with a sigmoid."""

    def __init__(self, spec: KdaSpec, model: ModelSpec, execution: Execution) -> None:
        super().__init__(spec, model, execution)
        rank = spec.key_dim
        heads = {"heads": spec.key_heads, "kv": spec.key_dim}
        from_rank = model.init(Init("normal", rank**-0.5))
        self.decay_down = self.projection(model, {"kv": rank})
        self.decay_up = Dense({"embed": rank}, heads, from_rank, execution.matmul)
        self.output_gate_down = self.projection(model, {"kv": rank})
        self.output_gate_up = Dense({"embed": rank}, heads, from_rank, execution.matmul)
        self.strength = self.projection(model, {"heads": spec.key_heads})
        self.log_decay_rate = declare_rates(spec.key_heads)
        self.decay_bias = declare_steps(spec.key_heads, spec.key_dim)
        self.output_norm = Norm(spec.value_dim, NormSpec(model.norm.epsilon))

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        rate = jnp.exp(self.log_decay_rate[...].astype(jnp.float32))[:, None]
        decay = self._low_rank(x, self.decay_down, self.decay_up)
        log_decay = -rate * jax.nn.softplus(decay.astype(jnp.float32) + self.decay_bias[...])
        strength = jax.nn.sigmoid(self.strength(x).astype(jnp.float32))
        y, cache = self.mix(x, Gates(log_decay, strength), context, cache)
        gate = self.named(self._low_rank(x, self.output_gate_down, self.output_gate_up), "query_proj")
        return checkpoint_name(self.out(self.output_norm(y) * jax.nn.sigmoid(gate)), "out_proj"), cache

    def _low_rank(self, x: jax.Array, down: Dense, up: Dense) -> jax.Array:
        """Maps the input to [batch, length, heads, channels]. Every head reads the whole bottleneck."""
        constrain = self.execution.layout.constrain
        return constrain(up(constrain(down(x), ("activation_batch", "activation_length", None))), HEAD_AXES)
