"""Checks that an allocation fits in the available memory, made before attempting it."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import psutil

# Allocations up to this many bytes are assumed to fit, which saves the system calls.
_MAX_UNCHECKED_BYTES = 2**27
# The subdirectory and file of the memory limit, by controller name ("" is cgroup v2).
_CGROUP_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def fits_in_memory(byte_count: float) -> bool:
    return byte_count <= _MAX_UNCHECKED_BYTES or byte_count <= _get_available_bytes()


def check_memory(byte_count: float, description: str, remedy: str) -> None:
    """Raise MemoryError unless `byte_count` more bytes are available."""
    if not fits_in_memory(byte_count):
        raise MemoryError(
            f"{description} needs {byte_count / 1e9:,.1f} GB, and "
            f"{_get_available_bytes() / 1e9:,.1f} GB is available. {remedy}"
        )


def _get_available_bytes() -> float:
    """Return the free memory, subject to the limits of cgroups and `ulimit`."""
    available = psutil.virtual_memory().available
    if psutil.LINUX:
        process = psutil.Process()
        usage = process.memory_info()
        available = min(available, read_cgroup_limit(Path("/")) - (usage.rss - usage.shared))
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                available = min(available, soft_limit - used)
    return max(float(available), 0.0)


@cache
def read_cgroup_limit(root: Path) -> float:
    """Return the smallest memory limit of this process's cgroup and its ancestors, in bytes."""
    limit, membership_file = float("inf"), root / "proc/self/cgroup"
    if not os.path.exists(membership_file):
        return limit
    for line in membership_file.read_text().splitlines():
        _, controller, cgroup = line.split(":", 2)
        if controller not in _CGROUP_LIMIT_FILES:
            continue
        subdirectory, file_name = _CGROUP_LIMIT_FILES[controller]
        for ancestor in Path(cgroup.lstrip("/"), file_name).parents:
            file = root / "sys/fs/cgroup" / subdirectory / ancestor / file_name
            if os.access(file, os.R_OK) and (text := file.read_text().strip()) != "max":
                limit = min(limit, float(text))
    return limit


@cache
def retain_freed_memory() -> None:
    """Make glibc's `malloc` reuse freed arrays of a few megabytes, instead of unmapping them.

    Its thresholds rise to the largest block that was freed, up to 32 MB. Until then, page faults on
    temporary arrays can take half of a fit's time. The block is never touched, so it costs nothing.
    """
    np.empty(2**25 - 2**16, np.uint8)
