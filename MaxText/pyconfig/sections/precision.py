"""Number formats."""

from typing import Annotated, Literal

from MaxText.pyconfig.section import (
    Section,
)
from MaxText.pyconfig.traits import Trait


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
