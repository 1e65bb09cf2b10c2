"""The limits that a container, systemd or Slurm puts on this process through Linux's control groups.

Ray's and joblib's readers look only at the root of the hierarchy, and so miss a limit on a job or a service.
"""

from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def cpu_quota() -> float | None:
    """Return how many cores' worth of time this process may use, or None if there is no quota."""
    quotas = []
    for folder in _groups("cpu"):
        numbers = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        if len(numbers) == 2:
            quota, period = numbers
            quotas.append(quota / period)
    return min(quotas, default=None)


def memory_limit() -> int | None:
    """Return how many bytes of memory this process may use, or None if there is no limit."""
    limits = []
    for folder in _groups("memory"):
        limits += _read(folder / "memory.max") + _read(folder / "memory.limit_in_bytes")
    return min(limits, default=None)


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
