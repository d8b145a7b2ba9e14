"""The memory that a node has registered, kept up to date as the pools behind it are resized."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from kvferry.memory import Device, Pool, cuda, plain
from kvferry.memory.address_table import touches
from kvferry.memory.backing import Backing, allocations_in, backing_of, merge_adjacent
from kvferry.memory.pool import find_pool
from kvferry.memory.spans import MAX_ADDRESS, Span
from kvferry.transport.descs import Hull, MemoryDescs, require_descs
from kvferry.transport.geometry import Extent, Geometry, TransferError


class _Entry(Struct, frozen=True):
    extent: Extent
    pool: Pool | None = None
    allocations: tuple[Backing, ...] = ()
    """For GPU memory outside our pools, the chunks that the driver reported at registration."""
    is_writable: bool = True


class Registry:
    """Keeps the registered ranges, and publishes a new `Geometry` whenever they change.

    A range in a pool may include addresses that have no memory yet. The geometry has only the part
    that does, and follows the pool as it grows and shrinks.
    """

    def __init__(self) -> None:
        self.geometry = Geometry()
        self.pools: set[Pool] = set()
        self._watchers: list[Callable[[Geometry], None]] = []
        self._entries: list[_Entry] = []
        self._update_lock = threading.RLock()
        self._users: list[int] = []
        """For each `using` block in progress, the generation that its span was checked against."""
        self.geometry_lock = threading.Lock()
        """While this is held the geometry cannot change, so no registered chunk is unmapped."""
        self._users_left = threading.Condition(self.geometry_lock)

    def watch(self, watcher: Callable[[Geometry], None]) -> None:
        """Call `watcher` with the current geometry, and later with each new one."""
        with self._update_lock:
            watcher(self.geometry)
            self._watchers.append(watcher)

    def add(self, descs: MemoryDescs) -> None:
        entries = [_make_entry(extent) for extent in _extents(descs)]
        with self._update_lock:
            before = self._entries
            try:
                self._replace(before + entries)
            except BaseException:
                self._replace(before)
                raise

    def remove(self, descs: MemoryDescs) -> None:
        with self._update_lock:
            entries = self._entries.copy()
            for extent in _extents(descs):
                entry = next((entry for entry in entries if entry.extent == extent), None)
                if entry is None:
                    length = extent.end - extent.start
                    raise ValueError(f"{extent.start:#x} with length {length} is not registered")
                entries.remove(entry)
            self._replace(entries)

    def clear(self) -> None:
        with self._update_lock:
            self._replace([])

    def check_allocated(self, device: Device, span: Span, side: str, is_written: bool) -> None:
        """Raise if the span touches non-pool memory that is freed, or read-only for a write."""
        for extent, problem in self.hazards(is_written, span.hull):
            if extent.device == device and touches(span, extent.start, extent.end):
                raise TransferError(f"{side} memory at {extent.start:#x} {problem}")

    def hazards(self, is_written: bool, hull: Hull | None = None) -> Iterator[tuple[Extent, str]]:
        """Yield each registered range that would crash a copy, with the reason.

        With a `hull`, only the ranges that overlap it are examined.
        """
        for entry in self._entries:
            extent = entry.extent
            if entry.pool is None and (
                not hull or (extent.start < hull[1] and hull[0] < extent.end)
            ):
                if not plain.is_allocated(extent.device, extent.start, extent.end):
                    yield extent, "has been freed while it was registered"
                elif is_written and not entry.is_writable:
                    yield extent, "is read-only"

    @contextmanager
    def using(self, device: Device, span: Span | None, side: str = "local") -> Iterator[None]:
        """Check a span, and delay any shrinking or deregistration until the block ends.

        Never wait on a peer inside the block, because a resize may be waiting for it.
        """
        with self.geometry_lock:
            geometry = self.geometry
            self._users.append(geometry.generation)
        try:
            if span is not None:
                geometry.check(device, span, side)
            yield
        finally:
            with self.geometry_lock:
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
        """Make a new geometry. If memory is going away, wait for the users of older ones first."""
        with self._update_lock:
            before, after = self.geometry, self._snapshot(self.geometry.generation + 1)
            has_shrunk = _merged((*before.extents, *after.extents)) != after.extents
            with self._users_left:
                self.geometry = after
                while has_shrunk and any(used < after.generation for used in self._users):
                    self._users_left.wait()
            for watcher in self._watchers:
                watcher(after)

    def _snapshot(self, generation: int) -> Geometry:
        by_pool = {pool: backing_of(pool) for pool in self.pools}
        extents = []
        for entry in self._entries:
            device, start, end = entry.extent.device, entry.extent.start, entry.extent.end
            if entry.pool is not None:
                end = min(end, entry.pool.base + by_pool[entry.pool].size_bytes)
            if start < end:
                extents.append(Extent(device, start, end))
        # An empty pool may be a closed one, whose addresses a newer pool has taken.
        pools = (backing for backing in by_pool.values() if backing.chunk_ids)
        others = merge_adjacent(each for entry in self._entries for each in entry.allocations)
        return Geometry(generation, _merged(extents), (*pools, *others))


def _extents(descs: MemoryDescs) -> Iterator[Extent]:
    require_descs(descs)
    for address, length, device_id in descs:
        if address + length > MAX_ADDRESS:
            raise ValueError(f"{address:#x} with length {length} is not an address of this process")
        if length:
            yield Extent(descs.device(device_id), address, address + length)


def _make_entry(extent: Extent) -> _Entry:
    device, start, end = extent.device, extent.start, extent.end
    if (pool := find_pool(start)) is not None:
        if end > pool.base + pool.reserved_bytes:
            raise ValueError(f"{start:#x} with length {end - start} runs past the end of its pool")
        entry, found_on = _Entry(extent, pool), pool.device
    elif device.is_cuda:
        entry = _Entry(extent, allocations=tuple(allocations_in(device, start, end)))
        found_on = cuda.device_at(start, device.index)
    else:
        return _Entry(extent, is_writable=plain.is_writable(start, end))
    if found_on != device:
        raise ValueError(f"{start:#x} is on {found_on}, not on {device}")
    return entry


def _merged(extents: Iterable[Extent]) -> tuple[Extent, ...]:
    merged: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: (str(extent.device), extent.start)):
        if merged and merged[-1].device == extent.device and extent.start <= merged[-1].end:
            merged[-1] = Extent(extent.device, merged[-1].start, max(merged[-1].end, extent.end))
        else:
            merged.append(extent)
    return tuple(merged)
