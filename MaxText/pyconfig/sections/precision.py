"""Number formats."""

from typing import Literal

from MaxText.pyconfig.section import (
    Section,
)


class PrecisionKeys(Section):
    dtype: Literal["bfloat16", "float32", "float16"]
    weight_dtype: Literal["float32", "bfloat16"]
    matmul_precision: Literal["default", "high", "highest"]
    activations_in_float32: bool
    logits_dot_in_fp32: bool
    cast_logits_to_fp32: bool
    float32_qk_product: bool
    float32_logits: bool
