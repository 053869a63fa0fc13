"""Multiplies runs of rows, each by its own matrix, at a cost that follows the rows and not the matrices."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from MaxText import console
from MaxText.errors import Refusal
from MaxText.kernels import fp8, problems
from MaxText.kernels.grouped_matmul.batched import Batched
from MaxText.kernels.grouped_matmul.hopper import Hopper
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


# Those that only some GPUs run.
GPU_KERNELS: dict[str, Any] = {"pallas": Hopper, "tokamax": Mosaic}


@dataclasses.dataclass(frozen=True)
class ExpertProblem:
    """What one device asks of a back end."""

    matmul: Matmul
    recipe: fp8.Fp8 | None
    rows: int  # In use, if the router spreads the tokens evenly.
    shapes: tuple[tuple[int, ...], ...]  # Of the weights of each product, [groups, inputs, outputs].

    def obstacle(self, name: str, device: Any) -> str:
        """Returns what the back end of this name cannot do here, or nothing."""
        if name == "pallas" and self.recipe and jax.__version_info__ < (0, 11):
            return "needs JAX 0.11 or newer for fp8, and so Python 3.12"
        widths = tuple(width for shape in self.shapes for width in shape[1:])
        return GPU_KERNELS[name].obstacle(self.matmul, device, widths) if name in GPU_KERNELS else ""

    def kernel(self, name: str, device: Any) -> Kernel:
        """Returns the back end that the key `grouped_matmul` names. If it cannot run, another does, with a warning."""
        platform = self.matmul.platform
        problems.note(self)
        if name in GPU_KERNELS and platform != "gpu":
            raise Refusal(f"grouped_matmul={name} needs a GPU, not a {platform}. Set grouped_matmul=auto.")
        if name in GPU_KERNELS and not problems.are_collected():
            if not (obstacle := self.obstacle(name, device)):
                return GPU_KERNELS[name](self.matmul, self.rows)
            console.warn_once(f"grouped_matmul={name} {obstacle}, so the slower batched kernel runs instead.")
        if name == "auto" and platform == "tpu":
            return Megablox(self.matmul)
        if name == "batched" or (name != "loop" and platform == "gpu"):
            return Batched.for_rows(self.matmul, self.rows, self.shapes[0][0])
        return Loop(self.matmul)


@dataclasses.dataclass(frozen=True)
class GroupedMatmul:
    """A kernel as a differentiable function, in 8 bits if there is a recipe for that."""

    kernel: Kernel
    recipe: fp8.Fp8 | None = None

    def __call__(self, x: jax.Array, weights: jax.Array, sizes: jax.Array, gathered_axis: int = 1) -> jax.Array:
        """`gathered_axis` is the one of the weights along which FSDP gathers them."""
        kernel = self.kernel
        if isinstance(kernel, Hopper):
            kernel = dataclasses.replace(kernel, outer_axis=gathered_axis)
        x = x.astype(kernel.dtype)
        if self.recipe:
            return fp8.product(self.recipe, _InEightBits(kernel), x, weights.astype(x.dtype), sizes)
        return _product(kernel, weights.dtype, x, weights, sizes)


@dataclasses.dataclass(frozen=True)
class _InEightBits:
    """A kernel as `fp8.Products`."""

    kernel: Kernel

    def in_use(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), x, 0)

    def multiply(self, which: str, a: fp8.Scaled, b: fp8.Scaled, sizes: jax.Array) -> jax.Array:
        product = getattr(self.kernel, which)
        if isinstance(self.kernel, Hopper):
            return product(a.values, b.values, sizes, a.scale * b.scale)
        return (product(a.values, b.values, sizes) * (a.scale * b.scale)).astype(self.kernel.dtype)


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
