"""A stand-alone transfer agent: blocking verbs over a node with one transport."""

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
from kvferry.transport.node import Node, Tenant, warn_if_dropped
from kvferry.transport.regions import VramRegionMap
from kvferry.transport.transfer import Copy, TransferOp, TransferRequest, TransferStatus

MAX_UNREAD_NOTIFICATIONS = 4096

_DECODER = msgspec.msgpack.Decoder(messages.OnLink)


class Card(Struct, frozen=True):
    """The blob in an `AgentDesc`. Its version is the format's: the handshake has the protocol's."""

    version: Literal[1]
    backend: Name
    life: Annotated[bytes, Meta(min_length=16, max_length=16)]
    host: Name
    """Or, with no port, the name of a Unix socket."""
    port: int | None
    generation: int
    """Of the geometry that the `AgentDesc`'s regions come from."""


class _Remote(Struct, frozen=True):
    peer: Peer
    card: Card
    regions: VramRegionMap


class _Mailbox(Tenant):
    """The node's tenant: it keeps notifications until they are read."""

    def __init__(self) -> None:
        self.unread: deque[Notify] = deque()

    def heard(self, link: LinkSocket, message: Any) -> None:
        if not isinstance(message, Notify):
            raise FrameError(f"an agent does not expect {type(message).__name__}")
        if len(self.unread) >= MAX_UNREAD_NOTIFICATIONS:
            raise TransferError(f"{MAX_UNREAD_NOTIFICATIONS} notifications are still unread")
        self.unread.append(message)


class TransferAgent(ABC):
    """Reads and writes the registered memory of other agents of its kind, and serves its own.

    Every method is thread-safe. A transfer is ordered with no CUDA stream and no other transfer:
    finish writing memory before submitting. Peers follow registrations and pools by themselves.
    """

    def __init__(
        self, backend: str, name: str, key: bytes, address: Address, timeout_s: float
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"an agent's name is text, not {type(name).__name__}")
        if len(name) > 256:
            raise ValueError(f"an agent's name has at most 256 characters, not {len(name)}")
        name.encode()  # raises if it cannot travel
        self.backend = backend
        self.name = name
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
        """Let transfers, ours and our peers', touch these ranges."""
        self._node.lifetime.check()
        self._home.registry.add(descs)

    def deregister_memory(self, descs: MemoryDescs) -> None:
        """Take back ranges, named as they were registered. Let their transfers end first."""
        self._node.lifetime.check()
        self._home.registry.remove(descs)

    def get_local_agent_desc(self) -> AgentDesc:
        geometry, life = self._home.registry.geometry, self._node.life
        host = unix_name(life) if self._port is None else self._home.address.reachable_host
        card = Card(1, self.backend, life, host, self._port, geometry.generation)
        return AgentDesc(msgspec.msgpack.encode(card), geometry.vram_regions)

    def load_remote_agent(self, name: str, desc: AgentDesc) -> None:
        """Connect to a peer. All that was known under this name is forgotten first."""
        card = self._read_card(desc)
        self._node.lifetime.check()
        self.invalidate_remote_agent(name)
        remote = _Remote(self._home.loop.wait(self._connect, card), card, desc.vram_regions)
        if self._remotes.setdefault(name, remote) is not remote:
            self._home.loop.spawn(self._hang_up, [remote], f"{name} was loaded twice at once")

    def invalidate_remote_agent(self, name: str) -> None:
        """Forget a peer, and cancel its transfers."""
        self._node.lifetime.check_process()
        if remote := self._remotes.pop(name, None):
            remote.peer.lost = remote.peer.lost or f"{name} was invalidated"
            self._home.loop.spawn(self._hang_up, [remote], remote.peer.lost)

    def is_connected(self, name: str) -> bool:
        """False once a peer is known to be gone. Loading it again is then the way back."""
        remote = self._remotes.get(name)
        return (
            remote is not None and remote.peer.lost is None and not self._node.lifetime.is_inherited
        )

    def remote_regions(self, name: str) -> VramRegionMap:
        remote = self._remote(name)
        is_as_loaded = remote.peer.geometry.generation == remote.card.generation
        return remote.regions if is_as_loaded else remote.peer.geometry.vram_regions

    def detours(self, name: str) -> list[str]:
        """Why some of a peer's memory is reached by a slower path than this agent's best."""
        return list(self._remote(name).peer.detours)

    def submit_transfer_requests(self, request: TransferRequest) -> TransferStatus:
        """Start a transfer. An address outside either side's registered memory fails it."""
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
            for copy in plan:  # a launch does not look, and freed GPU memory would be fatal to it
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
        """What has arrived since the last call, in order, by the sending agent's own name."""
        self._node.lifetime.check_process()
        by_sender: dict[str, list[bytes]] = {}
        with self._lock:
            while self._mailbox.unread:
                notify = self._mailbox.unread.popleft()
                by_sender.setdefault(notify.sender, []).append(notify.payload)
        return by_sender

    def close(self) -> None:
        """Cancel its transfers, wait for them to end, and hang up on every peer."""
        remotes, self._remotes = self._remotes, {}
        if remotes and not (self._node.lifetime.is_inherited or self._home.loop.is_own_thread):
            with suppress(KVFerryError):  # another thread has closed it meanwhile
                self._home.loop.wait(self._hang_up, remotes.values(), "the agent was closed")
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

    async def _hang_up(self, remotes: Iterable[_Remote], reason: str) -> None:
        """A link closes last: that tells the peer that we neither map nor write its memory."""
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
