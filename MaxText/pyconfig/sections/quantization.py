"""Quantized training and inference."""

from typing import Annotated, Literal

from MaxText.errors import Refusal
from MaxText.pyconfig.section import (
    PositiveOrUnset,
    Section,
)
from MaxText.pyconfig.traits import Trait


class QuantizationKeys(Section):
    """Quantized matmuls in training, and quantized weights at inference."""

    traits = {Trait.COMPILED}

    quantization: Literal["", "int8", "fp8", "intmp"]
    quantization_local_shard_count: PositiveOrUnset
    replicate_quant_scale: bool
    quant_cfg_path: str
    checkpoint_is_quantized: Annotated[bool, Trait.INFERENCE_ONLY]
    save_quantized_params_path: Annotated[str, Trait.INFERENCE_ONLY]
    model_call_mode: Annotated[Literal["", "inference"], Trait.INFERENCE_ONLY]

    hints = {"replicate_quant_scale": "the compiler places the scales"}

    def check(self) -> None:
        self.need("quantization", "quantization_local_shard_count", "save_quantized_params_path")
        if (self.quantization == "intmp") != bool(self.quant_cfg_path):
            raise Refusal("quantization=intmp and quant_cfg_path go together. Set both, or neither.")
        if self.checkpoint_is_quantized and self.save_quantized_params_path:
            raise Refusal("The checkpoint is quantized already. Leave save_quantized_params_path out.")
