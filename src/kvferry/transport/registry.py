"""The memory that an agent has registered, kept in step with the pools under it."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from kvferry.memory import Device, Pool
from kvferry.memory.pool import chunk_id_source, find_pool
from kvferry.memory.spans import Span
from kvferry.transport.descs import MemoryDescs
from kvferry.transport.geometry import MAX_ADDRESS, Backing, Extent, Geometry
from kvferry.transport.regions import VramRegionMap


class _Entry(Struct, frozen=True):
    extent: Extent
    pool: Pool | None
    allocations: tuple[Backing, ...]
    """What the driver found under GPU memory that is not a pool of ours."""


class Registry:
    """Registering any part of a pool, mapped or not, follows that pool as it grows and shrinks."""

    def __init__(self, on_change: Callable[[Geometry], None]) -> None:
        self.geometry = Geometry()
        self._on_change = on_change
        self._entries: list[_Entry] = []
        self.pools: set[Pool] = set()
        self._changing = threading.RLock()
        self._users: list[int] = []
        """For each use under way, the generation that it was checked against."""
        self._users_lock = threading.Lock()
        self._users_left = threading.Condition(self._users_lock)

    def add(self, descs: MemoryDescs) -> None:
        entries = [_make_entry(extent) for extent in _extents(descs)]
        with self._changing:
            before = self._entries
            try:
                self._replace(before + entries)
            except BaseException:
                self._replace(before)
                raise

    def remove(self, descs: MemoryDescs) -> None:
        with self._changing:
            entries = self._entries.copy()
            for extent in _extents(descs):
                entry = next((entry for entry in entries if entry.extent == extent), None)
                if entry is None:
                    length = extent.end - extent.start
                    raise ValueError(f"{extent.start:#x} with length {length} is not registered")
                entries.remove(entry)
            self._replace(entries)

    def clear(self) -> None:
        with self._changing:
            self._replace([])

    @contextmanager
    def using(self, device: Device, span: Span, side: str) -> Iterator[None]:
        """Check a span, and keep its memory from being taken away. Never wait on a peer inside."""
        with self._users_lock:
            geometry = self.geometry
            self._users.append(geometry.generation)
        try:
            geometry.check(device, span, side)
            yield
        finally:
            with self._users_lock:
                self._users.remove(geometry.generation)
                if geometry is not self.geometry:
                    self._users_left.notify_all()

    def _replace(self, entries: list[_Entry]) -> None:
        pools = {entry.pool for entry in entries if entry.pool is not None}
        for pool in pools - self.pools:
            pool.watch(self._publish)
        for pool in self.pools - pools:
            pool.unwatch(self._publish)
        self._entries, self.pools = entries, pools
        self._publish()

    def _publish(self) -> None:
        with self._changing:
            before, after = self.geometry, self._snapshot(self.geometry.generation + 1)
            has_shrunk = _merged((*before.extents, *after.extents)) != after.extents
            with self._users_left:
                self.geometry = after
                while has_shrunk and any(used < after.generation for used in self._users):
                    self._users_left.wait()
            self._on_change(after)

    def _snapshot(self, generation: int) -> Geometry:
        # An empty pool may be a closed one, whose addresses a newer pool has taken.
        by_pool = {pool: _pool_backing(pool) for pool in self.pools}
        backings = {each.base: each for each in by_pool.values() if each.size_bytes}
        extents = []
        for entry in self._entries:
            device, start, end = entry.extent.device, entry.extent.start, entry.extent.end
            if entry.pool is not None:
                end = min(end, entry.pool.base + by_pool[entry.pool].size_bytes)
            if start < end:
                extents.append(Extent(device, start, end))
            for allocation in entry.allocations:
                backings.setdefault(allocation.base, allocation)
        return Geometry(generation, _merged(extents), tuple(backings.values()))


def _extents(descs: MemoryDescs) -> Iterator[Extent]:
    for address, length, device_id in descs:
        if address + length > MAX_ADDRESS:
            raise ValueError(f"{address:#x} with length {length} is not an address of this process")
        if length:
            yield Extent(descs.device(device_id), address, address + length)


def _make_entry(extent: Extent) -> _Entry:
    device, start, end = extent.device, extent.start, extent.end
    pool = find_pool(start)
    if pool is not None:
        if pool.device != device:
            raise ValueError(f"{start:#x} is on {pool.device}, not on {device}")
        if end > pool.base + pool.reserved_bytes:
            raise ValueError(f"{start:#x} with length {end - start} runs past the end of its pool")
        return _Entry(extent, pool, ())
    # Chunk by chunk, so that two registrations in one reservation cannot describe it differently.
    allocations = [
        Backing(device, base, size, region.chunk_size, (next(chunk_id_source),))
        for region in VramRegionMap.detect(MemoryDescs.on(device, [(start, end - start)]))
        for size in [region.chunk_size or region.total_len]
        for base in range(region.base, region.end, size)
    ]
    return _Entry(extent, None, tuple(allocations))


def _pool_backing(pool: Pool) -> Backing:
    ids, chunk_size = pool.chunk_ids, pool.chunk_size
    return Backing(
        pool.device, pool.base, len(ids) * chunk_size, chunk_size, ids, pool.reserved_bytes
    )


def _merged(extents: Iterable[Extent]) -> tuple[Extent, ...]:
    merged: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: (str(extent.device), extent.start)):
        if merged and merged[-1].device == extent.device and extent.start <= merged[-1].end:
            merged[-1] = Extent(extent.device, merged[-1].start, max(merged[-1].end, extent.end))
        else:
            merged.append(extent)
    return tuple(merged)
