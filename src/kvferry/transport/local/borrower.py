"""The copying side of the local agent: it maps a peer's memory, and follows it as it changes."""

import logging
import mmap
import os
import sys
import threading
from collections.abc import Iterator

import numpy as np

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Device, cuda
from kvferry.memory.checksum import Sums
from kvferry.memory.spans import Pieces, as_pieces
from kvferry.transport.channel import ChannelError
from kvferry.transport.geometry import AddressTable, Backing, Geometry, TransferError
from kvferry.transport.listener import peer_credentials
from kvferry.transport.local.cross_memory import copy_across
from kvferry.transport.local.mappings import (
    CudaIpcMapping,
    CudaPoolMapping,
    HostPoolMapping,
    Mapping,
)
from kvferry.transport.messages import MAX_FDS, Adopted, Card, Export, ExportCounter, Ok
from kvferry.transport.peer import Home, Job
from kvferry.transport.regions import VramRegionMap
from kvferry.transport.tcp import StreamPeer
from kvferry.transport.transfer import Copy, TransferOp, TransferStatus

logger = logging.getLogger(__name__)

_MIN_CROSS_MEMORY_BYTES = 2048
"""The kernel pins each remote piece on its own, so smaller ones are faster through the socket."""


class _View:
    """The memory on one of the peer's devices, as the kernels on one of ours see it."""

    def __init__(self) -> None:
        self.mappings: dict[int, Mapping] = {}
        self.table: AddressTable | None = None
        """None until the mappings have caught up with the geometry."""


