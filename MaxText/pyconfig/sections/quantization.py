"""Quantized training and inference."""

from typing import Literal

from MaxText.pyconfig.section import (
    PositiveOrUnset,
    Section,
    unbuilt,
)


class QuantizationKeys(Section):
    quantization: Literal["", "int8", "fp8", "intmp"]
    quantization_local_shard_count: PositiveOrUnset
    replicate_quant_scale: bool
    quant_cfg_path: str
    checkpoint_is_quantized: bool
    save_quantized_params_path: str
    model_call_mode: Literal["", "inference"]

    hints = {"replicate_quant_scale": "the compiler places the scales"}
    refused = unbuilt("quant_cfg_path checkpoint_is_quantized save_quantized_params_path model_call_mode")
