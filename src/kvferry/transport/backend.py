"""The base classes of the three transports.

A `Backend` is one transport in one node. It answers the peers that copy our memory. For each peer
whose memory we copy, it makes a `Peer`. `Home` is the state that all of a node's backends share.
"""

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
"""The deadline for a peer's first reply, before which it may have to start NIXL."""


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
        """The port that peers should dial for streams, or 0 for the same port as the link."""
        self.registry = Registry()
        self.copier: Callable[[Device], Copier] = functools.cache(
            functools.partial(Copier, own_stream=True)
        )
        self.loop = Loop(device)

    async def dial(self, place: Place, purpose: Purpose, try_unix: bool) -> socket.socket:
        return await dial(self.loop, place, purpose, self.key, self.timeout_s, try_unix)

    def gather(self, device: Device, span: Span, address: int, side: str) -> Sums:
        """Copy a span of registered memory into a contiguous buffer at `address`.

        Here and below, `side` is the word for this memory in error messages, such as "local".
        """
        with self.registry.using(device, span, side):
            return self.copier(device).copy_span(span.packed(address), span)

    def scatter(self, device: Device, span: Span | None, packed: Span, side: str) -> Sums:
        """Copy a contiguous buffer into registered memory. If `span` is None, only checksum it."""
        with self.registry.using(device, span, side):
            return self.copier(device).copy_span(span, packed)

    def checksum(self, device: Device, span: Span) -> Sums:
        with self.registry.using(device, span):
            return self.copier(device).copy_span(None, span)

    def check_writable(self) -> None:
        """Raise unless peers may write to our memory."""
        if not self.is_writable:
            raise TransferError("a transceiver's memory can only be read")

    def check_access(self, device: Device, span: Span, side: str, is_written: bool) -> None:
        """Check our side of a whole transfer, before its first byte moves."""
        if is_written and side == "remote":
            self.check_writable()
        self.registry.geometry.check(device, span, side)
        self.registry.check_allocated(device, span, side, is_written)

    async def run_kernel(self, kernel: Callable[..., Sums], *args: object) -> int:
        """Launch a kernel from a worker, and return its checksum.

        A cancelled task still waits for the kernel, which would otherwise go on touching memory.
        """
        launched: list[Sums] = []
        try:
            await self.loop.work(lambda: launched.append(kernel(*args)))
        finally:
            for sums in launched:
                await self.loop.ended(sums.event)
        return int(launched[0].values[0])


