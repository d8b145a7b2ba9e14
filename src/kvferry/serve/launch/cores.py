"""Share this process's cores among workers."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from kvferry.memory import cgroups


class CoreShare(Struct, frozen=True):
    """Where one worker may run, and how many compute threads that is worth."""

    cores: tuple[int, ...]
    num_threads: int


def share_cores(num_workers: int) -> list[CoreShare]:
    """Divide the cores that affinity and cgroups leave to this process."""
    return divide_cores(_physical_cores(os.sched_getaffinity(0)), cgroups.cpu_limit(), num_workers)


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
        core = cgroups.read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        siblings[core or str(cpu)] = (*siblings.get(core, ()), cpu)
    return list(siblings.values())
