"""The copying side of `local`: it maps a peer's memory, and follows it as it changes."""

import logging
import os
import threading
from collections.abc import Sequence

import numpy as np

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Device, cuda
from kvferry.memory.checksum import Sums
from kvferry.memory.spans import Pieces, Span, as_pieces
from kvferry.transport.backend import Backend
from kvferry.transport.frames import MAX_FDS, FrameError
from kvferry.transport.geometry import AddressTable, Backing, Geometry, TransferError
from kvferry.transport.handshake import LinkError, Place, peer_credentials
from kvferry.transport.link import LinkSocket
from kvferry.transport.local.board import BoardView
from kvferry.transport.local.cross_memory import copy_across
from kvferry.transport.local.mappings import Mapping, make_mapping
from kvferry.transport.messages import Adopted, Export, ExportBoard, Ok
from kvferry.transport.tcp import StreamPeer
from kvferry.transport.transfer import Copy, TransferOp

logger = logging.getLogger(__name__)

_MIN_CROSS_MEMORY_BYTES = 2048
"""The kernel pins each remote piece on its own, so smaller ones are faster through the socket."""
_MAPPED_AT_ONCE_BYTES = 1 << 30
"""Faulting host memory in keeps a worker busy, which other peers' copies may be waiting for."""


class _View:
    """The memory on one of the peer's devices, as the kernels on one of ours see it."""

    def __init__(self) -> None:
        self.mappings: dict[int, Mapping] = {}
        self.table: AddressTable | None = None
        """None until the mappings have caught up with the geometry."""


