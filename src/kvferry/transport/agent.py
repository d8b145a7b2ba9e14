"""`TransferAgent`: the blocking, thread-safe interface to a `Node` that has one transport."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from kvferry.errors import KVFerryError
from kvferry.memory import HOST
from kvferry.transport import messages
from kvferry.transport.address import Address
from kvferry.transport.agent_desc import AgentDesc
from kvferry.transport.backend import Backend, Home, Peer
from kvferry.transport.descs import MemoryDescs
from kvferry.transport.frames import FrameError, decode
from kvferry.transport.geometry import TransferError
from kvferry.transport.handshake import Place, unix_name
from kvferry.transport.link import LinkSocket
from kvferry.transport.messages import Name, Notify
from kvferry.transport.node import LinkHandler, Node, warn_if_dropped
from kvferry.transport.regions import VramRegionMap
from kvferry.transport.transfer import Copy, TransferOp, TransferRequest, TransferStatus

MAX_UNREAD_NOTIFICATIONS = 4096

_DECODER = msgspec.msgpack.Decoder(messages.OnLink)


class Card(Struct, frozen=True):
    """How to reach an agent. This is the blob inside its `AgentDesc`."""

    version: Literal[1]
    """The version of this struct's format. The protocol has its own, which the handshake checks."""
    backend: Name
    life: Annotated[bytes, Meta(min_length=16, max_length=16)]
    """The agent's random id, which is different after a restart."""
    host: Name
    """A host name, or the name of a Unix socket if `port` is None."""
    port: int | None
    generation: int
    """The generation of the geometry that the `AgentDesc`'s regions were taken from."""


class _Remote(Struct, frozen=True):
    """A peer that has been loaded, with what its `AgentDesc` said."""

    peer: Peer
    card: Card
    regions: VramRegionMap


class _Mailbox(LinkHandler):
    """Keeps peers' notifications until they are read. Use it only under the node's lock."""

    def __init__(self) -> None:
        self._unread: deque[Notify] = deque()

    def heard(self, link: LinkSocket, message: Any) -> None:
        if not isinstance(message, Notify):
            raise FrameError(f"an agent does not expect {type(message).__name__}")
        if len(self._unread) >= MAX_UNREAD_NOTIFICATIONS:
            raise TransferError(f"{MAX_UNREAD_NOTIFICATIONS} notifications are still unread")
        self._unread.append(message)

    def take_all(self) -> dict[str, list[bytes]]:
        by_sender: dict[str, list[bytes]] = {}
        while self._unread:
            notify = self._unread.popleft()
            by_sender.setdefault(notify.sender, []).append(notify.payload)
        return by_sender


