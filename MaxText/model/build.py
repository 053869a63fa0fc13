"""Builds the model for a set of devices: its mesh, its kernels, and what it keeps in memory."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.errors import Refusal
from MaxText.kernels.attention import AttentionKernel
from MaxText.kernels.fp8 import Fp8
from MaxText.kernels.matmul import Matmul
from MaxText.kernels.quantized_dot import QuantizedDot
from MaxText.model import cost
from MaxText.model.architecture import build_spec
from MaxText.model.execution import Execution
from MaxText.model.spec import ModelSpec
from MaxText.model.transformer import Transformer
from MaxText.parallel import host_memory
from MaxText.parallel.layout import Layout
from MaxText.parallel.mesh import build_layout, count_slices
from MaxText.pyconfig import Config
from MaxText.pyconfig.sections.execution import MemoryKeys

_Dot = Callable[[jax.Array, jax.Array], jax.Array]
_DEEPEST_UNROLLED_ON_CPU = 12


def build_model(config: Config, devices: Sequence[Any], tokens: int = 0, packed: bool = True) -> Transformer:
    """`tokens` is the size of a training micro batch; without it, the model is for inference."""
    layout = build_layout(config.mesh, devices)
    quantized = _quantized_dot(config, layout.platform, count_slices(config.mesh, devices)) if tokens else None
    return build_on_layout(config, layout, tokens, packed, quantized)


def build_on_layout(
    config: Config, layout: Layout, tokens: int = 0, packed: bool = True, quantized: _Dot | None = None
) -> Transformer:
    """As `build_model`, on a mesh that exists already."""
    spec = build_spec(config)
    keys = config.flat()
    precision = config.precision
    execution = Execution(
        layout=layout,
        precision=precision,
        memory=_with_plain_defaults(config.memory, spec, layout.platform, tokens),
        matmul=Matmul(jnp.dtype(precision.dtype), precision.matmul_precision, layout.platform, quantized),
        attention=AttentionKernel(config.attention, layout),
        experts=config.expert_kernel,
        pipeline=config.pipeline,
        layer_axis=config.model.param_scan_axis,
        packed=packed,
        masked_loss=keys["use_sft"] or keys["use_dpo"] or not keys["packing"],
        iota_embed=config.model.use_iota_embed,
        padding_idx=config.optimizer.padding_idx,
        training=tokens > 0,
        record_logits=tokens > 0 and config.optimizer.use_qk_clip,
        record_activations=tokens > 0 and config.telemetry.record_internal_nn_metrics,
    )
    return Transformer(spec, execution)


def _with_plain_defaults(keys: MemoryKeys, spec: ModelSpec, platform: str, tokens: int) -> MemoryKeys:
    """Replaces an `auto` that no `Tuning` has: the leanest setting, or on a CPU with room the fastest."""
    bytes_without_remat = 4 * tokens * cost.activation_values(spec) + 3 * cost.weight_flops(spec)
    has_room = platform == "cpu" and bytes_without_remat / jax.process_count() < host_memory.total() / 3
    plain = {
        "scan_layers": not has_room or len(spec.blocks) > _DEEPEST_UNROLLED_ON_CPU,
        "remat_policy": "none" if has_room else "full",
    }
    return keys.model_copy(update={key: value for key, value in plain.items() if getattr(keys, key) == "auto"})


def _quantized_dot(config: Config, platform: str, slices: int) -> _Dot | None:
    keys = config.quantization
    if not keys.quantization:
        return None
    if keys.quantization == "intmp":
        raise Refusal("quantization=intmp is for inference. Train with quantization=int8, fp8 or fp8_full.")
    if keys.quantization == "fp8_full":
        narrow_scales = platform == "gpu" and config.precision.dtype == "bfloat16"
        return Fp8(keys.fixed_bound("act"), keys.fixed_bound("weight"), keys.fixed_bound("bwd"), narrow_scales)
    shards = keys.quantization_local_shard_count
    return QuantizedDot(keys.quantization, slices if shards == -1 else shards)
