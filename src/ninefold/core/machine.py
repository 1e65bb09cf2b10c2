"""The cores and memory that this process may use, within the cgroup limits of its container, service or Slurm job.

Ray's and joblib's readers look only at the root of the hierarchy, and so miss a limit on a job or a service.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def local_cpus() -> int:
    """Count the cores that this process may use, within the quota of its container or job."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, math.ceil(_cpu_quota() or cores))


def host_bytes() -> int:
    """Return this machine's memory, or the limit of this process's container or job if that is less."""
    limits: list[int] = [psutil.virtual_memory().total]
    for folder in _groups("memory"):
        limits += _read(folder / "memory.max") + _read(folder / "memory.limit_in_bytes")
    return min(limits)


def _cpu_quota() -> float | None:
    """Return how many cores' worth of time this process may use, or None if there is no quota."""
    quotas = []
    for folder in _groups("cpu"):
        numbers = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        if len(numbers) == 2:
            quota, period = numbers
            quotas.append(quota / period)
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of its ancestors, whose limits all bind, in cgroup v1 and v2."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield _MOUNT / controllers / folder


def _read(file: Path) -> list[int]:
    """Return the positive numbers in a file that may not exist. No limit is written as `max` or -1."""
    try:
        return [int(word) for word in file.read_text().split() if word.isdigit()]
    except OSError:
        return []
