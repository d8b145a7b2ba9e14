"""The limits that Linux control groups, versions 1 and 2, put on this process."""

import math
from collections.abc import Iterator
from pathlib import Path

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_limit(mount: Path = _MOUNT, membership: Path = _MEMBERSHIP) -> float:
    """The tightest CPU quota, in cores."""
    limit = math.inf
    for folder in _folders("cpu", mount, membership):
        version_1 = f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (read(folder / "cpu.max") or version_1).partition(" ")
        if quota.isdecimal() and period.isdecimal():
            limit = min(limit, int(quota) / int(period))
    return limit


def memory_room(mount: Path = _MOUNT, membership: Path = _MEMBERSHIP) -> float:
    """The bytes left under the tightest memory limit. Page cache is reclaimable, so it is free."""
    room = math.inf
    for folder in _folders("memory", mount, membership):
        limit = read(folder / "memory.max") or read(folder / "memory.limit_in_bytes")
        used = read(folder / "memory.current") or read(folder / "memory.usage_in_bytes")
        if limit.isdecimal() and used.isdecimal():
            stats = dict(line.split()[:2] for line in read(folder / "memory.stat").splitlines())
            cached = sum(
                int(stats.get(f"total_{name}", stats.get(name, 0)))
                for name in ("active_file", "inactive_file")
            )
            room = min(room, int(limit) - int(used) + cached)
    return room


def read(path: Path) -> str:
    """The text of a kernel file, or an empty string if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _folders(controller: str, mount: Path, membership: Path) -> Iterator[Path]:
    """The folders of this process's control group and of all its ancestors, for one controller."""
    for line in read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (mount / controllers / folder for folder in (group, *group.parents))
