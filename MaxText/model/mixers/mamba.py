"""Mamba-2, a selective state space model. Its C, B and x are the queries, keys and values of linear attention."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.errors import Refusal
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.layers import unit_rms
from MaxText.model.mixers.recurrent import Gates, Recurrent, RecurrentSpec, declare_rates, declare_steps
from MaxText.model.pattern import Layer
from MaxText.model.spec import ModelSpec
from MaxText.model.weights import ONES, Joined, declare

_CHUNK = 128

# The modules that Hugging Face joins, in its order.
_INPUTS = tuple(f"mamba/{name}" for name in ("output_gate", "value", "key", "query", "time_step"))
_TAPS = tuple(f"mamba/{name}_conv" for name in ("value", "key", "query"))
_BIASES = tuple(f"{name}_bias" for name in _TAPS)
HF_JOINED = (Joined(_INPUTS), Joined(_TAPS), Joined(_BIASES))


def hf_parts(module: str) -> dict[str, str]:
    """Returns Hugging Face's names, for a family in which the mixer is this module."""
    names = {
        **dict.fromkeys(_INPUTS, "in_proj"),
        **dict.fromkeys(_TAPS, "conv1d.weight"),
        **dict.fromkeys(_BIASES, "conv1d.bias"),
        "mamba/log_decay_rate": "A_log",
        "mamba/time_step_bias": "dt_bias",
        "mamba/skip": "D",
        "mamba/output_scale": "norm.weight",
        "mamba/out": "out_proj",
    }
    return {ours: f"{module}.{theirs}" for ours, theirs in names.items()}


@dataclasses.dataclass(frozen=True)
class MambaSpec(RecurrentSpec):
    """The key heads are Mamba's groups, and `key_dim` is its state size."""

    name = "mamba2"
    stored_name = "mamba"
    corrects = False

    bias: bool  # On the projections.
    conv_bias: bool
    time_step_limit: tuple[float, ...]  # Nothing, the least, or the least and the most.

    @property
    def tensor_parallel_heads(self) -> int:
        return self.value_heads

    def module(self, model: ModelSpec, execution: Execution) -> nnx.Module:
        return Mamba(self, model, execution)

    def gate_weights(self, embed: int) -> int:
        return embed * self.value_heads * (self.value_dim + 1)

    @classmethod
    def settings(cls, layers: Sequence[Self]) -> dict[str, Any]:
        first = layers[0]
        return {
            "mamba_num_heads": first.value_heads,
            "mamba_head_dim": first.value_dim,
            "mamba_num_groups": first.key_heads,
            "mamba_state_dim": first.key_dim,
            "mamba_conv_kernel_dim": first.convolution,
            "mamba_conv_bias": first.conv_bias,
            "mamba_proj_bias": first.bias,
            "mamba_time_step_limit": list(first.time_step_limit),
        }


def build(layer: Layer) -> MambaSpec:
    keys = layer.keys
    if keys.mamba_num_heads % keys.mamba_num_groups:
        raise Refusal(
            f"mamba_num_groups={keys.mamba_num_groups} does not divide "
            f"mamba_num_heads={keys.mamba_num_heads}. Set it to a divisor."
        )
    limit = keys.mamba_time_step_limit
    if len(limit) == 2 and limit[0] > limit[1]:
        raise Refusal(f"mamba_time_step_limit={list(limit)} begins with the larger value. Swap them.")
    return MambaSpec(
        key_heads=keys.mamba_num_groups * layer.head_scale,
        value_heads=keys.mamba_num_heads * layer.head_scale,
        key_dim=keys.mamba_state_dim,
        value_dim=keys.mamba_head_dim,
        convolution=keys.mamba_conv_kernel_dim,
        chunk=_CHUNK,
        bias=keys.mamba_proj_bias,
        conv_bias=keys.mamba_conv_bias,
        time_step_limit=() if limit == (0,) else limit,
    )


MIXERS = {"mamba2": build}


class Mamba(Recurrent):
    """A token's time step sets both how much the state decays and how much it writes."""

    def __init__(self, spec: MambaSpec, model: ModelSpec, execution: Execution) -> None:
        super().__init__(spec, model, execution, spec.bias, spec.conv_bias)
        self.epsilon = model.norm.epsilon
        self.time_step_limit = spec.time_step_limit
        heads = {"heads": spec.value_heads, "kv": spec.value_dim}
        self.output_gate = self.projection(model, heads, spec.bias)
        self.time_step = self.projection(model, {"heads": spec.value_heads}, spec.bias)
        self.log_decay_rate = declare_rates(spec.value_heads)
        self.time_step_bias = declare_steps(spec.value_heads)
        self.skip = declare((spec.value_heads,), (None,), ONES, "vector")
        self.output_scale = declare(tuple(heads.values()), tuple(heads), ONES, "vector")

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        time_step = jax.nn.softplus(self.time_step(x).astype(jnp.float32) + self.time_step_bias[...])
        if self.time_step_limit:
            time_step = jnp.clip(time_step, *self.time_step_limit)
        rate = jnp.exp(self.log_decay_rate[...].astype(jnp.float32))
        skip = jnp.broadcast_to(self.skip[...].astype(jnp.float32), time_step.shape)
        y, cache = self.mix(x, Gates(-rate * time_step, time_step, skip), context, cache)

        gated = y * jax.nn.silu(self.named(self.output_gate(x), "query_proj").astype(jnp.float32))
        by_group = gated.reshape(*x.shape[:2], self.spec.key_heads, -1)
        y = (unit_rms(by_group, self.epsilon).reshape(y.shape) * self.output_scale[...]).astype(y.dtype)
        return checkpoint_name(self.out(y), "out_proj"), cache