class Peer(ABC):
    """A remote process whose memory we copy, over one link and with one transport.

    Transfers with a peer run one at a time. Its coroutines run on the loop's thread.
    """

    def __init__(self, backend: "Backend", link: LinkSocket, place: Place) -> None:
        self.transport = backend.name
        self.link = link
        self.place = place
        self.geometry = Geometry(generation=-1)
        """The peer's registered memory, as of the last `refresh`."""
        self.lost: str | None = None
        """Why the peer can no longer be used, or None while it can."""
        self.detours: list[str] = []
        """The reasons why some of the peer's memory is copied by a slower path than usual."""
        self._home = backend.home
        self._geometry_before = self.geometry
        """The peer's memory when the current copy began."""
        self._stream_port = 0
        self._one_at_a_time = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing: asyncio.Task[None] | None = None

    def launch(self, op: TransferOp, plan: Sequence[Copy]) -> list[Sums] | None:
        """Try to queue a whole plan on the GPU from the calling thread, which may be any thread.

        Returns None, having queued nothing, if that would mean waiting. Use `transfer` then.
        """
        return None

    def start(
        self, work: Callable[..., Coroutine[Any, Any, _Result]], *args: object
    ) -> asyncio.Task[_Result]:
        """Run a coroutine once this peer's earlier ones have ended. Closing the peer cancels it."""

        async def run_exclusively() -> _Result:
            async with self._one_at_a_time:
                if self.lost is not None:
                    raise TransferError(self.lost)
                return await work(*args)

        task = self._home.loop.start(run_exclusively())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def transfer(
        self, op: TransferOp, plan: Sequence[Copy], notify: Notify | None = None
    ) -> int:
        """Carry out a plan, and return the checksum of its rows.

        Once this has returned, raised or been cancelled, nothing more touches local memory.
        """
        if self._is_stale():
            await self.refresh()
        checksum = 0
        for copy in plan:
            if copy.local is not None:
                self._home.check_access(
                    copy.local_device, copy.local, "local", op is TransferOp.READ
                )
            if copy.remote.size_bytes:
                self._geometry_before = self.geometry
                checksum += await self._copy(op is TransferOp.WRITE, copy)
                if self._is_stale():
                    await self.refresh()
                # If a host pool shrank during the copy, we read zeros and got no error.
                if self.geometry is not (before := self._geometry_before):
                    self.geometry.check_kept(before, copy.remote_device, copy.remote)
        if notify is not None:
            await self.link.ask(notify, Ok)
        return checksum

    def explain(self, task: asyncio.Task[Any]) -> str | None:
        """The reason why a finished task from `start` failed, or None if it succeeded."""
        if task.cancelled():
            return self.lost or CANCELLED
        if (error := task.exception()) is None:
            return None
        if not isinstance(error, KVFerryError):
            logger.error("a transfer failed", exc_info=error)
        return self.lost or str(error)

    def mark_lost(self, reason: str) -> str:
        """On any thread: refuse further transfers. Returns the first reason that was given."""
        self.lost = self.lost or reason
        return self.lost

    def close(self, reason: str) -> asyncio.Task[None]:
        """Cancel the peer's transfers. The returned task waits for them, then unmaps its memory."""

        async def drop_when_idle() -> None:
            async with self._one_at_a_time:
                await self._drop()

        if self._closing is None:
            self.mark_lost(reason)
            for task in self._tasks:
                task.cancel()
            self._closing = self._home.loop.start(drop_when_idle())
        return self._closing

    @abstractmethod
    async def _copy(self, write: bool, copy: Copy) -> int:
        """Carry out one copy of a plan, and return its checksum."""

    @abstractmethod
    async def _drop(self) -> None:
        """Release everything that was set up to reach the peer's memory."""

    async def _adopt(self, geometry: Geometry, backend: bytes) -> None:
        """Prepare for the peer's new geometry. `backend` is the blob from `Described.backend`."""
        return

    def _is_stale(self) -> bool:
        """Whether `geometry` is known to be out of date. Only `local` can tell without asking."""
        return False

    def _note_detour(self, reason: str) -> None:
        if reason not in self.detours:
            self.detours.append(reason)
            logger.warning("copies with a `%s` peer take a slower path: %s", self.transport, reason)

    async def _refresh_before_copy(self) -> Described:
        """Refresh before any bytes move. A change found here did not happen during the copy."""
        described = await self.refresh()
        self._geometry_before = self.geometry
        return described

    async def refresh(
        self, staging_device: Device | None = None, timeout_s: float = 0
    ) -> Described:
        """Ask the peer for its geometry, and adopt it if it has changed."""
        request = Describe(self.transport, self.geometry.generation, staging_device)
        described = await self.link.ask(request, Described, timeout_s)
        self._stream_port = described.stream_port
        if described.geometry is not None:
            await self._adopt(described.geometry, described.backend)
            self.geometry = described.geometry
        return described


class Backend:
    """One transport of one node. It answers requests, and makes a `Peer` for our own copies."""

    name: ClassVar[str]
    peer_type: type[Peer]

    def __init__(self, home: Home) -> None:
        self.home = home
        self.peers: dict[LinkSocket, Peer] = {}
        self._described = Described(Geometry())
        self._subscribers: set[LinkSocket] = set()
        """The links that have asked for our geometry, and so are told when it changes."""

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
        """On any thread: tell peers of our new geometry. `backend` is the transport's own data."""
        self._described = Described(geometry, backend, self.home.stream_port)
        for link in self._subscribers.copy():
            link.send(Changed(self.name))

    async def answer(self, link: LinkSocket, request: Request) -> Answer:
        """Answer a peer's request. A subclass handles its own kinds of request first."""
        if isinstance(request, Changed):
            if peer := self.peers.get(link):
                # If this fails, the next transfer tries again and reports it.
                peer.start(peer.refresh).add_done_callback(peer.explain)
            return Ok(), ()
        assert isinstance(request, Describe)
        if link.lost is None:
            self._subscribers.add(link)
        described = self._described
        if described.geometry and described.geometry.generation == request.known_generation:
            return Described(None, stream_port=described.stream_port), ()
        return described, ()

    def lost(self, link: LinkSocket) -> None:
        """Forget a link that has closed."""
        self._subscribers.discard(link)
        self.disconnect(link, f"the peer is gone: {link.lost}")

    def close(self) -> None:
        """Free the transport's resources. All links are closed before this is called."""
        return


async def run_concurrently(work: Sequence[Coroutine[Any, Any, int]]) -> int:
    """Run the parts of a copy concurrently, and add their checksums. A failure cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return sum(task.result() for task in tasks)
