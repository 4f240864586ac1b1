"""How much memory is free, on the host and on accelerators."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

GIB = 2**30
OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for versions 2 and 1: the limit, the use, and the part of that which is only cache.
GROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_on_host() -> float:
    """Bytes that this process can still take, within any container's or SLURM job's limit."""
    return max(0, min(psutil.virtual_memory().available, *_left_in_groups(), _left_in_job()))


def free_on_device(device: Any) -> float:
    """Bytes, or infinity where the device's allocator does not say."""
    stats = device.memory_stats() or {}
    return float(stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0))


def _left_in_groups() -> Iterator[int]:
    """A limit may be set on the process's own control group, or on any above it."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, own = line.split(":", 2)
        if controller not in GROUP_FILES:
            continue
        (limit, used, cache), group = GROUP_FILES[controller], Path(own.lstrip("/"))
        for folder in (GROUPS / controller / x for x in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # hidden by a container, or "max"
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                yield left + int(stats.get(cache, 0))


def _left_in_job() -> float:
    """SLURM may enforce its limit by polling, without a control group. 0 stands for no limit."""
    cores, each = (int(os.getenv(f"SLURM_{x}", 0)) for x in ("CPUS_ON_NODE", "MEM_PER_CPU"))
    mebibytes = int(os.getenv("SLURM_MEM_PER_NODE", cores * each)) or math.inf
    return float(mebibytes * 2**20 - psutil.Process().memory_info().rss)
