"""Brings the singular values of many matrices close to 1, by Newton-Schulz iteration. Each is done on one device."""

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.matmul import Matmul
from MaxText.parallel.layout import Layout, partition

_STEPS = 5
_EPSILON = 1e-8


def orthogonalize(matrices: jax.Array, coefficients: jax.Array, matmul: Matmul, layout: Layout) -> jax.Array:
    """Takes [count, rows, columns], with rows <= columns. The iteration is the odd quintic of these coefficients.

    On a mesh, the rows arrive split over all devices. One all-to-all gives each device whole matrices of its own, and
    another takes the results back.
    """
    count, rows, _ = matrices.shape
    norms = jnp.sqrt(jnp.square(matrices.astype(jnp.float32)).sum((1, 2), keepdims=True))
    matrices = (matrices / (norms + _EPSILON)).astype(matmul.dtype)
    devices = layout.mesh.size
    if devices == 1:
        return _iterate(matrices, coefficients, matmul)
    axes = tuple(axis for axis in layout.mesh.axis_names if layout.mesh.shape[axis] > 1)

    def of_device(own_rows: jax.Array, coefficients: jax.Array) -> jax.Array:
        padded = jnp.pad(own_rows, ((0, -count % devices), (0, 0), (0, 0)))
        whole = lax.all_to_all(padded, axes, split_axis=0, concat_axis=1, tiled=True)
        done = _iterate(whole, coefficients, matmul)
        return lax.all_to_all(done, axes, split_axis=1, concat_axis=0, tiled=True)[:count]

    by_row = partition((), axes, ())
    padded = jnp.pad(matrices, ((0, 0), (0, -rows % devices), (0, 0)))  # Rows of zeros stay so, and change no other.
    return layout.per_device(of_device, (by_row, partition()), by_row)(padded, coefficients)[:, :rows]


def _iterate(matrices: jax.Array, coefficients: jax.Array, matmul: Matmul) -> jax.Array:
    """A CPU takes one matrix at a time, which then stays in its cache."""
    linear, cubic, quintic = coefficients

    def step(x: jax.Array, _: None) -> tuple[jax.Array, None]:
        gram = matmul.wide("...ik,...jk->...ij", x, x)
        mixed = cubic * gram + quintic * matmul.wide("...ik,...kj->...ij", gram, gram)
        return (linear * x + matmul.wide("...ik,...kj->...ij", mixed, x)).astype(x.dtype), None

    def run(x: jax.Array) -> jax.Array:
        return lax.scan(step, x, length=_STEPS)[0]

    return lax.map(run, matrices) if matmul.platform == "cpu" else run(matrices)
