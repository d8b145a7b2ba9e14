"""The importing side of `local`: it maps a peer's memory, follows its changes, and copies."""

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Device, cuda
from kvferry.memory.address_table import AddressTable
from kvferry.memory.backing import Backing
from kvferry.memory.checksum import Sums
from kvferry.memory.cross_memory import copy_across
from kvferry.memory.mappings import Mapping
from kvferry.memory.route import Stretch
from kvferry.memory.spans import Pieces, Span, as_pieces
from kvferry.transport.backend import Backend
from kvferry.transport.frames import MAX_FDS, FrameError
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.handshake import LinkError, Place, peer_credentials
from kvferry.transport.link import LinkSocket
from kvferry.transport.local.board import BoardView
from kvferry.transport.messages import Adopted, Export, ExportBoard, Ok
from kvferry.transport.tcp import StreamPeer
from kvferry.transport.transfer import Copy, TransferOp

if TYPE_CHECKING:
    from kvferry.memory.cuda_route import RouteCopier, RouteCopiers

_MIN_CROSS_MEMORY_BYTES = 2048
"""`process_vm_readv` has a fixed cost for each remote piece, so smaller pieces are faster through a
socket."""
_MAPPED_AT_ONCE_BYTES = 1 << 30
"""The most to map in one job. Faulting host memory in occupies a worker, which other peers' copies
may be waiting for."""


