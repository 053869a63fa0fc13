"""The machine's bfloat16 matmul rate, measured once in each turn: python bare_matmul.py TURNS"""

import statistics
import sys
import timeit

import jax
import jax.numpy as jnp


def main(turns: int) -> None:
    m, k, n = (2048, 512, 1536) if jax.default_backend() == "cpu" else (8192, 8192, 8192)
    a, b = (jax.random.normal(jax.random.key(0), shape, jnp.bfloat16) for shape in ((m, k), (k, n)))
    product = jax.jit(lambda a, b: jnp.dot(a, b, preferred_element_type=jnp.float32))
    rates = []
    for turn in range(turns):
        seconds = timeit.repeat(lambda: product(a, b).block_until_ready(), number=1, repeat=51)
        rates.append(2 * m * k * n / statistics.median(seconds))
        print(f"completed step: {turn}", flush=True)
    print(statistics.median(rates))


if __name__ == "__main__":
    main(int(sys.argv[1]))
