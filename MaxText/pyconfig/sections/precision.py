"""Number formats and quantization."""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator

from MaxText.errors import Refusal
from MaxText.pyconfig.section import (
    PositiveOrUnset,
    Section,
    Trait,
)
from MaxText.pyconfig.usage import Condition, needs

_PER_TENSOR = Condition(
    "without quantization=fp8_full",
    lambda keys: keys["quantization"] == "fp8_full",
    "Set that too.",
    in_any_command=True,
)


class PrecisionKeys(Section):
    """The number formats of weights, activations and logits."""

    traits = {Trait.COMPILED}

    dtype: Literal["bfloat16", "float32", "float16"]
    weight_dtype: Annotated[Literal["float32", "bfloat16"], Trait.GUARDED]
    matmul_precision: Literal["default", "high", "highest"]
    activations_in_float32: bool
    logits_dot_in_fp32: bool
    cast_logits_to_fp32: bool
    float32_qk_product: bool
    float32_logits: bool


def _bound_of(method: str) -> float | None:
    """Returns the magnitude that `fixed,BOUND` or `fixed,-BOUND,BOUND` names, or None for `absmax`."""
    if method == "absmax":
        return None
    name, *ends = method.split(",")
    try:
        *others, bound = map(float, ends)
    except ValueError:
        others, bound = [], 0.0
    if name != "fixed" or others not in ([], [-bound]) or not 0 < bound < math.inf:
        raise ValueError("should be absmax, or a range with 0 in its middle, such as fixed,-224,224")
    return bound


def _calibration(text: str) -> str:
    method = text.strip("'")  # Scripts quote it for the shell once more than they need to.
    _bound_of(method)
    return method


Calibration = Annotated[str, AfterValidator(_calibration)]


class QuantizationKeys(Section):
    """Quantized matmuls in training, and quantized weights at inference."""

    traits = {Trait.COMPILED}

    quantization: Literal["", "int8", "fp8", "fp8_full", "intmp"]
    quantization_local_shard_count: Annotated[PositiveOrUnset, needs("quantization")]
    weight_quantization_calibration_method: Annotated[Calibration, _PER_TENSOR]
    act_quantization_calibration_method: Annotated[Calibration, _PER_TENSOR]
    bwd_quantization_calibration_method: Annotated[Calibration, _PER_TENSOR]
    replicate_quant_scale: bool
    quant_cfg_path: str
    checkpoint_is_quantized: Annotated[bool, Trait.INFERENCE_ONLY]
    save_quantized_params_path: Annotated[str, Trait.INFERENCE_ONLY, needs("quantization")]
    model_call_mode: Annotated[Literal["", "inference"], Trait.INFERENCE_ONLY]

    hints = {"replicate_quant_scale": "the compiler places the scales"}

    def fixed_bound(self, tensor: Literal["weight", "act", "bwd"]) -> float | None:
        return _bound_of(getattr(self, f"{tensor}_quantization_calibration_method"))

    def check(self) -> None:
        if self.quantization == "fp8_full" and self.quantization_local_shard_count != -1:
            raise Refusal("quantization=fp8_full has one scale for a tensor. Leave quantization_local_shard_count out.")
        if (self.quantization == "intmp") != bool(self.quant_cfg_path):
            raise Refusal("quantization=intmp and quant_cfg_path go together. Set both, or neither.")
        if self.checkpoint_is_quantized and self.save_quantized_params_path:
            raise Refusal("The checkpoint is quantized already. Leave save_quantized_params_path out.")
