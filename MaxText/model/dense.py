"""A linear map between named axes."""

from collections.abc import Mapping

import jax
from flax import nnx

from MaxText.kernels.matmul import Matmul
from MaxText.model.weights import ZEROS, Init, declare


class Dense(nnx.Module):
    """`inputs` and `outputs` give the size of each logical axis, in order."""

    def __init__(
        self, inputs: Mapping[str, int], outputs: Mapping[str, int], init: Init, matmul: Matmul, bias: bool = False
    ) -> None:
        self.matmul, self.contracted, self.biased = matmul, len(inputs), bias
        self.kernel = declare((*inputs.values(), *outputs.values()), (*inputs, *outputs), init)
        if bias:
            self.bias = declare(tuple(outputs.values()), tuple(outputs), ZEROS)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.matmul(x, self.kernel[...], self.contracted)
        return y + self.bias[...].astype(y.dtype) if self.biased else y
