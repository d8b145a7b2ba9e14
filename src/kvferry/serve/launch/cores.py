"""Divides this process's cores among workers."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from kvferry.memory import cgroups


class CoreShare(Struct, frozen=True):
    """The CPUs on which one worker may run, and how many compute threads it should use."""

    cores: tuple[int, ...]
    num_threads: int


def share_cores(num_workers: int) -> list[CoreShare]:
    """Divide the cores that affinity and cgroups leave to this process."""
    return divide_cores(_physical_cores(os.sched_getaffinity(0)), cgroups.cpu_limit(), num_workers)


def divide_cores(
    cores: Sequence[tuple[int, ...]], limit: float, num_workers: int
) -> list[CoreShare]:
    """Give each worker consecutive physical `cores`, each of which is a tuple of hardware threads.

    `limit` is the cgroup's CPU quota, which is a share of time and not a set of cores. If it is
    below the number of cores, or if there are more workers than cores, every worker may run
    anywhere and only its number of threads is limited.
    """
    usable = max(1, int(min(limit, len(cores))))
    edges = [usable * worker // num_workers for worker in range(num_workers + 1)]
    bind = num_workers <= usable == len(cores)
    return [
        CoreShare(sum(cores[start:end] if bind else cores, ()), max(1, end - start))
        for start, end in pairwise(edges)
    ]


def _physical_cores(cpus: set[int]) -> list[tuple[int, ...]]:
    siblings: dict[str, tuple[int, ...]] = {}
    for cpu in sorted(cpus):
        core = cgroups.read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        siblings[core or str(cpu)] = (*siblings.get(core, ()), cpu)
    return list(siblings.values())