class TransferAgent(ABC):
    """Reads and writes the registered memory of other agents, and lets them do the same to its own.

    Make one with `make_transfer_agent`, and close it or use it in a `with` statement. Both sides
    call `register_memory`. One side sends the result of `get_local_agent_desc` to the other, which
    calls `load_remote_agent` and then `submit_transfer_requests`. The two agents must have the same
    backend. Peers learn of later registrations and pool resizes by themselves.

    Every method is thread-safe. A transfer is not ordered with any CUDA stream or any other
    transfer, so finish writing memory before you submit it. Registering, loading or submitting
    raises `KVFerryError` after `close`, or in a forked child.
    """

    def __init__(
        self, backend: str, name: str, key: bytes, address: Address, timeout_s: float
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"an agent's name is text, not {type(name).__name__}")
        if len(name) > 256:
            raise ValueError(f"an agent's name has at most 256 characters, not {len(name)}")
        name.encode()  # raises if the name cannot be sent as UTF-8
        self.backend = backend
        """The agent's transport: `"local"`, `"tcp"` or `"nixl"`."""
        self.name = name
        """The agent's own name. Peers see it as the sender of its notifications."""
        self._remotes: dict[str, _Remote] = {}
        self._mailbox, self._lock = _Mailbox(), threading.Lock()
        self._home = Home(key, timeout_s, address, HOST, is_writable=True)
        transports = {backend: self._backend_maker()}
        self._node = Node(self._home, transports, _DECODER, self._mailbox, self._lock)
        self._port = None
        try:
            self._backend = self._node.backend(backend)
            if backend == "local":
                self._node.listen_on_host()
            else:  # a `tcp` and a `nixl` agent can share one Address
                port = address.data_port and address.data_port + (backend == "nixl")
                self._port = self._node.listen_on_port(port)
        except BaseException:
            self._node.close()
            raise
        warn_if_dropped(self, self._node)

    def register_memory(self, descs: MemoryDescs) -> None:
        """Allow transfers, both this agent's and its peers', to read and write these ranges.

        A range in a kvferry pool follows the pool as it grows and shrinks. The agent cannot keep
        other memory alive, so keep it allocated until you have deregistered it.

        Raises `ValueError` if a range is not mapped, or is on another device than `descs` says.
        """
        self._node.lifetime.check()
        self._home.registry.add(descs)

    def deregister_memory(self, descs: MemoryDescs) -> None:
        """Undo `register_memory`. Wait for the transfers that use these ranges to end first.

        Give each range exactly as it was registered. Raises `ValueError` for any other.
        """
        self._node.lifetime.check()
        self._home.registry.remove(descs)

    def get_local_agent_desc(self) -> AgentDesc:
        """Describe this agent, so that a peer can pass the result to `load_remote_agent`."""
        geometry, life = self._home.registry.geometry, self._node.life
        host = unix_name(life) if self._port is None else self._home.address.reachable_host
        card = Card(1, self.backend, life, host, self._port, geometry.generation)
        return AgentDesc(msgspec.msgpack.encode(card), geometry.vram_regions)

    def load_remote_agent(self, name: str, desc: AgentDesc) -> None:
        """Connect to the peer that `desc` describes, and call it `name` from now on.

        This blocks until the connection is ready. Any peer that had this name is invalidated first.

        Raises `ValueError` if `desc` is not from a kvferry agent with the same backend, and
        `KVFerryError` if the peer cannot be reached or refuses the connection.
        """
        card = self._read_card(desc)
        self._node.lifetime.check()
        self.invalidate_remote_agent(name)
        remote = _Remote(self._home.loop.wait(self._connect, card), card, desc.vram_regions)
        if self._remotes.setdefault(name, remote) is not remote:
            self._home.loop.spawn(self._disconnect, [remote], f"{name} was loaded twice at once")

    def invalidate_remote_agent(self, name: str) -> None:
        """Disconnect from a peer and cancel the transfers with it. An unknown name is ignored."""
        self._node.lifetime.check_process()
        if remote := self._remotes.pop(name, None):
            reason = remote.peer.mark_lost(f"{name} was invalidated")
            self._home.loop.spawn(self._disconnect, [remote], reason)

    def is_connected(self, name: str) -> bool:
        """Whether a peer is loaded and is not known to be gone. To reconnect, load it again."""
        remote = self._remotes.get(name)
        return (
            remote is not None and remote.peer.lost is None and not self._node.lifetime.is_inherited
        )

    def remote_regions(self, name: str) -> VramRegionMap:
        """How a peer's registered GPU memory is divided into physical chunks.

        This is the map from the peer's `AgentDesc` until the peer reports a change, and its latest
        map after that. Raises `ValueError` if no such peer is loaded.
        """
        remote = self._remote(name)
        is_as_loaded = remote.peer.geometry.generation == remote.card.generation
        return remote.regions if is_as_loaded else remote.peer.geometry.vram_regions

    def detours(self, name: str) -> list[str]:
        """The reasons why some of a peer's memory is copied by a slower path than usual.

        The list is empty if no slower path has been needed. Raises `ValueError` if no such peer is
        loaded.
        """
        return list(self._remote(name).peer.detours)

    def submit_transfer_requests(self, request: TransferRequest) -> TransferStatus:
        """Start a transfer, and return a status to wait on. This does not wait for the peer.

        The descriptor arrays may be refilled as soon as this returns. A lost peer, or an address
        outside either side's registered memory, makes the status end in `FAILURE`.

        Raises `ValueError` if the peer is not loaded, if the two lists of descriptors do not match
        in number and lengths, or if the notification is too long.
        """
        if not isinstance(request, TransferRequest):
            raise TypeError(f"expected a TransferRequest, not {type(request).__name__}")
        op, plan, name = TransferOp(request.op), request.plan(), request.remote_name
        peer, status, notify = self._remote(name).peer, TransferStatus(), None
        if request.notification is not None:
            notify = Notify(self.name, bytes(memoryview(request.notification)))
        if notify and len(notify.payload) > messages.MAX_NOTIFICATION_BYTES:
            raise ValueError(f"a notification has at most {messages.MAX_NOTIFICATION_BYTES} bytes")
        try:
            if peer.lost is not None:
                raise TransferError(peer.lost)
            # `peer.launch` does not check for freed GPU memory, which would crash its kernel.
            for copy in plan:
                if (device := copy.local_device).is_cuda and copy.local is not None:
                    self._home.registry.check_allocated(device, copy.local, "local", False)
            if notify is None and (sums := peer.launch(op, plan)) is not None:
                status.finish(sums)
            elif not self._home.loop.soon(
                self._start, peer, op, [copy.snapshot() for copy in plan], notify, status
            ):
                raise TransferError("the agent was closed")
        except KVFerryError as error:
            status.finish(error=f"{name}: {error}")
        return status

    def get_notifications(self) -> dict[str, list[bytes]]:
        """Return the notifications that have arrived since the last call, in order of arrival.

        They are keyed by the name that the sender was made with. Once 4,096 are unread, further
        transfers that carry a notification report `FAILURE`.
        """
        self._node.lifetime.check_process()
        with self._lock:
            return self._mailbox.take_all()

    def close(self) -> None:
        """Cancel the agent's transfers, wait for them to end, and disconnect from every peer.

        The wait is limited by the agent's `timeout_s`. Calling it again does nothing.
        """
        remotes, self._remotes = self._remotes, {}
        if remotes and not (self._node.lifetime.is_inherited or self._home.loop.is_own_thread):
            with suppress(KVFerryError):  # another thread has closed it meanwhile
                self._home.loop.wait(self._disconnect, remotes.values(), "the agent was closed")
        self._node.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _backend_maker(self) -> Callable[[Home], Backend]: ...

    async def _connect(self, card: Card) -> Peer:
        place = Place(card.life, card.host, card.port)
        link = self._node.dial(place)
        try:
            return await self._backend.connect(link, place)
        except BaseException:
            link.close("it could not be loaded")
            raise

    async def _disconnect(self, remotes: Iterable[_Remote], reason: str) -> None:
        """Close each peer, and only then its link.

        The other side takes a closed link to mean that we no longer map or write its memory.
        """
        closing = {remote.peer.close(reason): remote.peer.link for remote in remotes}
        for task in closing:
            task.add_done_callback(lambda task: closing[task].close(reason))
        await asyncio.wait(closing, timeout=self._home.timeout_s)

    def _start(
        self,
        peer: Peer,
        op: TransferOp,
        plan: Sequence[Copy],
        notify: Notify | None,
        status: TransferStatus,
    ) -> None:
        async def run() -> int:
            is_wanted = status.begin(lambda: self._home.loop.soon(task.cancel))
            return await peer.transfer(op, plan, notify) if is_wanted else 0

        task: asyncio.Task[int] = peer.start(run)
        task.add_done_callback(lambda _: status.finish(error=peer.explain(task)))

    def _remote(self, name: str) -> _Remote:
        self._node.lifetime.check()
        try:
            return self._remotes[name]
        except KeyError:
            raise ValueError(f"no remote agent named {name!r} is loaded") from None

    def _read_card(self, desc: AgentDesc) -> Card:
        if not isinstance(desc, AgentDesc):
            kind = type(desc).__name__
            raise TypeError(f"expected an AgentDesc, not {kind}: see AgentDesc.deserialize")
        try:
            card: Card = decode(msgspec.msgpack.Decoder(Card), desc.backend_agent_desc)
        except FrameError as error:
            problem = "the AgentDesc is not from a kvferry agent, or not of version 1"
            raise ValueError(f"{problem}: {error.__cause__}") from None
        if card.backend != self.backend:
            raise ValueError(f"a {self.backend} agent cannot load a {card.backend} agent")
        return card
