"""The side of `nixl` that starts transfers: directly, or through staging slots."""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from kvferry.errors import KVFerryError
from kvferry.memory import Device
from kvferry.memory.spans import Pieces, Span, as_pieces
from kvferry.transport import frames, messages
from kvferry.transport.backend import Peer, run_concurrently
from kvferry.transport.cutting import Table, cut_pairs
from kvferry.transport.geometry import Geometry
from kvferry.transport.handshake import Place, progress_within
from kvferry.transport.link import LinkSocket
from kvferry.transport.loop import uninterrupted
from kvferry.transport.messages import Borrow, Ok, Return
from kvferry.transport.nixl.library import Metadata, host_id
from kvferry.transport.nixl.staging import slot_bytes
from kvferry.transport.transfer import Copy

if TYPE_CHECKING:
    from kvferry.transport.nixl.target import NixlBackend

_PARTS_IN_FLIGHT = 2
"""While one part travels, the next is gathered. A stalled peer can tie up this many slots."""

_reservation_ids = itertools.count()
_METADATA = msgspec.msgpack.Decoder(Metadata)


class NixlPeer(Peer):
    """Copies large pieces directly. Other copies go through a staging slot on each side."""

    def __init__(self, backend: "NixlBackend", link: LinkSocket, place: Place) -> None:
        super().__init__(backend, link, place)
        self._nixl, self._slots = backend.nixl, backend.own_slots
        self._metadata = Metadata("", b"", b"")

    async def _adopt(self, geometry: Geometry, backend: bytes) -> None:
        self._metadata = frames.decode(_METADATA, backend)

    async def _drop(self) -> None:
        await self._nixl.disconnect(self._metadata.agent, self)

    async def _copy(self, write: bool, copy: Copy) -> int:
        home = self._home
        # There is no board across hosts, so we must ask whether the geometry has changed.
        if hazard := (await self._refresh_before_copy()).hazard:
            self._note_detour(hazard)  # the owner checks each part that it stages
        self.geometry.check(copy.remote_device, copy.remote, "remote")
        descs = None if hazard else await home.loop.work(self._direct_descs, copy)
        if descs is None:
            await self.refresh(staging_device=copy.remote_device)
            parts = copy.parts(min(slot_bytes(copy.local_device), slot_bytes(copy.remote_device)))
            async with self._nixl.connected(self._metadata, self):
                return await run_concurrently(
                    [self._stage(write, parts) for _ in range(_PARTS_IN_FLIGHT)]
                )
        async with self._nixl.connected(self._metadata, self):
            # There is no deadline, because NIXL cannot stop a transfer. The caller may reuse its
            # memory only once the transfer has really ended.
            await uninterrupted(self._move(write, copy, *descs))
        await self.refresh()  # the caller checks that no memory left in mid-transfer
        if copy.local is None or isinstance(copy.local, Pieces):
            return 0
        return await home.run_kernel(home.checksum, copy.local_device, copy.local)

    def _must_stage(self, copy: Copy) -> bool:
        # Within a host UCX cannot share VMM memory, and falls back to a path 300 times slower.
        return self._metadata.host_id == host_id() and (
            _is_vmm(copy.local_device, copy.local, self._home.registry.geometry)
            or _is_vmm(copy.remote_device, copy.remote, self.geometry)
        )

    def _min_direct_bytes(self, copy: Copy) -> int:
        """The average piece size below which staging is cheaper than NIXL's cost for each piece."""
        return 1 << 20 if copy.local_device.is_cuda or copy.remote_device.is_cuda else 32 << 10

    def _direct_descs(self, copy: Copy) -> tuple[Table, Table] | None:
        """Descriptors for a direct copy, merged and cut at chunk edges, or None to stage it."""
        if copy.local is None or self._must_stage(copy):
            return None
        ours, theirs = self._home.registry.geometry.regions, self.geometry.regions
        min_bytes = self._min_direct_bytes(copy)
        # Small rows are rejected before they are expanded into pieces. Small pieces are judged
        # below, because coalescing may make them large enough.
        pieces = as_pieces(
            copy.local, copy.remote, 0 if isinstance(copy.local, Pieces) else min_bytes
        )
        if pieces is None:
            return None
        local, remote = _descs(pieces[0], copy.local_device), _descs(pieces[1], copy.remote_device)
        local, remote = cut_pairs(local, remote, ours.table, theirs.table, coalesce=True)
        is_worth_staging = len(local) > 1 and copy.local.size_bytes < min_bytes * len(local)
        return None if is_worth_staging else (local, remote)

    async def _stage(self, write: bool, parts: Iterator[Copy]) -> int:
        """Stage parts one after another. Concurrent calls share the iterator, and so the work."""
        return sum([await self._stage_part(write, part) for part in parts])

    async def _stage_part(self, write: bool, part: Copy) -> int:
        """Gather a part into a slot on one side, move it to a slot on the other, and scatter it."""
        home, device, size = self._home, part.local_device, part.remote.size_bytes
        span, reservation = messages.encode_span(part.remote), next(_reservation_ids)
        moving, has_moved = None, False
        slot = await self._slots.take(device, home.timeout_s)
        try:
            if write:
                checksum = await home.run_kernel(home.gather, device, part.local, slot, "local")
            reply = await self.link.ask(
                Borrow(reservation, part.remote_device, None if write else span), Ok
            )
            ours = np.array([[slot, size, device.index]], np.uint64)
            theirs = np.array([[reply.address % 2**64, size, part.remote_device.index]], np.uint64)
            moving = self._move(write, part, ours, theirs)
            async with progress_within(home.timeout_s):
                await asyncio.shield(moving)
            has_moved = True
            await self.link.ask(Return(reservation, span if write else None), Ok)
            if not write:
                packed = part.remote.packed(slot)
                checksum = await home.run_kernel(home.scatter, device, part.local, packed, "local")
        finally:
            if has_moved:
                self._slots.give_back(device, slot)
            else:
                # NIXL can touch only the two slots now, so the caller need not wait for it.
                home.loop.start(self._release_slots(moving, device, slot, reservation))
        return checksum

    async def _release_slots(
        self, moving: asyncio.Task[None] | None, device: Device, slot: int, reservation: int
    ) -> None:
        """After a failure, release both sides' slots once NIXL has finished with them."""
        if moving is not None:
            await asyncio.gather(moving, return_exceptions=True)
        self._slots.give_back(device, slot)
        with suppress(KVFerryError):
            await self.link.ask(Return(reservation, None), Ok)

    def _move(self, write: bool, copy: Copy, local: Table, remote: Table) -> asyncio.Task[None]:
        sides = (copy.local_device, local), (copy.remote_device, remote)
        return self._nixl.move(write, *sides, self._metadata.agent)


def _descs(pieces: Pieces, device: Device) -> Table:
    columns = pieces.addresses, pieces.lengths, np.full(len(pieces.lengths), device.index)
    return np.column_stack(columns).view(np.uint64)


def _is_vmm(device: Device, span: Span | None, geometry: Geometry) -> bool:
    if span is None or not device.is_cuda:
        return False
    region = geometry.vram_regions.lookup(int(span.extents().addresses[0]))
    return region is not None and region.chunk_size > 0
