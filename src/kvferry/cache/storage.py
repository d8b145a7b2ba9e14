"""The memory and the files behind a cache, and the copies between them."""

from collections.abc import Callable
from contextlib import ExitStack, closing

import numpy as np
import numpy.typing as npt

from kvferry.cache.config import CacheConfig, Tier
from kvferry.cache.disk import ScratchFile
from kvferry.cache.sizing import TierPlan
from kvferry.memory import HOST, Device, Event, LayerGroup, Pool, cuda, granularity, make_pool
from kvferry.memory.host import host_array
from kvferry.memory.host_pool import HostPool

_STAGING_BYTES = 8 << 20


class Storage:
    """Owns each tier's memory, and copies pages by their numbers. It keeps no record of pages.

    `backings[tier_index][group]` is a pool, or on the disk tier a file. All start empty. Pages pass
    to and from a file through a staging buffer in host memory.
    """

    def __init__(
        self,
        device: Device,
        config: CacheConfig,
        groups: tuple[LayerGroup, ...],
        plans: list[TierPlan],
    ) -> None:
        # Imported here, so that a manager without a device loads no kernel compiler.
        from kvferry.memory.copier import Copier

        self.device = device
        self._gpu = device.index if device.is_cuda else None
        self._page_bytes = page_bytes = [
            group.page_bytes(config.tokens_per_page) for group in groups
        ]
        self._inline = Copier(device)
        self._background = Copier(device, own_stream=True)
        self.backings: list[list[Pool | ScratchFile]] = []
        self._pools: list[Pool] = []
        with ExitStack() as stack:
            for plan in plans:
                self.backings.append([self._open(plan, size, config, stack) for size in page_bytes])
            if plans[-1].tier is Tier.DISK:
                unit = granularity(HOST)
                size = -(-max(_STAGING_BYTES, *page_bytes) // unit) * unit
                pool = stack.enter_context(HostPool(size, size, self._gpu))
                pool.resize(1)
                self._staging = pool
                self._pools.append(pool)
            self._pools += [
                each for tier in self.backings for each in tier if isinstance(each, Pool)
            ]
            self._resources = stack.pop_all()

    def _open(
        self, plan: TierPlan, page_bytes: int, config: CacheConfig, stack: ExitStack
    ) -> Pool | ScratchFile:
        chunk_size = plan.chunk_for(page_bytes)
        if plan.tier is Tier.DISK:
            file = ScratchFile(config.disk_dir, page_bytes, chunk_size)
            return stack.enter_context(closing(file))
        reserved_bytes = max(plan.max_bytes // chunk_size, 1) * chunk_size
        if plan.tier is Tier.HOST:
            return stack.enter_context(HostPool(reserved_bytes, chunk_size, self._gpu))
        return stack.enter_context(make_pool(self.device, reserved_bytes, chunk_size))

    @property
    def device_pools(self) -> list[Pool]:
        return [pool for pool in self.backings[0] if not isinstance(pool, ScratchFile)]

    def belong_to(self, close_manager: Callable[[], None] | None) -> None:
        """Tie the pools to a manager: a user cannot shrink one, and closing one closes it too."""
        for pool in self._pools:
            pool.belong_to(close_manager)

    def wait(self, event: Event) -> None:
        # On a thread that never chose a device, the CUDA runtime would make a context on GPU 0.
        with cuda.context_for(self.device):
            event.synchronize()

    def warm_up(self) -> None:
        """Compile the copy kernel now, and not in the middle of some request's step."""
        for group, pool in enumerate(self.device_pools):
            self.wait(self._launch(group, pool, [0], pool, [0]))

    def copy(
        self, group: int, tier_index: int, sources: list[int], targets: list[int]
    ) -> Event | None:
        """Copy within one pool. On CUDA, the copy follows the current stream's work."""
        backing = self.backings[tier_index][group]
        if isinstance(backing, ScratchFile):
            backing.move(sources, targets)
            return None
        return self._launch(group, backing, sources, backing, targets)

    def clear(self, group: int, number: int) -> None:
        """Fill a device page with zeros. On CUDA, this follows the current stream's work."""
        size = self._page_bytes[group]
        address = self.device_pools[group].base + number * size
        if self._gpu is None:
            host_array(address, size).fill(0)
            return
        import torch

        with cuda.context(self._gpu):
            stream = torch.cuda.current_stream(self._gpu).cuda_stream
            cuda.call("cuMemsetD8Async", address, 0, size, stream)

    def transfer(
        self, group: int, source: int, sources: list[int], target: int, targets: list[int]
    ) -> list[int]:
        """Copy between two tiers and wait. Returns the positions in `sources` of corrupt pages."""
        origin, destination = self.backings[source][group], self.backings[target][group]
        if not isinstance(origin, ScratchFile) and not isinstance(destination, ScratchFile):
            self.wait(self._launch(group, origin, sources, destination, targets))
            return []
        corrupt: list[int] = []
        batch = self._staging.size_bytes // self._page_bytes[group]
        for start in range(0, len(sources), batch):
            part = slice(start, start + batch)
            if isinstance(origin, ScratchFile) and not isinstance(destination, ScratchFile):
                failed = self._read(group, origin, sources[part], destination, targets[part])
                corrupt += [start + position for position in failed]
            elif isinstance(destination, ScratchFile) and not isinstance(origin, ScratchFile):
                self._write(group, origin, sources[part], destination, targets[part])
        return corrupt

    def close(self) -> None:
        self.belong_to(None)
        self._resources.close()

    def _read(
        self, group: int, file: ScratchFile, sources: list[int], pool: Pool, targets: list[int]
    ) -> list[int]:
        staged = list(range(len(sources)))
        corrupt = [at for at in staged if not file.read(sources[at], self._staged(group, at))]
        self.wait(self._launch(group, self._staging, staged, pool, targets))
        return corrupt

    def _write(
        self, group: int, pool: Pool, sources: list[int], file: ScratchFile, targets: list[int]
    ) -> None:
        self.wait(self._launch(group, pool, sources, self._staging, list(range(len(sources)))))
        for at, number in enumerate(targets):
            file.write(number, self._staged(group, at))

    def _staged(self, group: int, number: int) -> memoryview:
        size = self._page_bytes[group]
        return host_array(self._staging.base + number * size, size).data

    def _launch(
        self, group: int, origin: Pool, sources: list[int], destination: Pool, targets: list[int]
    ) -> Event:
        size = self._page_bytes[group]

        def addresses(pool: Pool, numbers: list[int]) -> npt.NDArray[np.int64]:
            return pool.base + size * np.array(numbers, np.int64)

        lengths = np.full(len(sources), size, np.int64)
        copier = self._inline if origin is destination else self._background
        return copier.copy(addresses(destination, targets), addresses(origin, sources), lengths)
