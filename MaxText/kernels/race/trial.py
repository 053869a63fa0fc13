"""One problem that candidates are tried on, and how their errors and their times are measured."""

import abc
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.kernels.devices import compiler_options

_SECONDS_TO_TIME = 0.3
_LEAST_REPEATS = 3


class Trial(abc.ABC):
    """Random operands of one shape, with the right result. Both are made once, for all candidates."""

    # Rounding to bfloat16 gives an error of about 0.01, and a wrong mask, tile or shard gives 0.3 or more.
    tolerance = 0.1

    def __init__(self, device: Any) -> None:
        self.device = device

    @abc.abstractmethod
    def make_operands(self) -> Any:
        """Returns a tree of arrays."""

    @abc.abstractmethod
    def reference(self, operands: Any) -> Any:
        """Returns the result and the gradients, computed in float32 and in plain JAX."""

    @abc.abstractmethod
    def candidate(self, name: str, operands: Any) -> Any:
        """Returns the same from the kernel of this name."""

    def measure(self, name: str, options: dict[str, Any] | None = None) -> tuple[float, float]:
        """Returns the candidate's error and seconds. `options` are for the compiler."""
        operands, expected = self._answer
        run = self._compiled(functools.partial(self.candidate, name), operands, options=options)
        error = float(jax.jit(largest_error)(run(operands), expected))
        return error, median_seconds(run, operands, self.repeats())

    def repeats(self) -> int:
        """Returns how many runs are timed, or 0 for as many as a steady figure needs."""
        return 0

    @functools.cached_property
    def _answer(self) -> tuple[Any, Any]:
        operands = self._compiled(self.make_operands)()
        return operands, self._compiled(self.reference, operands)(operands)

    def _compiled(self, function: Callable[..., Any], *arguments: Any, options: Any = None) -> Any:
        return jax.jit(function).lower(*arguments).compile(compiler_options(self.device) | (options or {}))


def largest_error(actual: Any, expected: Any) -> jax.Array:
    """Returns the largest error of any row of any array, relative to that row or to a typical one.

    One wrong tile among thousands would vanish in the norm of a whole array.
    """
    errors = []
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        squares = jnp.square(theirs.astype(jnp.float32)).sum(-1)
        misses = jnp.square(ours.astype(jnp.float32) - theirs.astype(jnp.float32)).sum(-1)
        relative = misses / jnp.maximum(squares, squares.mean())
        errors.append(jnp.where(jnp.isnan(relative), jnp.inf, relative).max())
    return jnp.sqrt(jnp.stack(errors).max())


def median_seconds(function: Callable[..., Any], operands: Any, repeats: int = 0) -> float:
    """Times a function that has run before."""
    times: list[float] = []
    while len(times) < (repeats or _LEAST_REPEATS) or (not repeats and sum(times) < _SECONDS_TO_TIME):
        started = time.perf_counter()
        jax.block_until_ready(function(operands))
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def with_gradients(function: Callable[..., jax.Array], inputs: tuple[Any, ...], grad: jax.Array) -> Any:
    """Returns the function's result, and the gradients of its inputs if that of the result is `grad`."""
    result, pull_back = jax.vjp(function, *inputs)
    return result, pull_back(grad.astype(result.dtype))


def normal(seed: Any, shape: tuple[int, ...], dtype: Any, scale: float = 1.0) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def random_documents(sequences: int, length: int, mean_length: int) -> np.ndarray:
    """Returns segment ids [sequences, length] for documents of random lengths."""
    starts = np.random.default_rng(0).random((sequences, length)) < 1 / mean_length
    return 1 + np.cumsum(starts, axis=1, dtype=np.int32)
