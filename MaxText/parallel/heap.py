"""Tunes glibc's allocator, from which a CPU step takes its scratch space anew every time."""

import ctypes
import os
import platform

import psutil

from MaxText import console

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
# glibc cannot put an aligned block into a hole of just its size, so the scratch space moves a few times before it
# settles, and each place that it leaves stays in memory. Up to four have been seen.
_KEPT_COPIES = 5


def keep_freed_memory() -> None:
    """glibc hands large buffers back to the kernel, and a CPU step then faults every page in again."""
    _tune({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_ARENA_MAX: 1})


def make_room_for(scratch_bytes: int) -> None:
    """Stops keeping large blocks if a step with this much scratch space could then run out of memory."""
    tight = _KEPT_COPIES * scratch_bytes > psutil.virtual_memory().available
    if tight and _tune({_M_MMAP_MAX: 1 << 16, _M_MMAP_THRESHOLD: 32 << 20}):
        console.say(
            f"note: memory is tight, so the step's {scratch_bytes / 2**30:.1f} GiB of scratch space is handed back "
            "after every step, which is slower. A smaller per_device_batch_size avoids that."
        )


def _tune(options: dict[int, int]) -> bool:
    """False where the allocator is not glibc's, or the user has tuned it."""
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return False
    libc = ctypes.CDLL(None)
    for option, value in options.items():
        libc.mallopt(option, value)
    return True
