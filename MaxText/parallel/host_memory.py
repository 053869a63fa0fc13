"""How much memory this process may use, given the machine, its container and its `ulimit`."""

import resource
from pathlib import Path

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def total() -> int:
    """Returns the limit in bytes. It does not depend on what is in use, so a restart sees the same."""
    return min([psutil.virtual_memory().total, *_imposed_limits()])


def total_with_swap() -> int:
    """Returns the bytes beyond which the process would be ended, rather than slowed."""
    return min([psutil.virtual_memory().total + psutil.swap_memory().total, *_imposed_limits()])


def available() -> int:
    """Returns the bytes that the process can still take."""
    return min(psutil.virtual_memory().available, total() - psutil.Process().memory_info().rss)


def _imposed_limits() -> list[int]:
    limits = _cgroup_limits()
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space)
    return limits


def _cgroup_limits() -> list[int]:
    """Returns the limits of this process's control group and of those above it, in version 1 or 2."""
    if not _OWN_CGROUPS.exists():
        return []
    files = []
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                files.append(_CGROUP_ROOT / level / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(_CGROUP_ROOT / "memory" / level / "memory.limit_in_bytes")
    texts = [file.read_text().strip() for file in files if file.exists()]
    return [int(text) for text in texts if text != "max"]
