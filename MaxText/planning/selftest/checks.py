"""What one check is, and how its error is measured."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

# Rounding to bfloat16 gives about 0.01, and a wrong mask, group or shard gives 0.3 or more.
BFLOAT16_TOLERANCE = 0.06


class Outcome(NamedTuple):
    """What a check has found."""

    error: float  # Relative to the reference.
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
