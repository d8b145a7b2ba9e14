"""The owner's side of `nixl`: it keeps NIXL's registrations current, and stages parts."""

import asyncio
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from kvferry.errors import KVFerryError
from kvferry.memory import Device
from kvferry.memory.spans import Span
from kvferry.transport import messages
from kvferry.transport.backend import Answer, Backend, Home
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.link import LinkSocket
from kvferry.transport.messages import Borrow, Describe, Described, Ok, Request, Return, WireSpan
from kvferry.transport.nixl.initiator import NixlPeer
from kvferry.transport.nixl.library import Nixl
from kvferry.transport.nixl.staging import StagingSlots, slot_bytes


class NixlBackend(Backend):
    name = "nixl"
    peer_type = NixlPeer

    def __init__(self, home: Home) -> None:
        super().__init__(home)
        self.nixl = Nixl(home)
        # Our own copies and our peers' use separate slots. With one set, two nodes that read from
        # each other could each take all their own slots, and then wait for the other's.
        self.own_slots, self._peer_slots = StagingSlots(home), StagingSlots(home)
        self._reservations: dict[tuple[LinkSocket, int], tuple[Device, asyncio.Task[int]]] = {}
        """The slots that peers have reserved, by link and reservation id. Each task returns the
        slot's address once the slot has been taken and filled."""

    def changed(self, geometry: Geometry, backend: bytes = b"") -> None:
        super().changed(geometry, msgspec.msgpack.encode(self.nixl.register(geometry)))

    async def answer(self, link: LinkSocket, request: Request) -> Answer:
        if isinstance(request, Borrow):
            return Ok(address=await self._reserve(link, request)), ()
        if isinstance(request, Return):
            await self._release(link, request.loan, request.span)
            return Ok(), ()
        if isinstance(request, Describe) and request.staging_device is not None:
            await self._peer_slots.prepare(request.staging_device)
        reply, _ = await super().answer(link, request)
        if isinstance(reply, Described):
            for extent, problem in self.home.registry.hazards(self.home.is_writable):
                return replace(reply, hazard=f"its memory at {extent.start:#x} {problem}"), ()
        return reply, ()

    def lost(self, link: LinkSocket) -> None:
        super().lost(link)
        for key in self._reservations:
            if key[0] is link:
                self.home.loop.spawn(self._reclaim, *key)

    def close(self) -> None:
        self.own_slots.close()
        self._peer_slots.close()
        self.nixl.close()

    async def _reserve(self, link: LinkSocket, request: Borrow) -> int:
        """Reserve a slot for a peer, fill it if the peer is reading, and return its address."""
        home, key = self.home, (link, request.loan)
        if key in self._reservations or link.lost is not None:
            raise TransferError(f"staging reservation {request.loan} cannot be made twice")
        if request.span is None:
            home.check_writable()
        wire = request.span
        span = None if wire is None else self._read_span(request.device, wire, is_written=False)
        filling = home.loop.start(self._fill(request.device, span))
        self._reservations[key] = request.device, filling
        slot = await filling
        # A reader's slot is reclaimed after the timeout. That is safe because the reader's `Return`
        # then fails, and it discards what it read. A writer's slot has no timeout, because its late
        # bytes could overwrite the data of the slot's next user.
        if span is not None:
            reclaim = partial(home.loop.spawn, self._reclaim, *key)
            asyncio.get_running_loop().call_later(home.timeout_s, reclaim)
        return slot

    async def _fill(self, device: Device, span: Span | None) -> int:
        slot = await self._peer_slots.take(device, self.home.timeout_s / 2)
        try:
            if span is not None:
                await self.home.run_kernel(self.home.gather, device, span, slot, "remote")
        except BaseException:
            self._peer_slots.give_back(device, slot)
            raise
        return slot

    async def _release(self, link: LinkSocket, reservation: int, wire: WireSpan | None) -> None:
        """End a reservation. For a write, first scatter the slot into the span `wire`."""
        if (link, reservation) not in self._reservations:
            raise TransferError(f"the staging slot was taken back after {self.home.timeout_s:g} s")
        device, filling = self._reservations.pop((link, reservation))
        slot = await filling
        try:
            if wire is not None:
                span = self._read_span(device, wire, is_written=True)
                await self.home.run_kernel(
                    self.home.scatter, device, span, span.packed(slot), "remote"
                )
        finally:
            self._peer_slots.give_back(device, slot)

    async def _reclaim(self, link: LinkSocket, reservation: int) -> None:
        with suppress(KVFerryError):  # the slot was released meanwhile, or was never taken
            await self._release(link, reservation, None)

    def _read_span(self, device: Device, wire: WireSpan, is_written: bool) -> Span:
        span, size = messages.decode_span(wire), slot_bytes(device)
        if span.size_bytes > size:
            raise TransferError(f"a part of {span.size_bytes} bytes is over the slot's {size}")
        self.home.check_access(device, span, "remote", is_written)
        return span
