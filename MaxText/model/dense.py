"""A linear map between named axes."""

from collections.abc import Mapping

import jax
from flax import nnx

from MaxText.kernels.matmul import Matmul
from MaxText.model.lora import Adapted
from MaxText.model.weights import ZEROS, Init, declare


class Dense(nnx.Module):
    """Maps [..., *inputs] to [..., *outputs]. `inputs` and `outputs` give the size of each logical axis, in order.

    With `fused`, the first output axis holds separate projections, such as the query, the key and the value.
    """

    def __init__(
        self,
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        init: Init,
        matmul: Matmul,
        bias: bool = False,
        fused: bool = False,
    ) -> None:
        self.matmul = matmul
        self.contracted = len(inputs)
        self.has_bias = bias
        self.kernel = declare(
            shape=(*inputs.values(), *outputs.values()),
            axes=(*inputs, *outputs),
            init=init,
            role="matrix",
            input_axes=tuple(range(len(inputs))),
            batch_axes=(len(inputs),) if fused else (),
        )
        if bias:
            self.bias = declare(tuple(outputs.values()), tuple(outputs), ZEROS, "vector")

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.kernel.get_value()
        y = kernel.product(self.matmul, x) if isinstance(kernel, Adapted) else self.matmul(x, kernel, self.contracted)
        if self.has_bias:
            y += self.bias[...].astype(y.dtype)
        return y
