"""The machine's matmul rate, measured once in each turn: python bare_matmul.py TURNS DTYPE"""

import functools
import statistics
import sys
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp

from MaxText.kernels.matmul import Matmul


def bare_product(dtype: str) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Returns the product of two matrices, in the form that is fastest on this machine."""
    return jax.jit(functools.partial(Matmul(jnp.dtype(dtype), "default", jax.default_backend()).wide, "mk,kn->mn"))


def main(turns: int, dtype: str) -> None:
    m, k, n = (2048, 512, 1536) if jax.default_backend() == "cpu" else (8192, 8192, 8192)
    a, b = (jax.random.normal(jax.random.key(0), shape, dtype) for shape in ((m, k), (k, n)))
    product = bare_product(dtype)
    rates = []
    for turn in range(turns):
        seconds = timeit.repeat(lambda: product(a, b).block_until_ready(), number=1, repeat=21)
        rates.append(2 * m * k * n / statistics.median(seconds))
        print(f"completed step: {turn}", flush=True)
    print(statistics.median(rates))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
