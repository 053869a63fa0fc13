"""Tunes glibc's allocator, from which a CPU step takes its scratch space anew every time."""

import contextlib
import contextvars
import ctypes
import os
import platform
from collections.abc import Iterator

from MaxText import console
from MaxText.parallel import host_memory

# The numbers of mallopt's options.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
# glibc cannot put an aligned block into a hole of just its size, so the scratch space moves a few times before it
# settles, and each place that it leaves stays in memory. Up to four have been seen.
_KEPT_COPIES = 5

_may_tune = contextvars.ContextVar("may_tune", default=True)


@contextlib.contextmanager
def left_alone() -> Iterator[None]:
    """Forbids tuning, which cannot be undone: for a process that is not ours, or that lives long."""
    token = _may_tune.set(False)
    try:
        yield
    finally:
        _may_tune.reset(token)


def keep_freed_memory() -> None:
    """Stops glibc from handing large buffers back to the kernel, after which a step would fault every page in again."""
    _tune({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_ARENA_MAX: 1})


def make_room_for(scratch_bytes: int) -> None:
    """Stops keeping large blocks if a step with this much scratch space could then run out of memory."""
    if _KEPT_COPIES * scratch_bytes <= host_memory.available():
        return
    if _tune({_M_MMAP_MAX: 1 << 16, _M_MMAP_THRESHOLD: 32 << 20}):
        console.say(
            f"note: memory is tight, so the step's {scratch_bytes / 2**30:.1f} GiB of scratch space is handed back "
            "after every step, which is slower. A smaller per_device_batch_size avoids that."
        )


def release_unused() -> None:
    """Hands free pages back to the kernel. While a step runs, those are the places that its scratch space has left."""
    if _is_ours():
        ctypes.CDLL(None).malloc_trim(0)


def _is_ours() -> bool:
    return _may_tune.get() and platform.libc_ver()[0] == "glibc"


def _tune(options: dict[int, int]) -> bool:
    """Sets the options, and returns False instead where the allocator is not ours to tune."""
    tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if tuned_by_user or not _is_ours():
        return False
    libc = ctypes.CDLL(None)
    for option, value in options.items():
        libc.mallopt(option, value)
    return True
