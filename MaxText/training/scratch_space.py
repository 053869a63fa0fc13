"""Keeps a CPU run's memory at one copy of the scratch space, which XLA takes from the heap anew for each step."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import jax

from MaxText.parallel import heap
from MaxText.training.loop import Callback, Loop

_LEAST_BYTES = 64 << 20  # A step with less is so short that the pauses would show.
# XLA's threads free and take the space, and give no sign of it. Only the first pause leaves the CPU idle.
_SECONDS_TO_FREE = 0.001
_SECONDS_TO_TAKE = 0.01
_SECONDS_BETWEEN_RELEASES = 0.5  # After each, the products fault their own buffers in again, which takes about 8 ms.


class OneScratchSpace(Callback):
    """A step that waits in the queue takes its space before the running one frees its own, so here none waits."""

    def __init__(self) -> None:
        self._released_at = 0.0

    @staticmethod
    def pays_for(steps: Sequence[Any], platform: str) -> bool:
        compiled = [step for step in steps if isinstance(step, jax.stages.Compiled)]
        return platform == "cpu" and any(_scratch_bytes(step) >= _LEAST_BYTES for step in compiled)

    def on_start(self, loop: Loop) -> None:
        heap.release_unused()  # What the compiler has left.

    def around_dispatch(self, loop: Loop, step: int) -> contextlib.AbstractContextManager[None]:
        jax.block_until_ready(loop.state)
        time.sleep(_SECONDS_TO_FREE)
        return contextlib.nullcontext()

    def after_step(self, loop: Loop, step: int) -> None:
        """Hands back a place that the space has moved from, before the running step has filled the new one."""
        if loop.is_idle or time.monotonic() < self._released_at + _SECONDS_BETWEEN_RELEASES:
            return
        time.sleep(_SECONDS_TO_TAKE)
        heap.release_unused()
        self._released_at = time.monotonic()


def _scratch_bytes(step: Any) -> int:
    return step.memory_analysis().temp_size_in_bytes