class LocalPeer(StreamPeer):
    """Each copy takes the first way that works: a mapping, the system's calls, the socket."""

    def __init__(self, backend: Backend, link: LinkSocket, place: Place) -> None:
        super().__init__(backend, link, place)
        self._views: dict[tuple[Device, Device], _View] = {}
        self._launching = threading.Lock()
        """Held by a caller's thread while it launches, so that nothing is unmapped under it."""
        self._board: BoardView | None = None
        self._pid = 0
        self._cross_memory_error: str | None = None

    def launch(self, op: TransferOp, plan: Sequence[Copy]) -> list[Sums] | None:
        with self._launching:
            if self.lost is not None or self._is_stale():
                return None
            mapped = []
            for copy in plan:
                if not copy.local_device.is_cuda:
                    return None
                if (found := self._translate(copy, copy.local_device)) is None:
                    return None
                mapped.append(found)
            sums: list[Sums] = []
            try:
                for copy, found in zip(plan, mapped, strict=True):
                    write = op is TransferOp.WRITE
                    sums.append(self._copy_mapped(write, copy, copy.local_device, *found))
            except BaseException:
                for launched in sums:
                    launched.wait()
                raise
            return sums

    def has_lease(self, lease: int) -> bool:
        board = self._board
        return board is not None and board.shows(lease) and not self._is_stale()

    async def _copy(self, write: bool, copy: Copy) -> int:
        if (device := self._kernel_device(copy)) is not None:
            await self._catch_up(self.geometry, device, copy.remote_device)
            if (found := self._translate(copy, device)) is not None:
                return await self._home.run(self._copy_mapped, write, copy, device, *found)
        self.geometry.check(copy.remote_device, copy.remote, "remote")
        if copy.local_device == copy.remote_device == HOST:
            if (
                self._cross_memory_error is None
                and copy.local is not None
                and (pieces := as_pieces(copy.local, copy.remote, _MIN_CROSS_MEMORY_BYTES))
            ):
                return await self._home.loop.work(self._copy_across, write, copy.local, pieces)
        elif not (copy.local_device.is_cuda and copy.remote_device.is_cuda):
            self._note_detour("a GPU reaches only host memory that is pinned, or a peer's pool")
        return await super()._copy(write, copy)

    def _translate(self, copy: Copy, device: Device) -> tuple[Span, int] | None:
        """The remote side at our addresses, if all of it is mapped for a device's kernels."""
        view = self._views.get((device, copy.remote_device))
        table = None if view is None else view.table
        found = None if table is None else table.translate(copy.remote)
        return None if isinstance(found, int) else found

    def _copy_mapped(
        self, write: bool, copy: Copy, device: Device, remote: Span, shift: int
    ) -> Sums:
        copier = self._home.copier(device)
        with self._home.using(copy.local_device, copy.local):
            if not write:
                return copier.copy_span(copy.local, remote, (0, shift))
            assert copy.local is not None
            return copier.copy_span(remote, copy.local, (shift, 0))

    def _copy_across(self, write: bool, local: Span, pieces: tuple[Pieces, Pieces]) -> int:
        with self._home.using(HOST, local):
            copy_across(self._pid, *pieces, write=write)
            return self._home.copier(HOST).checksum(local)

    def _kernel_device(self, copy: Copy) -> Device | None:
        """The device of ours whose kernels can reach the local side, and hope to map the remote."""
        if copy.local_device.is_cuda or not copy.remote_device.is_cuda:
            return copy.local_device
        if copy.local is None:
            return None
        try:
            index = min(copy.remote_device.index, cuda.call("cuDeviceGetCount") - 1)
            with cuda.context(index):
                pinned = AddressTable(
                    (extent.start, extent.end, 0)
                    for extent in self._home.registry.geometry.extents
                    if extent.device == HOST
                    if cuda.is_pinned(extent.start) and cuda.is_pinned(extent.end - 1)
                )
        except cuda.CudaError:
            return None
        return None if isinstance(pinned.translate(copy.local), int) else Device("cuda", index)

    def _is_stale(self, geometry: Geometry | None = None) -> bool:
        board = self._board
        return board is None or board.generation != (geometry or self.geometry).generation

    async def _adopt(self, geometry: Geometry, backend: bytes) -> None:
        if self._board is None:
            await self._get_acquainted()
        if self._cross_memory_error is not None and _has_plain_host_memory(geometry):
            self._note_detour(self._cross_memory_error)
        await self._home.loop.work(self._unmap_all_but, geometry)
        kept = (chunk_id for backing in geometry.backings for chunk_id in backing.chunk_ids)
        await self.link.ask(Adopted(tuple(kept)), Ok)
        # Map ahead of use, for the pairs of devices that have been used or are likely to be.
        ours = {extent.device for extent in self._home.registry.geometry.extents}
        theirs = {backing.device for backing in geometry.backings}
        likely = {(our, their) for our in ours for their in theirs if our.kind == their.kind}
        for device, remote_device in likely | set(self._views):
            await self._catch_up(geometry, device, remote_device)

    async def _drop(self) -> None:
        await super()._drop()
        await self._home.loop.work(self._unmap_all_but, Geometry())
        self._board = None
        self.link.send(Adopted(()))  # the link may go on, for another transport

    async def _get_acquainted(self) -> None:
        async with self.link.asking(ExportBoard(), Ok) as (reply, fds):
            if len(fds) != 1 or self.link.socket is None:
                raise FrameError(f"the peer's board came with {len(fds)} file descriptors")
            try:
                self._board = BoardView(fds[0])
                self._pid, _ = peer_credentials(self.link.socket)
            except OSError as error:
                raise TransferError(f"cannot map the peer's board: {error}") from error
        scratch, one = np.zeros(1, np.uint8), np.array([1])
        try:
            here, there = np.array([scratch.ctypes.data]), np.array([reply.address])
            copy_across(self._pid, Pieces(here, one), Pieces(there, one), write=False)
        except TransferError as error:
            self._cross_memory_error = str(error)

    def _unmap_all_but(self, geometry: Geometry) -> None:
        with self._launching:
            for view in self._views.values():
                view.table = None
        backings = {backing.base: backing for backing in geometry.backings}
        for (device, _), view in self._views.items():
            self._home.copier(device).synchronize()
            kept = view.mappings.items()
            view.mappings = {base: each for base, each in kept if each.keep(backings.get(base))}

    async def _catch_up(self, geometry: Geometry, device: Device, remote_device: Device) -> None:
        view = self._views.setdefault((device, remote_device), _View())
        if view.table is not None:
            return
        for backing in geometry.backings:
            if backing.device == remote_device:
                mapping = view.mappings.setdefault(backing.base, make_mapping(backing, device))
                try:
                    await self._extend(mapping, backing)
                except LinkError:
                    raise
                except (KVFerryError, OSError, OverflowError) as error:
                    if not self._is_stale(
                        geometry
                    ):  # else the chunk has just gone, and news follows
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

    async def _extend(self, mapping: Mapping, backing: Backing) -> None:
        work, missing = self._home.loop.work, mapping.missing(backing)
        if backing.kind == "allocation" and self._pid == os.getpid():
            await work(mapping.extend, missing, (), None)  # CUDA opens no handle of its own process
            return
        count = max(min(_MAPPED_AT_ONCE_BYTES // backing.chunk_sizes[0], MAX_FDS), 1)
        for first in range(0, len(missing), count):
            chunks = missing[first : first + count]
            request = Export(backing.base, tuple(chunk_id for chunk_id, _ in chunks))
            async with self.link.asking(request, Ok) as (reply, fds):
                await work(mapping.extend, chunks, fds, reply.handle)

    def _note_detour(self, reason: str) -> None:
        if reason not in self.detours:
            self.detours.append(reason)
            logger.warning("copies with process %d go through a socket: %s", self._pid, reason)


def _has_plain_host_memory(geometry: Geometry) -> bool:
    """Host memory outside pools, which cannot be mapped."""
    extents = (extent for extent in geometry.extents if extent.device == HOST)
    return any(geometry.dram_regions.lookup(extent.start) is None for extent in extents)
