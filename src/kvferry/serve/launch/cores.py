"""Share this process's cores among workers."""

import math
import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from msgspec import Struct


class CoreShare(Struct, frozen=True):
    """Where one worker may run, and how many compute threads that is worth."""

    cores: tuple[int, ...]
    num_threads: int


def share_cores(num_workers: int) -> list[CoreShare]:
    """Divide the cores that affinity and cgroups leave to this process."""
    return divide_cores(_physical_cores(os.sched_getaffinity(0)), cgroup_limit(), num_workers)


def divide_cores(
    cores: Sequence[tuple[int, ...]], limit: float, num_workers: int
) -> list[CoreShare]:
    """Give each worker a run of physical `cores`, each listed as its hardware threads.

    A cgroup's `limit` is a share of time, not a set of cores: it bounds the threads, and leaves
    the kernel free to place them. So does having more workers than cores.
    """
    usable = max(1, int(min(limit, len(cores))))
    edges = [usable * worker // num_workers for worker in range(num_workers + 1)]
    pin = num_workers <= usable == len(cores)
    return [
        CoreShare(sum(cores[start:end] if pin else cores, ()), max(1, end - start))
        for start, end in pairwise(edges)
    ]


def _physical_cores(cpus: set[int]) -> list[tuple[int, ...]]:
    siblings: dict[str, tuple[int, ...]] = {}
    for cpu in sorted(cpus):
        core = _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        siblings[core or str(cpu)] = (*siblings.get(core, ()), cpu)
    return list(siblings.values())


def cgroup_limit(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float:
    """The tightest CPU quota, in cores, on this process's cgroup or any above it."""
    limit = math.inf
    for folder in _cpu_cgroups(mount, membership):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(folder / "cpu.max") or version_1).partition(" ")
        if quota.isdecimal() and period.isdecimal():
            limit = min(limit, int(quota) / int(period))
    return limit


def _cpu_cgroups(mount: Path, membership: Path) -> Iterator[Path]:
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (mount / controllers / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
