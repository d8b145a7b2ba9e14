"""The owner's side of the nixl agent: it keeps NIXL's registrations current, and stages parts."""

import threading

import msgspec

from kvferry.errors import KVFerryError
from kvferry.transport import messages
from kvferry.transport.channel import Channel, ChannelError, FrameError
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.messages import Borrow, Describe, Hello, Ok, Refused, Return, Stage
from kvferry.transport.nixl.lanes import Lanes, slot_bytes
from kvferry.transport.nixl.library import Nixl
from kvferry.transport.peer import Home
from kvferry.transport.service import Service

MAX_LENT_LANES = 2


class NixlService(Service):
    def __init__(self, home: Home, nixl: Nixl) -> None:
        super().__init__(home)
        self._nixl = nixl
        self._lanes = Lanes(home.registry, MAX_LENT_LANES)
        # A peer asks again, or stops watching, only once NIXL has ended its last transfer.
        self._has_moved_on: dict[str, threading.Event] = {}

    def changed(self, geometry: Geometry, backend: bytes = b"") -> None:
        super().changed(geometry, msgspec.msgpack.encode(self._nixl.register(geometry)))

    def close(self) -> None:
        self._lanes.close()

    def _answer(self, request: messages.Request, channel: Channel, hello: Hello) -> None:
        if not isinstance(request, Borrow):
            super()._answer(request, channel, hello)
            return
        if all(extent.device != request.device for extent in self._home.registry.geometry.extents):
            raise TransferError(f"{request.device} is outside registered memory")
        has_moved_on = self._next_turn(hello)
        lane = self._lanes.take(request.device, self._home.timeout_s / 2)
        is_returned = False
        try:
            channel.send(Ok(address=lane))
            self._serve_lane(request, lane, channel, hello)
            is_returned = True
        finally:
            # A reader that we gave up on will discard what it reads, since its `Return` fails.
            # A writer's bytes could still land in the next borrower's part.
            if request.write and not is_returned:
                channel.abort()
                has_moved_on.wait()
            self._lanes.give_back(request.device, lane)
        channel.send(Ok())

    def _welcome(self, hello: Hello) -> None:
        with self._lock:
            self._has_moved_on.setdefault(hello.borrower, threading.Event())

    def _forget(self, hello: Hello) -> None:
        with self._lock:
            if has_moved_on := self._has_moved_on.pop(hello.borrower, None):
                has_moved_on.set()

    def _next_turn(self, hello: Hello) -> threading.Event:
        with self._lock:
            if hello.borrower not in self._has_moved_on:
                raise TransferError("only a peer that watches this agent may borrow a lane")
            self._has_moved_on[hello.borrower].set()
            self._has_moved_on[hello.borrower] = turn = threading.Event()
            return turn

    def _serve_lane(self, loan: Borrow, lane: int, channel: Channel, hello: Hello) -> None:
        while not isinstance(request := channel.receive(messages.REQUESTS), Return):
            if isinstance(request, Describe):
                super()._answer(request, channel, hello)
            elif isinstance(request, Stage):
                try:
                    self._stage(loan, lane, request)
                    channel.send(Ok())
                except ChannelError:
                    raise
                except KVFerryError as error:
                    channel.send(Refused(str(error)))
            else:
                raise FrameError(f"expected Stage or Return, not {type(request).__name__}")

    def _stage(self, loan: Borrow, lane: int, request: Stage) -> None:
        span, size = messages.decode_span(request.span), slot_bytes(loan.device)
        if span.size_bytes > size:
            raise TransferError(f"a part of {span.size_bytes} bytes is over the slot's {size}")
        slot = span.packed(lane + request.slot * size)
        dst, src = (span, slot) if loan.write else (slot, span)
        with self._home.registry.using(loan.device, span, "remote"):
            sums = self._home.copier(loan.device).copy_span(dst, src)
        sums.wait()