class LocalPeer(StreamPeer):
    """Each copy takes the first way that works: a mapping, the system's calls, the socket."""

    def __init__(self, home: Home, name: str, card: Card, regions: VramRegionMap) -> None:
        super().__init__(home, name, card, regions)
        self._views: dict[tuple[Device, Device], _View] = {}
        self._mapping_lock = threading.Lock()
        self._counter: mmap.mmap | None = None
        self._pid = 0
        self._cross_memory_error: str | None = None
        self._detours: dict[str, None] = {}

    @property
    def detours(self) -> list[str]:
        return list(self._detours)

    def submit(self, job: Job) -> None:
        if not self._launch_now(job):
            super().submit(job)

    def _launch_now(self, job: Job) -> bool:
        """Launch from the caller's thread if nothing can block: waking ours takes too long."""
        if job.notification is not None or not all(c.local_device.is_cuda for c in job.plan):
            return False
        if not self._mapping_lock.acquire(blocking=False):
            return False
        sums: list[Sums] = []
        try:
            if self.lost is not None or self._is_stale():
                return False
            for copy in job.plan:
                if (launched := self._copy_mapped(job.op, copy, copy.local_device)) is None:
                    break
                sums.append(launched)
            else:
                job.status.finish(sums)
                return True
        except TransferError as error:
            job.status.finish(sums, str(error))
            return True
        finally:
            self._mapping_lock.release()
        for pending in sums:  # our thread will do the whole plan, and answer only for its own
            pending.wait()
        return False

    def _copy(self, op: TransferOp, copy: Copy, status: TransferStatus) -> Sums:
        if (device := self._kernel_device(copy)) is not None:
            with self._mapping_lock:
                self._catch_up(self.geometry, device, copy.remote_device)
                if (sums := self._copy_mapped(op, copy, device)) is not None:
                    return sums
        self.geometry.check(copy.remote_device, copy.remote, "remote")
        if copy.local_device == copy.remote_device == HOST:
            if self._cross_memory_error is None and (
                pieces := as_pieces(copy.local, copy.remote, _MIN_CROSS_MEMORY_BYTES)
            ):
                with self._home.registry.using(HOST, copy.local, "local"):
                    copy_across(self._pid, *pieces, write=op is TransferOp.WRITE)
                    return Sums.of(self._home.copier(HOST).checksum(copy.local))
        elif not (copy.local_device.is_cuda and copy.remote_device.is_cuda):
            self._note_detour("a GPU reaches only host memory that is pinned, or a peer's pool")
        return super()._copy(op, copy, status)

    def _copy_mapped(self, op: TransferOp, copy: Copy, device: Device) -> Sums | None:
        view = self._views.get((device, copy.remote_device))
        if view is None or view.table is None:
            return None
        if isinstance(translated := view.table.translate(copy.remote), int):
            return None
        remote, shift = translated
        copier = self._home.copier(device)
        with self._home.registry.using(copy.local_device, copy.local, "local"):
            if op is TransferOp.READ:
                return copier.copy_span(copy.local, remote, (0, shift))
            return copier.copy_span(remote, copy.local, (shift, 0))

    def _kernel_device(self, copy: Copy) -> Device | None:
        """The device of ours whose kernels can reach the local side, and hope to map the remote."""
        if copy.local_device.is_cuda or not copy.remote_device.is_cuda:
            return copy.local_device
        geometry = self._home.registry.geometry
        geometry.check(HOST, copy.local, "local")
        try:
            device = Device(
                "cuda", min(copy.remote_device.index, cuda.call("cuDeviceGetCount") - 1)
            )
            with cuda.context(device.index):
                pinned = AddressTable(
                    (extent.start, extent.end, 0)
                    for extent in geometry.extents
                    if extent.device == HOST
                    if cuda.is_pinned(extent.start) and cuda.is_pinned(extent.end - 1)
                )
        except cuda.CudaError:
            return None
        return None if isinstance(pinned.translate(copy.local), int) else device

    def _is_stale(self) -> bool:
        assert self._counter is not None
        return int.from_bytes(self._counter[:8], sys.byteorder) > self.geometry.generation

    def _adopt(self, geometry: Geometry, backend: bytes) -> None:
        if self._counter is None:
            self._get_acquainted()
        if self._cross_memory_error is not None and _has_plain_host_memory(geometry):
            self._note_detour(self._cross_memory_error)
        with self._mapping_lock:
            self._unmap_all_but(geometry)
            kept = (chunk_id for backing in geometry.backings for chunk_id in backing.chunk_ids)
            self._ask(Adopted(tuple(kept)), Ok)
            # Map ahead of use, for the pairs of devices that have been used or are likely to be.
            ours = {extent.device for extent in self._home.registry.geometry.extents}
            theirs = {backing.device for backing in geometry.backings}
            likely = {(our, their) for our in ours for their in theirs if our.kind == their.kind}
            for device, remote_device in likely | set(self._views):
                self._catch_up(geometry, device, remote_device)

    def _drop(self) -> None:
        with self._mapping_lock:
            self._unmap_all_but(Geometry())
            if self._counter is not None:
                self._counter.close()

    def _get_acquainted(self) -> None:
        counter_address = self._ask(ExportCounter(), Ok).address
        for fd in self._receive_fds(1):
            self._counter = mmap.mmap(fd, mmap.PAGESIZE, prot=mmap.PROT_READ)
        self._pid, _ = peer_credentials(self._connected().socket)
        scratch, one = np.zeros(1, np.uint8), np.array([1])
        try:
            here, there = np.array([scratch.ctypes.data]), np.array([counter_address])
            copy_across(self._pid, Pieces(here, one), Pieces(there, one), write=False)
        except TransferError as error:
            self._cross_memory_error = str(error)

    def _unmap_all_but(self, geometry: Geometry) -> None:
        backings = {backing.base: backing for backing in geometry.backings}
        for (device, _), view in self._views.items():
            view.table = None
            self._home.copier(device).synchronize()
            kept = view.mappings.items()
            view.mappings = {base: each for base, each in kept if each.keep(backings.get(base))}

    def _catch_up(self, geometry: Geometry, device: Device, remote_device: Device) -> None:
        view = self._views.setdefault((device, remote_device), _View())
        if view.table is not None:
            return
        for backing in geometry.backings:
            if backing.device == remote_device:
                try:
                    if backing.base not in view.mappings:
                        view.mappings[backing.base] = self._open(backing, device)
                    view.mappings[backing.base].extend(backing)
                except ChannelError:
                    raise
                except (KVFerryError, OSError) as error:
                    if not self._is_stale():  # else the chunk has just gone, and more news follows
                        self._note_detour(f"cannot map its memory on {device}: {error}")
        view.table = AddressTable(
            (start, end, mapping.address - base)
            for base, mapping in view.mappings.items()
            for extent in geometry.extents
            for start, end in [
                (max(extent.start, base), min(extent.end, base + mapping.size_bytes))
            ]
            if extent.device == remote_device and start < end
        )

    def _open(self, backing: Backing, device: Device) -> Mapping:
        if not backing.device.is_cuda:
            return HostPoolMapping(backing, device, self._fetch_fds)
        if backing.reserved_bytes:
            return CudaPoolMapping(backing, device, self._fetch_fds)
        if self._pid == os.getpid():  # CUDA will not open a process's own handles
            return CudaIpcMapping(backing, device, None)
        handle = self._ask(Export(backing.base, backing.chunk_ids), Ok).handle
        return CudaIpcMapping(backing, device, handle)

    def _fetch_fds(self, base: int, chunk_ids: tuple[int, ...]) -> Iterator[int]:
        for first in range(0, len(chunk_ids), MAX_FDS):
            batch = chunk_ids[first : first + MAX_FDS]
            self._ask(Export(base, batch), Ok)
            yield from self._receive_fds(len(batch))

    def _receive_fds(self, count: int) -> Iterator[int]:
        fds = self._connected().receive_fds(count)
        try:
            yield from fds
        finally:
            for fd in fds:
                os.close(fd)

    def _note_detour(self, reason: str) -> None:
        if reason not in self._detours:
            self._detours[reason] = None
            logger.warning("copies with %s go through a socket: %s", self.name, reason)


def _has_plain_host_memory(geometry: Geometry) -> bool:
    """Host memory outside pools, which cannot be mapped."""
    extents = (extent for extent in geometry.extents if extent.device == HOST)
    return any(geometry.dram_regions.lookup(extent.start) is None for extent in extents)
