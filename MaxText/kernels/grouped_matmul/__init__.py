"""Multiplies runs of rows, each by its own matrix, at a cost that follows the rows and not the matrices."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from MaxText import console
from MaxText.errors import Refusal
from MaxText.kernels import fp8
from MaxText.kernels.grouped_matmul.batched import Batched
from MaxText.kernels.grouped_matmul.loop import Loop
from MaxText.kernels.grouped_matmul.megablox import Megablox
from MaxText.kernels.grouped_matmul.mosaic import Mosaic
from MaxText.kernels.matmul import Matmul


class Kernel(Protocol):
    """A back end. It takes `x` [rows, inputs], `weights` [groups, inputs, outputs] and the runs' `sizes` [groups].

    Rows past the last run may hold anything, and so may their results.
    """

    @property
    def matmul(self) -> Matmul:
        """The platform and the precision."""

    @property
    def dtype(self) -> jnp.dtype:
        """The type that it multiplies in."""

    @property
    def alignment(self) -> int:
        """The number that the size of every run must be a multiple of."""

    def padded_rows(self, rows: int, groups: int) -> int:
        """Returns how many rows `x` must have in order to hold this many, however they are grouped."""

    def forward(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        """Returns [rows, outputs]."""

    def input_grad(self, grad: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        """Returns [rows, inputs], from `grad` [rows, outputs]."""

    def weight_grad(self, x: jax.Array, grad: jax.Array, sizes: jax.Array) -> jax.Array:
        """Returns [groups, inputs, outputs]."""


def choose_kernel(
    name: str, matmul: Matmul, device: Any, rows: int, weights: jax.Array, strict: bool = False
) -> Kernel:
    """Returns the back end of this name, as in the key `grouped_matmul`, for so many rows in use.

    Where that one cannot run, another does, with a warning, unless the choice is `strict`.
    """
    if name == "tokamax":
        if matmul.platform != "gpu":
            raise Refusal(f"grouped_matmul=tokamax needs a GPU, not a {matmul.platform}. Set grouped_matmul=auto.")
        if not (obstacle := Mosaic.obstacle(matmul, device, weights)):
            return Mosaic(matmul)
        if strict:
            raise Refusal(f"it {obstacle}")
        console.warn_once(f"tokamax's grouped matmul {obstacle}, so the slower batched kernel runs instead.")
    if name == "megablox" and matmul.platform == "tpu":
        return Megablox(matmul)
    if name in ("batched", "tokamax") or (name != "loop" and matmul.platform == "gpu"):
        return Batched.for_rows(matmul, rows, len(weights))
    return Loop(matmul)


@dataclasses.dataclass(frozen=True)
class GroupedMatmul:
    """A kernel as a differentiable function, in 8 bits if there is a recipe for that."""

    kernel: Kernel
    recipe: fp8.Fp8 | None = None

    def __call__(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        x = x.astype(self.kernel.dtype)
        if not self.recipe:
            return _product(self.kernel, weights.dtype, x, weights, sizes)
        # Unused rows, and their gradients, must not decide a tensor's scale.
        in_use = jnp.arange(len(x))[:, None] < sizes.sum()
        y = fp8.product(self.recipe, self.kernel, jnp.where(in_use, x, 0), weights.astype(x.dtype), sizes)
        return jnp.where(in_use, y, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(kernel: Kernel, weight_dtype: jnp.dtype, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """Without a backward pass to share it with, only the matrices in use are converted to the operands' type."""
    return kernel.forward(x, weights, sizes).astype(x.dtype)


def _forward(kernel: Kernel, weight_dtype: jnp.dtype, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> Any:
    weights = weights.astype(x.dtype)
    return _product(kernel, weight_dtype, x, weights, sizes), (x, weights, sizes)


def _backward(kernel: Kernel, weight_dtype: jnp.dtype, saved: Any, grad: jax.Array) -> tuple[Any, ...]:
    x, weights, sizes = saved
    weight_grad = kernel.weight_grad(x, grad, sizes).astype(weight_dtype)
    if kernel.matmul.platform == "tpu":  # This order frees `x` before its gradient, which is as large, is made.
        weight_grad, grad = jax.lax.optimization_barrier((weight_grad, grad))
    input_grad = kernel.input_grad(grad, weights, sizes).astype(x.dtype)
    return input_grad, weight_grad, None


_product.defvjp(_forward, _backward)
