"""Inverts and solves a unit lower triangular system by matmuls alone. A power series would cancel badly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.kernels.matmul import Matmul
from MaxText.kernels.recurrence.passing import keep

_SMALLEST_HALVED = 32

exact_matmul = functools.partial(jnp.matmul, precision="highest")


def between_blocks(length: int, size: int) -> np.ndarray:
    """Cuts a square's diagonal into blocks of `size`, and marks what lies below the first of each two.

    The marks for the sizes 1, 2, 4... cover all that lies below the diagonal, once.
    """
    block = np.arange(length) // size
    return (block[:, None] == block + 1) & (block % 2 == 0)


@jax.custom_vjp
def inverse_of_unit_lower(matrix: jax.Array) -> jax.Array:
    """Returns the inverse of I + strictly_lower(matrix).

    If T inverts the diagonal blocks of some size, and B is what lies `between_blocks`, then T - T B T inverts the
    blocks of twice that size.
    """
    length = matrix.shape[-1]
    if length >= _SMALLEST_HALVED and length % 2 == 0:  # The same step, without multiplying the zeros.
        half = length // 2
        first, second = inverse_of_unit_lower(jnp.stack([matrix[..., :half, :half], matrix[..., half:, half:]]))
        below = -exact_matmul(exact_matmul(second, matrix[..., half:, :half]), first)
        return jnp.block([[first, jnp.zeros_like(first)], [below, second]])

    inverse = jnp.eye(length) - jnp.where(between_blocks(length, 1), matrix, 0)
    for level in range(1, (length - 1).bit_length()):
        between = jnp.where(between_blocks(length, 2**level), matrix, 0)
        inverse -= exact_matmul(exact_matmul(inverse, between), inverse)
    return inverse


def _forward(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    inverse = keep(inverse_of_unit_lower(matrix))
    return inverse, inverse


def _backward(inverse: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    """For T = (I + A)^-1, dA = -T' dT T'."""
    return (-jnp.tril(exact_matmul(exact_matmul(inverse.mT, grad), inverse.mT), -1),)


inverse_of_unit_lower.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def solve(matmul: Matmul, matrix: jax.Array, right: jax.Array) -> jax.Array:
    """Returns the float32 U for which (I + strictly_lower(matrix)) U = right."""
    return _solve_forward(matmul, matrix, right)[0]


def _solve_forward(matmul: Matmul, matrix: jax.Array, right: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    inverse = keep(inverse_of_unit_lower(matrix))
    solution = keep(matmul.wide("nij,njc->nic", inverse, right))
    return solution, (inverse, solution)


def _solve_backward(matmul: Matmul, saved: tuple[jax.Array, ...], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For U = T R, dR = T' dU and dA = -dR U'. That spares the two matmuls of the inverse's own gradient."""
    inverse, solution = saved
    right_grad = matmul.wide("nij,nic->njc", inverse, grad)
    return -jnp.tril(matmul.wide("nic,njc->nij", right_grad, solution), -1), right_grad


solve.defvjp(_solve_forward, _solve_backward)
