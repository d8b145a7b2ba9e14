"""What the three transports have in common: the side that owns memory, and the side that copies."""

import asyncio
import functools
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

from kvferry.errors import KVFerryError
from kvferry.memory import Device
from kvferry.memory.checksum import Sums
from kvferry.memory.copier import Copier
from kvferry.memory.spans import Span
from kvferry.transport.address import Address
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.handshake import Place, Purpose, dial
from kvferry.transport.link import LinkSocket
from kvferry.transport.loop import Loop
from kvferry.transport.messages import Changed, Describe, Described, Notify, Ok, Refused, Request
from kvferry.transport.registry import Registry
from kvferry.transport.transfer import CANCELLED, Copy, TransferOp, as_seconds

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

Answer: TypeAlias = tuple[Ok | Described | Refused, Sequence[int]]
"""A reply, and the file descriptors that go with it."""

_FOREVER_S = 1e9
_BACKEND_START_S = 60.0
"""A peer may have to start NIXL before it answers the first request."""


class Home:
    """What the transports of one node share: its threads, its memory and its settings."""

    def __init__(
        self, key: bytes, timeout_s: float, address: Address, device: Device, is_writable: bool
    ) -> None:
        self.timeout_s = min(as_seconds(timeout_s), _FOREVER_S)
        if self.timeout_s <= 0:
            raise ValueError(f"timeout_s must be a positive number of seconds, not {timeout_s}")
        self.key = key
        self.address = address
        self.device = device
        self.is_writable = is_writable
        """Whether peers may write to our memory. A transceiver only lets them read."""
        self.stream_port = 0
        self.registry = Registry()
        self.copier: Callable[[Device], Copier] = functools.cache(
            functools.partial(Copier, own_stream=True)
        )
        self.loop = Loop(device)

    async def dial(self, place: Place, purpose: Purpose, try_unix: bool) -> socket.socket:
        return await dial(self.loop, place, purpose, self.key, self.timeout_s, try_unix)

    def gather(self, device: Device, span: Span, address: int, side: str) -> Sums:
        """Copy registered memory into a buffer, end to end."""
        with self.registry.using(device, span, side):
            return self.copier(device).copy_span(span.packed(address), span)

    def scatter(self, device: Device, span: Span | None, packed: Span, side: str) -> Sums:
        """Copy a buffer into registered memory, or with no span only take its checksum."""
        with self.registry.using(device, span, side):
            return self.copier(device).copy_span(span, packed)

    def sum(self, device: Device, span: Span) -> Sums:
        with self.registry.using(device, span):
            return self.copier(device).copy_span(None, span)

    def admit(self, device: Device, span: Span, side: str, is_written: bool) -> None:
        """Check a whole transfer before its first byte moves."""
        if is_written and side == "remote" and not self.is_writable:
            raise TransferError("a transceiver's memory can only be read")
        self.registry.geometry.check(device, span, side)
        self.registry.check_allocated(device, span, side, is_written)

    async def run(self, kernel: Callable[..., Sums], *args: object) -> int:
        """Run a kernel from a worker, and wait for its checksum even if the task is cancelled."""
        launched: list[Sums] = []
        try:
            await self.loop.work(lambda: launched.append(kernel(*args)))
        finally:
            for sums in launched:
                await self.loop.ended(sums.event)
        return int(launched[0].values[0])


