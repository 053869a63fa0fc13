"""What one check is, and how its error and its time are measured."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# Rounding to bfloat16 gives about 0.01, and a wrong mask, group or shard gives 0.3 or more.
BFLOAT16_TOLERANCE = 0.06
_SECONDS_TO_TIME = 0.3
_LEAST_REPEATS = 3


class Outcome(NamedTuple):
    """What a check has found."""

    error: float  # Against the reference, as `relative_error` gives it.
    seconds: float | None = None
    remark: str = ""


class Check(NamedTuple):
    """One thing to try."""

    name: str
    run: Callable[[], Outcome]
    contest: str = ""  # Of the checks in one contest, the fastest that is right gives its keys to the user.
    keys: str = ""
    tolerance: float = BFLOAT16_TOLERANCE
    is_optional: bool = False  # No default runs it, so it may be missing or unable to compile.


def relative_error(actual: Any, expected: Any) -> float:
    """Returns the largest, over the arrays of two trees, of the norm of the difference over the expected norm."""
    errors = []
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        reference = np.asarray(theirs, np.float64)
        errors.append(np.linalg.norm(np.asarray(ours, np.float64) - reference) / np.linalg.norm(reference))
    return float(np.max(errors))  # NumPy's max keeps a NaN.


def median_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Times a jitted function, after a first call that compiles it."""
    jax.block_until_ready(function(*arguments))
    times: list[float] = []
    while len(times) < _LEAST_REPEATS or sum(times) < _SECONDS_TO_TIME:
        started = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def with_gradients(function: Callable[..., jax.Array], differentiated: int) -> Callable[..., Any]:
    """Returns a jitted function for the result, and the gradients of the first arguments under a fixed cotangent."""

    def run(*arguments: Any) -> Any:
        others = arguments[differentiated:]
        result, pull_back = jax.vjp(lambda *inputs: function(*inputs, *others), *arguments[:differentiated])
        cotangent = jnp.cos(jnp.arange(result.size) % 1009).reshape(result.shape)
        return result, pull_back(cotangent.astype(result.dtype))

    return jax.jit(run)


def random_documents(sequences: int, length: int, mean_length: int) -> np.ndarray:
    """Returns segment ids [sequences, length] for documents of random lengths."""
    starts = np.random.default_rng(0).random((sequences, length)) < 1 / mean_length
    return 1 + np.cumsum(starts, axis=1, dtype=np.int32)
