"""Builds the model for a set of devices: its mesh, its kernels, and what it keeps in memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.errors import Refusal
from MaxText.kernels.attention import AttentionKernel
from MaxText.kernels.devices import settle_memory_keys
from MaxText.kernels.matmul import Matmul
from MaxText.kernels.quantized_dot import QuantizedDot
from MaxText.model import cost
from MaxText.model.execution import Execution
from MaxText.model.families import model_spec
from MaxText.model.transformer import Transformer
from MaxText.parallel.mesh import build_layout, count_slices
from MaxText.pyconfig import Config
from MaxText.run.extensions import mixers


def build_model(config: Config, devices: Sequence[Any], tokens: int = 0, packed: bool = True) -> Transformer:
    """`tokens` is the size of a training micro batch; without it, the model is for inference."""
    spec, precision = model_spec(config.model, config.positions, config.experts, mixers(config)), config.precision
    layout = build_layout(config.mesh, devices)
    quantized = _quantized_dot(config, count_slices(config.mesh, devices)) if tokens else None
    matmul = Matmul(jnp.dtype(precision.dtype), precision.matmul_precision, layout.platform, quantized)
    host_bytes = (4 * tokens * cost.activation_values(spec) + 3 * cost.weight_flops(spec)) / jax.process_count()
    execution = Execution(
        layout=layout,
        precision=precision,
        memory=settle_memory_keys(config.memory, devices[0], len(spec.blocks), host_bytes),
        matmul=matmul,
        attention=AttentionKernel(config.attention, layout),
        pipeline=config.pipeline,
        layer_axis=config.model.param_scan_axis,
        packed=packed,
        iota_embed=config.model.use_iota_embed,
        record_activations=bool(tokens) and config.telemetry.record_internal_nn_metrics,
    )
    return Transformer(spec, execution)


def _quantized_dot(config: Config, slices: int) -> QuantizedDot | None:
    kind, shards = config.quantization.quantization, config.quantization.quantization_local_shard_count
    if kind == "intmp":
        raise Refusal("quantization=intmp is for inference. Train with quantization=int8 or fp8.")
    return QuantizedDot(kind, slices if shards == -1 else shards) if kind else None
