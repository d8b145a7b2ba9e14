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
        # Apart, so that two peers that read from each other cannot take all of both their slots.
        self.own_slots, self._lent_slots = StagingSlots(home), StagingSlots(home)
        self._loans: dict[tuple[LinkSocket, int], tuple[Device, asyncio.Task[int]]] = {}
        """Each task gives its loan's slot, once that has been taken and filled."""

    def changed(self, geometry: Geometry, backend: bytes = b"") -> None:
        super().changed(geometry, msgspec.msgpack.encode(self.nixl.register(geometry)))

    async def answer(self, link: LinkSocket, request: Request) -> Answer:
        if isinstance(request, Borrow):
            return Ok(address=await self._lend(link, request)), ()
        if isinstance(request, Return):
            await self._take_back(link, request.loan, request.span)
            return Ok(), ()
        if isinstance(request, Describe) and request.staging_device is not None:
            await self._lent_slots.prepare(request.staging_device)
        reply, _ = await super().answer(link, request)
        if isinstance(reply, Described):
            for extent, problem in self.home.registry.hazards(self.home.is_writable):
                return replace(reply, hazard=f"its memory at {extent.start:#x} {problem}"), ()
        return reply, ()

    def lost(self, link: LinkSocket) -> None:
        super().lost(link)
        for key in self._loans:
            if key[0] is link:
                self.home.loop.spawn(self._recall, *key)

    def close(self) -> None:
        self.own_slots.close()
        self._lent_slots.close()
        self.nixl.close()

    async def _lend(self, link: LinkSocket, request: Borrow) -> int:
        home, key = self.home, (link, request.loan)
        if key in self._loans or link.lost is not None:
            raise TransferError(f"loan {request.loan} cannot be made twice")
        if request.span is None and not home.is_writable:
            raise TransferError("a transceiver's memory can only be read")
        wire = request.span
        span = None if wire is None else self._read_span(request.device, wire, is_written=False)
        filling = home.loop.start(self._fill(request.device, span))
        self._loans[key] = request.device, filling
        slot = await filling
        # A late reader discards what it read, since its `Return` fails. A late writer's bytes
        # could land in the next borrower's part, so a writer's slot is never taken back.
        if span is not None:
            recall = partial(home.loop.spawn, self._recall, *key)
            asyncio.get_running_loop().call_later(home.timeout_s, recall)
        return slot

    async def _fill(self, device: Device, span: Span | None) -> int:
        slot = await self._lent_slots.take(device, self.home.timeout_s / 2)
        try:
            if span is not None:
                await self.home.run(self.home.gather, device, span, slot, "remote")
        except BaseException:
            self._lent_slots.give_back(device, slot)
            raise
        return slot

    async def _take_back(self, link: LinkSocket, loan: int, wire: WireSpan | None) -> None:
        if (link, loan) not in self._loans:
            raise TransferError(f"the staging slot was taken back after {self.home.timeout_s:g} s")
        device, filling = self._loans.pop((link, loan))
        slot = await filling
        try:
            if wire is not None:
                span = self._read_span(device, wire, is_written=True)
                await self.home.run(self.home.scatter, device, span, span.packed(slot), "remote")
        finally:
            self._lent_slots.give_back(device, slot)

    async def _recall(self, link: LinkSocket, loan: int) -> None:
        with suppress(KVFerryError):  # it has been returned meanwhile, or never got a slot
            await self._take_back(link, loan, None)

    def _read_span(self, device: Device, wire: WireSpan, is_written: bool) -> Span:
        span, size = messages.decode_span(wire), slot_bytes(device)
        if span.size_bytes > size:
            raise TransferError(f"a part of {span.size_bytes} bytes is over the slot's {size}")
        self.home.admit(device, span, "remote", is_written)
        return span
