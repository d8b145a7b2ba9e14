"""The memory that an agent has registered, kept in step with the pools under it."""

import threading
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from kvferry.memory import Device, Pool
from kvferry.memory.pool import chunk_id_source, find_pool
from kvferry.memory.spans import Span
from kvferry.transport import plain_memory
from kvferry.transport.descs import MemoryDescs
from kvferry.transport.geometry import MAX_ADDRESS, Backing, Extent, Geometry, TransferError
from kvferry.transport.regions import allocations_in


class _Entry(Struct, frozen=True):
    extent: Extent
    pool: Pool | None = None
    allocations: tuple[Backing, ...] = ()
    """What the driver found under GPU memory that is not a pool of ours, chunk by chunk."""
    is_writable: bool = True


class Registry:
    """Registering any part of a pool, mapped or not, follows that pool as it grows and shrinks."""

    def __init__(self) -> None:
        self.geometry = Geometry()
        self.pools: set[Pool] = set()
        self._watchers: list[Callable[[Geometry], None]] = []
        self._entries: list[_Entry] = []
        self._changing = threading.RLock()
        self._users: list[int] = []
        """For each use under way, the generation that it was checked against."""
        self._users_lock = threading.Lock()
        self._users_left = threading.Condition(self._users_lock)

    def watch(self, watcher: Callable[[Geometry], None]) -> None:
        """Call it with the geometry now, and with each new one."""
        with self._changing:
            watcher(self.geometry)
            self._watchers.append(watcher)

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

    def check_allocated(self, device: Device, span: Span, side: str, is_written: bool) -> None:
        """Refuse a span whose memory is no pool, and has been freed or cannot be written."""
        hull = None
        for entry in self._entries:
            if entry.pool is None and entry.extent.device == device:
                hull = hull or span.hull or plain_memory.hull_of(span.extents())
                start, end = max(hull[0], entry.extent.start), min(hull[1], entry.extent.end)
                if start < end and not plain_memory.is_allocated(device, start, end):
                    problem = "has been freed while it was registered"
                elif start < end and is_written and not entry.is_writable:
                    problem = "is read-only"
                else:
                    continue
                raise TransferError(f"{side} memory at {entry.extent.start:#x} {problem}")

    def begin_use(self) -> Geometry:
        """Keep this geometry's memory from being taken away. Never wait on a peer meanwhile."""
        with self._users_lock:
            self._users.append(self.geometry.generation)
            return self.geometry

    def end_use(self, geometry: Geometry) -> None:
        with self._users_lock:
            self._users.remove(geometry.generation)
            if geometry is not self.geometry:
                self._users_left.notify_all()

    def using(self, device: Device, span: Span, side: str) -> "_Use":
        """A `with` block that checks a span, and uses its memory."""
        return _Use(self, device, span, side)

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
            for watcher in self._watchers:
                watcher(after)

    def _snapshot(self, generation: int) -> Geometry:
        by_pool = {pool: _pool_backing(pool) for pool in self.pools}
        allocations: dict[int, Backing] = {}
        extents = []
        for entry in self._entries:
            device, start, end = entry.extent.device, entry.extent.start, entry.extent.end
            if entry.pool is not None:
                end = min(end, entry.pool.base + by_pool[entry.pool].size_bytes)
            if start < end:
                extents.append(Extent(device, start, end))
            for allocation in entry.allocations:
                allocations.setdefault(allocation.base, allocation)
        # An empty pool may be a closed one, whose addresses a newer pool has taken.
        pools = (backing for backing in by_pool.values() if backing.chunk_ids)
        return Geometry(generation, _merged(extents), (*pools, *_joined(allocations.values())))


class _Use:
    """Not a generator, whose machinery would delay every launch."""

    __slots__ = ("_arguments", "_geometry", "_registry")

    def __init__(self, registry: Registry, device: Device, span: Span, side: str) -> None:
        self._registry = registry
        self._arguments = device, span, side

    def __enter__(self) -> None:
        self._geometry = self._registry.begin_use()
        try:
            self._geometry.check(*self._arguments)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._registry.end_use(self._geometry)


def _extents(descs: MemoryDescs) -> Iterator[Extent]:
    if not isinstance(descs, MemoryDescs):
        raise TypeError(f"memory is named by MemoryDescs, not by {type(descs).__name__}")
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
        return _Entry(extent, pool)
    if not device.is_cuda:
        return _Entry(extent, is_writable=plain_memory.is_writable(start, end))
    allocations = (
        Backing(device, kind, base, size, (next(chunk_id_source),), (size,))  # type: ignore[arg-type]
        for base, size, is_chunk in allocations_in(device.index, start, end - start)
        for kind in ["vmm" if is_chunk else "allocation"]
    )
    return _Entry(extent, allocations=tuple(allocations))


def _pool_backing(pool: Pool) -> Backing:
    ids = pool.chunk_ids
    sizes = (pool.chunk_size,) * len(ids)
    return Backing(pool.device, "pool", pool.base, pool.reserved_bytes, ids, sizes)


def _joined(allocations: Iterable[Backing]) -> Iterator[Backing]:
    """Adjacent chunks make one backing, so that a peer maps them side by side as they lie here."""
    runs: list[list[Backing]] = []
    for each in sorted(allocations, key=lambda each: each.base):
        last = runs[-1][-1] if runs else each
        is_alike = last.kind == each.kind == "vmm" and last.device == each.device
        if is_alike and last.base + last.size_bytes == each.base:
            runs[-1].append(each)
        else:
            runs.append([each])
    for run in runs:
        ids, sizes = (each.chunk_ids[0] for each in run), tuple(each.size_bytes for each in run)
        yield Backing(run[0].device, run[0].kind, run[0].base, sum(sizes), tuple(ids), sizes)


def _merged(extents: Iterable[Extent]) -> tuple[Extent, ...]:
    merged: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: (str(extent.device), extent.start)):
        if merged and merged[-1].device == extent.device and extent.start <= merged[-1].end:
            merged[-1] = Extent(extent.device, merged[-1].start, max(merged[-1].end, extent.end))
        else:
            merged.append(extent)
    return tuple(merged)
