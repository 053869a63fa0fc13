"""Small messages between the processes of a job. Every process must make the same calls in the same order."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every process's JSON value, on every process. It also serves as a barrier."""
    text = json.dumps(value).encode()
    if jax.process_count() == 1:
        return [json.loads(text)]
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = text.ljust(1 << longest.bit_length())  # Few sizes, so few compilations.
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))]
