"""The owner's side of `nixl`: it keeps NIXL's registrations current, and stages parts."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from kvferry.memory import Device
from kvferry.memory.spans import Span
from kvferry.transport import messages
from kvferry.transport.backend import Backend, Home
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.link import LinkSocket
from kvferry.transport.messages import Borrow, Describe, Described, Ok, Request, Return, WireSpan
from kvferry.transport.nixl.initiator import NixlPeer
from kvferry.transport.nixl.library import Nixl
from kvferry.transport.nixl.staging import StagingSlots, slot_bytes


@dataclass(eq=False)
class _Loan:
    device: Device
    slot: int | None = None
    """None while the slot is still being waited for or filled."""
    expiry: asyncio.TimerHandle | None = None


class NixlBackend(Backend):
    name = "nixl"
    peer_type = NixlPeer
    answers = (Borrow, Return)

    def __init__(self, home: Home) -> None:
        super().__init__(home)
        self.nixl = Nixl(home)
        # Apart, so that two peers that read from each other cannot take all of both their slots.
        self.own_slots, self._lent_slots = StagingSlots(home), StagingSlots(home)
        self._loans: dict[tuple[LinkSocket, int], _Loan] = {}

    def changed(self, geometry: Geometry, backend: bytes = b"") -> None:
        super().changed(geometry, msgspec.msgpack.encode(self.nixl.register(geometry)))

    async def describe(self, link: LinkSocket, request: Describe) -> Described:
        if request.staging_device is not None:
            self._require_memory_on(request.staging_device)
            await self._lent_slots.prepare(request.staging_device)
        return await super().describe(link, request)

    async def answer(self, link: LinkSocket, request: Request) -> tuple[Ok, Sequence[int]]:
        if isinstance(request, Borrow):
            return Ok(address=await self._lend(link, request)), ()
        assert isinstance(request, Return)
        await self._take_back(link, request)
        return Ok(), ()

    def lost(self, link: LinkSocket) -> None:
        super().lost(link)
        for key in [key for key in self._loans if key[0] is link]:
            self._free(self._loans.pop(key))

    def close(self) -> None:
        self.own_slots.close()
        self._lent_slots.close()
        self.nixl.close()

    async def _lend(self, link: LinkSocket, request: Borrow) -> int:
        home, device, key = self.home, request.device, (link, request.loan)
        self._require_memory_on(device)
        if key in self._loans or link.lost is not None:
            raise TransferError(f"loan {request.loan} cannot be made twice")
        if request.span is None and not home.is_writable:
            raise TransferError("a transceiver's memory can only be read")
        span = request.span and self._read_span(device, request.span, is_written=False)
        self._loans[key] = loan = _Loan(device)
        slot = None
        try:
            slot = await self._lent_slots.take(device, home.timeout_s / 2)
            if span is not None:
                await home.run(home.gather, device, span, slot, "remote")
            if self._loans.get(key) is not loan:
                raise TransferError("the loan was given up")
        except BaseException:
            if self._loans.get(key) is loan:
                del self._loans[key]
            self._free(_Loan(device, slot))
            raise
        loan.slot = slot
        # A late reader discards what it read, since its `Return` fails. A late writer's bytes
        # could land in the next borrower's part, so a writer's slot is never taken back.
        if span is not None:
            expire = asyncio.get_running_loop().call_later
            loan.expiry = expire(home.timeout_s, lambda: self._free(self._loans.pop(key)))
        return slot

    async def _take_back(self, link: LinkSocket, request: Return) -> None:
        if (loan := self._loans.pop((link, request.loan), None)) is None:
            raise TransferError(f"the staging slot was taken back after {self.home.timeout_s:g} s")
        if loan.expiry is not None:
            loan.expiry.cancel()
        try:
            if request.span is not None and loan.slot is not None:
                span = self._read_span(loan.device, request.span, is_written=True)
                packed = span.packed(loan.slot)
                await self.home.run(self.home.scatter, loan.device, span, packed, "remote")
        finally:
            self._free(loan)

    def _free(self, loan: _Loan) -> None:
        if loan.expiry is not None:
            loan.expiry.cancel()
        if loan.slot is not None:
            self._lent_slots.give_back(loan.device, loan.slot)

    def _read_span(self, device: Device, wire: WireSpan, is_written: bool) -> Span:
        span, size = messages.decode_span(wire), slot_bytes(device)
        if span.size_bytes > size:
            raise TransferError(f"a part of {span.size_bytes} bytes is over the slot's {size}")
        self.home.admit(device, span, "remote", is_written)
        return span

    def _require_memory_on(self, device: Device) -> None:
        if all(extent.device != device for extent in self.home.registry.geometry.extents):
            raise TransferError(f"{device} is outside registered memory")
