"""The interface that every transfer agent has."""

import functools
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import msgspec

from kvferry.memory.copier import Copier
from kvferry.transport.address import Address
from kvferry.transport.agent_desc import AgentDesc
from kvferry.transport.descs import MemoryDescs
from kvferry.transport.key import load_key
from kvferry.transport.listener import PROTOCOL_VERSION, Listener
from kvferry.transport.messages import MAX_NOTIFICATION_BYTES, Card
from kvferry.transport.peer import Home, Job, Peer
from kvferry.transport.regions import VramRegionMap
from kvferry.transport.registry import Registry
from kvferry.transport.service import Service
from kvferry.transport.transfer import Copy, TransferOp, TransferRequest, TransferStatus


class TransferAgent(ABC):
    """Reads and writes the registered memory of other agents of its kind, and serves its own.

    Every method is thread-safe. A transfer is ordered with no CUDA stream and no other transfer:
    finish writing memory before submitting. Peers follow registrations and pools by themselves.
    """

    backend: ClassVar[str]

    def __init__(
        self,
        name: str,
        *,
        key: bytes | None = None,
        address: Address | None = None,
        timeout_s: float = 10.0,
    ) -> None:
        if len(name) > 256:
            raise ValueError(f"an agent's name has at most 256 characters, not {len(name)}")
        self.name = name
        self._address = address or Address()
        self._registry = Registry(lambda geometry: self._service.changed(geometry))
        copier = functools.cache(functools.partial(Copier, own_stream=True))
        self._home = Home(name, key or load_key(), timeout_s, self._registry, copier)
        self._peers: dict[str, Peer] = {}
        self._is_closed = False
        sock = self._listen()
        try:
            self._service = self._make_service()
        except BaseException:
            sock.close()
            raise
        self._listener = Listener(sock, self._home.key, timeout_s, self._service.serve)

    def register_memory(self, descs: MemoryDescs) -> None:
        """Let transfers, ours and our peers', touch these ranges."""
        self._registry.add(descs)

    def deregister_memory(self, descs: MemoryDescs) -> None:
        """Take back ranges, named as they were registered. Let their transfers end first."""
        self._registry.remove(descs)

    def get_local_agent_desc(self) -> AgentDesc:
        geometry, place = self._registry.geometry, self._listener.name
        is_unix = isinstance(place, bytes)
        host, port = (place.decode(), None) if is_unix else (self._address.reachable_host, place[1])
        life = self._listener.life
        card = Card(PROTOCOL_VERSION, self.backend, life, host, port, geometry.generation)
        return AgentDesc(msgspec.msgpack.encode(card), geometry.vram_regions)

    def load_remote_agent(self, name: str, desc: AgentDesc) -> None:
        """Connect to a peer. All that was known under this name is forgotten first."""
        card = self._read_card(desc.backend_agent_desc)
        self.invalidate_remote_agent(name)
        peer = self._make_peer(name, card, desc.vram_regions)
        peer.connect()
        if self._peers.setdefault(name, peer) is not peer:
            peer.close(f"{name} was loaded twice at once")

    def invalidate_remote_agent(self, name: str) -> None:
        """Forget a peer, and cancel its transfers."""
        if peer := self._peers.pop(name, None):
            peer.close(f"{name} was invalidated")

    def is_connected(self, name: str) -> bool:
        """False once a peer is known to be gone. Loading it again is then the way back."""
        peer = self._peers.get(name)
        return peer is not None and peer.lost is None

    def remote_regions(self, name: str) -> VramRegionMap:
        return self._peer(name).regions

    def detours(self, name: str) -> list[str]:
        """Why some of a peer's memory is reached by a slower path than this agent's best."""
        return self._peer(name).detours

    def submit_transfer_requests(self, request: TransferRequest) -> TransferStatus:
        """Start a transfer. An address outside either side's registered memory fails it."""
        return self.submit_plan(
            request.op, request.plan(), request.remote_name, request.notification
        )

    def submit_plan(
        self,
        op: TransferOp,
        plan: Sequence[Copy],
        remote_name: str,
        notification: bytes | None = None,
    ) -> TransferStatus:
        """Internal: start a transfer that may be made of rows, whose status has their checksum."""
        if notification is not None and len(notification) > MAX_NOTIFICATION_BYTES:
            raise ValueError(f"a notification has at most {MAX_NOTIFICATION_BYTES} bytes")
        status = TransferStatus()
        self._peer(remote_name).submit(Job(TransferOp(op), plan, notification, status))
        return status

    def get_notifications(self) -> dict[str, list[bytes]]:
        """What has arrived since the last call, in order, by the sending agent's own name."""
        return self._service.take_notifications()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        peers, self._peers = self._peers, {}
        for peer in peers.values():
            peer.close("the agent was closed")
        self._listener.close()
        for peer in peers.values():
            peer.join(self._home.timeout_s)
        self._registry.clear()
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _listen(self) -> socket.socket: ...

    @abstractmethod
    def _make_service(self) -> Service: ...

    @abstractmethod
    def _make_peer(self, name: str, card: Card, regions: VramRegionMap) -> Peer: ...

    def _peer(self, name: str) -> Peer:
        try:
            return self._peers[name]
        except KeyError:
            raise ValueError(f"no remote agent named {name!r} is loaded") from None

    def _read_card(self, blob: bytes) -> Card:
        try:
            version = msgspec.msgpack.decode(blob, type=_Versioned).version
            card = msgspec.msgpack.decode(blob, type=Card) if version == PROTOCOL_VERSION else None
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise ValueError(f"the AgentDesc is not from a kvferry agent: {error}") from error
        if card is None:
            raise ValueError(f"unknown protocol version {version}: we speak {PROTOCOL_VERSION}")
        if card.backend != self.backend:
            raise ValueError(f"a {self.backend} agent cannot load a {card.backend} agent")
        return card


class _Versioned(msgspec.Struct):
    version: int