class Peer(ABC):
    """The other end of a link, as the side that copies sees it through one transport.

    Its transfers run one at a time. Its coroutines run on the loop.
    """

    def __init__(self, backend: "Backend", link: LinkSocket, place: Place) -> None:
        self.transport = backend.name
        self.link = link
        self.place = place
        self.geometry = Geometry(generation=-1)
        self.lost: str | None = None
        """Why the peer is of no more use."""
        self.detours: list[str] = []
        """Why some of its memory is reached by a slower path than the transport's best."""
        self._home = backend.home
        self._stream_port = 0
        self._one_at_a_time = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing: asyncio.Task[None] | None = None

    def launch(self, op: TransferOp, plan: Sequence[Copy]) -> list[Sums] | None:
        """On any thread: queue the whole plan on a GPU, or return None if that could block."""
        return None

    def start(
        self, work: Callable[..., Coroutine[Any, Any, _Result]], *args: object
    ) -> asyncio.Task[_Result]:
        """Run a coroutine after those started before it. Closing the peer cancels it."""

        async def in_turn() -> _Result:
            async with self._one_at_a_time:
                if self.lost is not None:
                    raise TransferError(self.lost)
                return await work(*args)

        task = self._home.loop.start(in_turn())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def transfer(
        self, op: TransferOp, plan: Sequence[Copy], notify: Notify | None = None
    ) -> int:
        """Returns the checksum of the plan's rows. However it ends, local memory is left alone."""
        if self._is_stale():
            await self.refresh()
        checksum = 0
        for copy in plan:
            if copy.local is not None:
                self._home.admit(copy.local_device, copy.local, "local", op is TransferOp.READ)
            if copy.remote.size_bytes:
                before = self.geometry
                checksum += await self._copy(op is TransferOp.WRITE, copy)
                if self._is_stale():
                    await self.refresh()
                if self.geometry is not before:  # a pool that has shrunk reads as zeros
                    self.geometry.check_kept(before, copy.remote_device, copy.remote)
        if notify is not None:
            await self.link.ask(notify, Ok)
        return checksum

    def explain(self, task: asyncio.Task[Any]) -> str | None:
        """Why a task from `start` has failed, if it has."""
        if task.cancelled():
            return self.lost or CANCELLED
        if (error := task.exception()) is None:
            return None
        if not isinstance(error, KVFerryError):
            logger.error("a transfer failed", exc_info=error)
        return self.lost or str(error)

    def close(self, reason: str) -> asyncio.Task[None]:
        """Cancel its transfers. The task ends once they have, and its memory is unmapped."""

        async def let_go() -> None:
            async with self._one_at_a_time:
                await self._drop()

        if self._closing is None:
            self.lost = self.lost or reason
            for task in self._tasks:
                task.cancel()
            self._closing = self._home.loop.start(let_go())
        return self._closing

    @abstractmethod
    async def _copy(self, write: bool, copy: Copy) -> int: ...

    @abstractmethod
    async def _drop(self) -> None:
        """Let go of the peer's memory for good."""

    async def _adopt(self, geometry: Geometry, backend: bytes) -> None:
        """Drop all that depends on the old geometry, and prepare for the new."""
        return

    def _is_stale(self) -> bool:
        """Whether the geometry has changed, where that shows without asking."""
        return False

    def _note_detour(self, reason: str) -> None:
        if reason not in self.detours:
            self.detours.append(reason)
            logger.warning("copies with a `%s` peer take a slower path: %s", self.transport, reason)

    async def refresh(
        self, staging_device: Device | None = None, timeout_s: float = 0
    ) -> Described:
        request = Describe(self.transport, self.geometry.generation, staging_device)
        described = await self.link.ask(request, Described, timeout_s)
        self._stream_port = described.stream_port
        if described.geometry is not None:
            await self._adopt(described.geometry, described.backend)
            self.geometry = described.geometry
        return described


class Backend:
    """One transport of one node. It answers the peers that copy our memory, and makes our own."""

    name: ClassVar[str]
    peer_type: type[Peer]

    def __init__(self, home: Home) -> None:
        self.home = home
        self.peers: dict[LinkSocket, Peer] = {}
        self._described = Described(Geometry())
        self._followers: set[LinkSocket] = set()

    async def connect(self, link: LinkSocket, place: Place) -> Peer:
        if link.lost is not None:
            raise TransferError(link.lost)
        self.peers[link] = peer = self.peer_type(self, link, place)
        try:
            await peer.start(peer.refresh, None, _BACKEND_START_S)
        except BaseException as error:
            self.disconnect(link, "it could not be reached")
            if isinstance(error, asyncio.CancelledError) and link.lost is not None:
                raise TransferError(link.lost) from None
            raise
        return peer

    def disconnect(self, link: LinkSocket, reason: str) -> None:
        if peer := self.peers.pop(link, None):
            peer.close(reason)

    def changed(self, geometry: Geometry, backend: bytes = b"") -> None:
        """On any thread: tell peers of a new geometry, with what the transport needs to use it."""
        self._described = Described(geometry, backend, self.home.stream_port)
        for link in self._followers.copy():
            link.send(Changed(self.name))

    async def answer(self, link: LinkSocket, request: Request) -> Answer:
        if isinstance(request, Changed):
            if peer := self.peers.get(link):
                # If this fails, the next transfer tries again and reports it.
                peer.start(peer.refresh).add_done_callback(peer.explain)
            return Ok(), ()
        assert isinstance(request, Describe)
        if link.lost is None:
            self._followers.add(link)
        described = self._described
        if described.geometry and described.geometry.generation == request.known_generation:
            return Described(None, stream_port=described.stream_port), ()
        return described, ()

    def lost(self, link: LinkSocket) -> None:
        self._followers.discard(link)
        self.disconnect(link, f"the peer is gone: {link.lost}")

    def close(self) -> None:
        """Free what the transport holds. No link is left by now."""
        return


async def together(work: Sequence[Coroutine[Any, Any, int]]) -> int:
    """Run the parts of a copy side by side, and add up their checksums. One failure ends all."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return sum(task.result() for task in tasks)
