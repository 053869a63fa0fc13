"""The gated short convolution of LFM2: a token sees only the few tokens before it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.layers import Dense
from MaxText.model.mixers import convolution
from MaxText.model.pattern import Layer
from MaxText.model.remat import projection_costs
from MaxText.model.spec import MixerCost, MixerSpec, ModelSpec, StateArray, TensorCost
from MaxText.model.weights import ZEROS, Init, declare

CONV = "conv"  # Hugging Face's layer type.
_AXES = ("activation_batch", "activation_length", "activation_mlp")


@dataclasses.dataclass(frozen=True)
class GatedConvSpec(MixerSpec):
    name = "gated_conv"
    stored_name = "gated_conv"
    hf_layer_type = CONV
    splits_sequences = True

    channels: int
    convolution: int  # How many tokens it spans.
    bias: bool

    @property
    def state(self) -> tuple[StateArray, ...]:
        return (StateArray((self.convolution, self.channels), (None, None)),)

    def module(self, model: ModelSpec, execution: Execution) -> nnx.Module:
        return GatedConv(self, model, execution)

    def cost(self, embed: int, length: int) -> MixerCost:
        flops = 6 * self.convolution * self.channels
        return MixerCost(4 * embed * self.channels, flops, activations=6 * self.channels)

    def remat_tensors(self, embed: int, length: int) -> dict[str, TensorCost]:
        cost = self.cost(embed, length)
        projections = projection_costs(cost.weights, embed, (self.channels,) * 3, self.channels)
        return {"": TensorCost(0, cost.mixing_flops / 3)} | projections

    def places_in(self, larger: Self) -> dict[str | None, Sequence[int]] | None:
        if larger != dataclasses.replace(self, channels=larger.channels):
            return None
        return {"mlp": [*range(self.channels), *[-1] * (larger.channels - self.channels)]}

    @classmethod
    def settings(cls, layers: Sequence[Self]) -> dict[str, Any]:
        return {"gated_conv_kernel_dim": layers[0].convolution, "gated_conv_bias": layers[0].bias}


def build(layer: Layer) -> GatedConvSpec:
    return GatedConvSpec(layer.embed, layer.keys.gated_conv_kernel_dim, layer.keys.gated_conv_bias)


MIXERS = {"gated_conv": build}


class GatedConv(nnx.Module):
    """out(output_gate(x) * convolve(input_gate(x) * value(x))), without any activation function."""

    def __init__(self, spec: GatedConvSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec = spec
        self.execution = execution
        embed = {"embed": model.embed}
        channels = {"mlp": spec.channels}
        init = Init("normal", model.embed**-0.5)
        self.input_gate = Dense(embed, channels, model.init(init), execution.matmul, spec.bias)
        self.output_gate = Dense(embed, channels, model.init(init), execution.matmul, spec.bias)
        self.value = Dense(embed, channels, model.init(init), execution.matmul, spec.bias)
        self.value_conv = convolution.declare_taps(spec.convolution, channels)
        if spec.bias:
            self.value_conv_bias = declare((spec.channels,), ("mlp",), ZEROS, "vector")
        self.out = Dense(channels, embed, model.init(init, ends_branch=True), execution.matmul, spec.bias)

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        def projected(dense: Dense, name: str) -> jax.Array:
            return checkpoint_name(self.execution.layout.constrain(dense(x), _AXES), name)

        inputs = projected(self.input_gate, "key_proj") * projected(self.value, "value_proj")
        weights = convolution.Filter(self.value_conv[...], self.value_conv_bias[...][None] if self.spec.bias else None)
        carried = () if cache is None else cache.carried()
        if cache is not None and carried:
            inputs = jnp.concatenate([carried[0][:, 1:], inputs], axis=1)
            y = convolution.convolve_last(inputs, weights)
            cache = cache.carrying(inputs)
        else:
            segments = convolution.segments_of(context, x)
            y = convolution.convolve(inputs, weights, convolution.document_starts(segments))
            if cache is not None:
                cache = cache.carrying(convolution.last_inputs(inputs, segments, self.spec.convolution))
        y = self.execution.layout.constrain(projected(self.output_gate, "query_proj") * y, _AXES)
        return checkpoint_name(self.out(y.astype(x.dtype)), "out_proj"), cache