class LocalPeer(StreamPeer):
    """Copies by the first way that works: a mapping, `process_vm_readv`, or a stream connection."""

    def __init__(self, backend: Backend, link: LinkSocket, place: Place) -> None:
        super().__init__(backend, link, place)
        self._mappings: dict[Device, dict[int, Mapping]] = {}
        """By our device whose kernels use the mapping, and then by the peer's base address."""
        self._tables: dict[tuple[Device, Device], AddressTable] = {}
        """Translates the peer's addresses to our mappings, by our device and the peer's. A pair of
        devices has an entry only while its mappings are up to date with the geometry."""
        self._prepared: tuple[Geometry, RouteCopiers] | None = None
        """The prepared copiers, with the geometry of our own memory that they are valid for."""
        self._launching = threading.Lock()
        """Held by a caller's thread while it launches a copy, so that nothing is unmapped
        meanwhile."""
        self._board: BoardView | None = None
        self._pid = 0
        self._cross_memory_error: str | None = None
        """Why `process_vm_readv` does not work with this peer, or None if it does."""

    def launch(self, op: TransferOp, plan: Sequence[Copy]) -> list[Sums] | None:
        with self._launching:
            if self.lost is not None or self._is_stale():
                return None
            gpu_copies = (copy for copy in plan if copy.local_device.is_cuda)
            mapped = [
                found for copy in gpu_copies if (found := self._translate(copy, copy.local_device))
            ]
            if len(mapped) < len(plan):
                return None
            sums: list[Sums] = []
            try:
                for copy, found in zip(plan, mapped, strict=True):
                    sums.append(
                        self._copy_mapped(op is TransferOp.WRITE, copy, copy.local_device, *found)
                    )
            except BaseException:
                for launched in sums:
                    launched.wait()
                raise
            return sums

    def launch_stretches(self, plan: Sequence[Stretch], theirs: Device) -> "list[RouteCopier]":
        """Like `launch`, but for a hand-off's pages on the peer's device `theirs`.

        Returns the copiers that are running, or an empty list if nothing was launched.
        """
        home = self._home
        with self._launching, home.registry.geometry_lock:
            if self.lost is not None or self._is_stale() or not home.device.is_cuda:
                return []
            if self._prepared is None or self._prepared[0] is not home.registry.geometry:
                if (table := self._tables.get((home.device, theirs))) is None:
                    return []
                ours = home.registry.geometry
                copiers = home.copier(home.device).for_routes(ours.table_for(home.device), table)
                self._prepared = ours, copiers
            return self._prepared[1].launch(plan)

    def has_lease(self, lease: int) -> bool:
        """On any thread: whether the peer's board shows that a lease is still in force."""
        board = self._board
        return board is not None and board.shows(lease) and not self._is_stale()

    async def _copy(self, write: bool, copy: Copy) -> int:
        self.geometry.check(copy.remote_device, copy.remote, "remote")
        if (device := self._kernel_device(copy)) is not None:
            await self._map_missing(self.geometry, device, copy.remote_device)
            if (found := self._translate(copy, device)) is not None:
                return await self._home.run_kernel(self._copy_mapped, write, copy, device, *found)
        if copy.local_device == copy.remote_device == HOST:
            pieces = copy.local and as_pieces(copy.local, copy.remote, _MIN_CROSS_MEMORY_BYTES)
            if pieces and self._cross_memory_error is None:
                return await self._home.loop.work(self._copy_across, write, copy.local, pieces)
        elif not (copy.local_device.is_cuda and copy.remote_device.is_cuda):
            self._note_detour("a GPU reaches only host memory that is pinned, or a peer's pool")
        return await super()._copy(write, copy)

    def _translate(self, copy: Copy, device: Device) -> tuple[Span, int] | None:
        """The copy's remote span and a shift to our addresses, or None unless it is all mapped."""
        table = self._tables.get((device, copy.remote_device))
        found = None if table is None else table.translate(copy.remote)
        return None if isinstance(found, int) else found

    def _copy_mapped(
        self, write: bool, copy: Copy, device: Device, remote: Span, shift: int
    ) -> Sums:
        copier = self._home.copier(device)
        with self._home.registry.using(copy.local_device, copy.local):
            if copy.local is None or not write:
                return copier.copy_span(copy.local, remote, (0, shift))
            return copier.copy_span(remote, copy.local, (shift, 0))

    def _copy_across(self, write: bool, local: Span, pieces: tuple[Pieces, Pieces]) -> int:
        with self._home.registry.using(HOST, local):
            copy_across(self._pid, *pieces, write=write)
            return self._home.copier(HOST).checksum(local)

    def _kernel_device(self, copy: Copy) -> Device | None:
        """The device whose kernels could do the copy through a mapping, if there is one.

        A GPU can copy for local host memory only if that memory is pinned.
        """
        if copy.local_device.is_cuda or not copy.remote_device.is_cuda:
            return copy.local_device
        if copy.local is None or (device := cuda.device_in_use(copy.remote_device.index)) is None:
            return None
        with cuda.context(device.index):
            pinned = AddressTable(
                (extent.start, extent.end, 0)
                for extent in self._home.registry.geometry.extents
                if extent.device == HOST and cuda.is_pinned(extent.start, extent.end)
            )
        return None if isinstance(pinned.translate(copy.local), int) else device

    def _is_stale(self, geometry: Geometry | None = None) -> bool:
        board = self._board
        return board is None or board.generation != (geometry or self.geometry).generation

    async def _adopt(self, geometry: Geometry, backend: bytes) -> None:
        if self._board is None:
            await self._import_board()
        # Host memory outside pools has no region, and cannot be mapped.
        starts = (extent.start for extent in geometry.extents if extent.device == HOST)
        if self._cross_memory_error is not None and not all(map(geometry.regions.lookup, starts)):
            self._note_detour(self._cross_memory_error)
        used = set(self._tables)
        await self._home.loop.work(self._unmap_all_but, geometry)
        kept = (chunk_id for backing in geometry.backings for chunk_id in backing.chunk_ids)
        await self.link.ask(Adopted(tuple(kept)), Ok)
        # Map ahead of use, for the pairs of devices that have been used or are likely to be.
        ours = {extent.device for extent in self._home.registry.geometry.extents}
        theirs = {backing.device for backing in geometry.backings}
        likely = {(our, their) for our in ours for their in theirs if our.kind == their.kind}
        for device, remote_device in likely | used:
            await self._map_missing(geometry, device, remote_device)

    async def _drop(self) -> None:
        await super()._drop()
        await self._home.loop.work(self._unmap_all_but, Geometry())
        self._board = None
        self.link.send(Adopted(()))  # the link may go on, for another transport

    async def _import_board(self) -> None:
        """Map the peer's board, and test whether `process_vm_readv` works by reading one byte."""
        async with self.link.asking(ExportBoard(), Ok) as (reply, fds):
            if len(fds) != 1 or self.link.socket is None:
                raise FrameError(f"the peer's board came with {len(fds)} file descriptors")
            try:
                self._board = BoardView(fds[0])
                self._pid, _ = peer_credentials(self.link.socket)
            except (OSError, ValueError) as error:
                raise TransferError(f"cannot map the peer's board: {error}") from error
        scratch, one = np.zeros(1, np.uint8), np.array([1])
        try:
            here, there = np.array([scratch.ctypes.data]), np.array([reply.address])
            copy_across(self._pid, Pieces(here, one), Pieces(there, one), write=False)
        except KVFerryError as error:
            self._cross_memory_error = str(error)

    def _unmap_all_but(self, geometry: Geometry) -> None:
        with self._launching:
            self._tables, self._prepared = {}, None
        backings = {backing.base: backing for backing in geometry.backings}
        for device, mappings in self._mappings.items():
            self._home.copier(device).synchronize()
            for base in [base for base in mappings if not mappings[base].keep(backings.get(base))]:
                del mappings[base]

    async def _map_missing(self, geometry: Geometry, device: Device, remote_device: Device) -> None:
        """Map the peer's chunks on `remote_device` for our `device`, and build their table."""
        if (device, remote_device) in self._tables:
            return
        mappings, ranges = self._mappings.setdefault(device, {}), []
        for backing in geometry.backings:
            if backing.device != remote_device:
                continue
            mapping = mappings.setdefault(base := backing.base, Mapping(backing, device))
            try:
                await self._extend(mapping, backing)
            except LinkError:
                raise
            except (KVFerryError, OSError, OverflowError, ValueError) as error:
                # If the geometry is stale, the chunk has simply left its pool, and a `Changed` will
                # follow.
                if not self._is_stale(geometry):
                    self._note_detour(f"cannot map its memory on {device}: {error}")
            for extent in geometry.extents:
                start, end = max(extent.start, base), min(extent.end, base + mapping.size_bytes)
                if extent.device == remote_device and start < end:
                    ranges.append((start, end, mapping.address - base))
        self._tables[device, remote_device] = AddressTable(ranges)

    async def _extend(self, mapping: Mapping, backing: Backing) -> None:
        work, missing = self._home.loop.work, mapping.missing(backing)
        if backing.kind == "allocation" and self._pid == os.getpid():
            # CUDA cannot open an IPC handle in the process that made it, so use the address itself.
            await work(mapping.extend, missing, (), None)
            return
        count = max(min(_MAPPED_AT_ONCE_BYTES // backing.chunk_sizes[0], MAX_FDS), 1)
        for first in range(0, len(missing), count):
            chunks = missing[first : first + count]
            request = Export(backing.base, tuple(chunk.id for chunk in chunks))
            async with self.link.asking(request, Ok) as (reply, fds):
                await work(mapping.extend, chunks, fds, reply.handle)
