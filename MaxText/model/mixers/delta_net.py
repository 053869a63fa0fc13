"""Gated DeltaNet: the delta rule with one decay for each head."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.errors import Refusal
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.layers import Norm
from MaxText.model.mixers.recurrent import Gates, Recurrent, RecurrentSpec, declare_rates, declare_steps
from MaxText.model.pattern import Layer
from MaxText.model.spec import ModelSpec, NormSpec
from MaxText.model.weights import Joined

# Hugging Face's config fields with our key and their default, and the names for the modules that all families share.
HF_FIELDS = {
    "linear_num_key_heads": ("gdn_num_key_heads", 16),
    "linear_num_value_heads": ("gdn_num_value_heads", 32),
    "linear_key_head_dim": ("gdn_key_head_dim", 128),
    "linear_value_head_dim": ("gdn_value_head_dim", 128),
    "linear_conv_kernel_dim": ("gdn_conv_kernel_dim", 4),
}
QKV = tuple(f"linear_attention/{name}" for name in ("query", "key", "value"))
HF_CONVOLUTION = Joined(tuple(f"{name}_conv" for name in QKV))
HF_PARTS = {
    **dict.fromkeys(HF_CONVOLUTION.modules, "linear_attn.conv1d.weight"),
    "linear_attention/log_decay_rate": "linear_attn.A_log",
    "linear_attention/decay_bias": "linear_attn.dt_bias",
}


def hf_parts(**names: str) -> dict[str, str]:
    """Returns all names, given a family's for the projections and the norm."""
    return HF_PARTS | {f"linear_attention/{ours}": f"linear_attn.{theirs}" for ours, theirs in names.items()}


@dataclasses.dataclass(frozen=True)
class DeltaNetSpec(RecurrentSpec):
    name = "gated_delta_net"
    stored_name = "linear_attention"
    corrects = True

    negative_eigenvalues: bool  # The writing strength goes up to 2, so that a token can reflect the state.
    norm_epsilon: float

    def module(self, model: ModelSpec, execution: Execution) -> nnx.Module:
        return GatedDeltaNet(self, model, execution)

    def gate_weights(self, embed: int) -> int:
        return embed * self.value_heads * (self.value_dim + 2)

    @classmethod
    def settings(cls, layers: Sequence[Self]) -> dict[str, Any]:
        first = layers[0]
        return {
            "gdn_num_key_heads": first.key_heads,
            "gdn_num_value_heads": first.value_heads,
            "gdn_key_head_dim": first.key_dim,
            "gdn_value_head_dim": first.value_dim,
            "gdn_conv_kernel_dim": first.convolution,
            "gdn_negative_eigenvalues": first.negative_eigenvalues,
            "gdn_norm_epsilon": first.norm_epsilon,
        }


def build(layer: Layer) -> DeltaNetSpec:
    keys = layer.keys
    if keys.gdn_num_value_heads % keys.gdn_num_key_heads:
        raise Refusal(
            f"gdn_num_key_heads={keys.gdn_num_key_heads} does not divide "
            f"gdn_num_value_heads={keys.gdn_num_value_heads}. Set it to a divisor."
        )
    return DeltaNetSpec(
        key_heads=keys.gdn_num_key_heads * layer.head_scale,
        value_heads=keys.gdn_num_value_heads * layer.head_scale,
        key_dim=keys.gdn_key_head_dim,
        value_dim=keys.gdn_value_head_dim,
        convolution=keys.gdn_conv_kernel_dim,
        chunk=keys.gdn_chunk_size,
        negative_eigenvalues=bool(keys.gdn_negative_eigenvalues),
        norm_epsilon=keys.normalization_layer_epsilon if keys.gdn_norm_epsilon == "auto" else keys.gdn_norm_epsilon,
    )


MIXERS = {"gated_delta_net": build}


class GatedDeltaNet(Recurrent):
    """Normalises each head of the rule's output, and gates it with a SiLU."""

    def __init__(self, spec: DeltaNetSpec, model: ModelSpec, execution: Execution) -> None:
        super().__init__(spec, model, execution)
        self.most_strength = 2 if spec.negative_eigenvalues else 1
        self.output_gate = self.projection(model, {"heads": spec.value_heads, "kv": spec.value_dim})
        self.strength = self.projection(model, {"heads": spec.value_heads})
        self.decay = self.projection(model, {"heads": spec.value_heads})
        self.log_decay_rate = declare_rates(spec.value_heads)
        self.decay_bias = declare_steps(spec.value_heads)
        self.output_norm = Norm(spec.value_dim, NormSpec(spec.norm_epsilon))

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        rate = jnp.exp(self.log_decay_rate[...].astype(jnp.float32))
        log_decay = -rate * jax.nn.softplus(self.decay(x).astype(jnp.float32) + self.decay_bias[...])
        strength = self.most_strength * jax.nn.sigmoid(self.strength(x).astype(jnp.float32))
        y, cache = self.mix(x, Gates(log_decay, strength), context, cache)
        y = self.output_norm(y) * jax.nn.silu(self.named(self.output_gate(x), "query_proj"))
        return checkpoint_name(self.out(y), "out_proj"), cache
