"""A remote agent, as the side that starts transfers sees it."""

import logging
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TypeVar

from msgspec import Struct

from kvferry.errors import KVFerryError
from kvferry.memory import Device
from kvferry.memory.checksum import Sums
from kvferry.memory.copier import Copier
from kvferry.transport import messages
from kvferry.transport.channel import Channel, ChannelError, FrameError
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.listener import dial
from kvferry.transport.messages import Card, Describe, Described, Hello, Notify, Ok, Refused
from kvferry.transport.regions import VramRegionMap
from kvferry.transport.registry import Registry
from kvferry.transport.transfer import Copy, TransferOp, TransferStatus

logger = logging.getLogger(__name__)

_Reply = TypeVar("_Reply", Ok, Described)


class Home(Struct, frozen=True):
    """What an agent shares with its peers' threads and its sessions."""

    name: str
    key: bytes
    timeout_s: float
    registry: Registry
    copier: Callable[[Device], Copier]


class Job(Struct, frozen=True):
    op: TransferOp
    plan: Sequence[Copy]
    notification: bytes | None
    status: TransferStatus


class Peer(ABC):
    """One thread runs a peer's jobs in turn, so a stalled peer holds up no other.

    A second thread watches the peer, for a change in its geometry and for its death.
    """

    def __init__(self, home: Home, name: str, card: Card, regions: VramRegionMap) -> None:
        self.name = name
        self.regions = regions
        self.geometry = Geometry(generation=-1)
        self.lost: str | None = None
        """Why the peer is of no more use."""
        self._home = home
        self._card = card
        self._borrower = secrets.token_hex(16)
        self._channels: dict[int, Channel] = {}
        self._jobs: SimpleQueue[Job | messages.Changed | None] = SimpleQueue()
        self._running: TransferStatus | None = None
        self._lock = threading.Lock()
        self._worker = threading.Thread(target=self._work, name="kvferry-peer", daemon=True)

    def connect(self) -> None:
        self._watched = self._dial(watching=True)
        try:
            self._watched.receive(messages.REPLIES)
            self._refresh()
        except BaseException:
            self._let_go()
            self._watched.close()
            raise
        self._worker.start()
        threading.Thread(target=self._watch, name="kvferry-watch", daemon=True).start()

    def submit(self, job: Job) -> None:
        with self._lock:
            if self.lost is None:
                self._jobs.put(job)
            else:
                job.status.finish(error=self.lost)

    def close(self, reason: str) -> None:
        """Fail what is queued, cancel what is running, and let go of the peer's memory."""
        with self._lock:
            if self.lost is None:
                self.lost = reason
                self._jobs.put(None)
        if running := self._running:
            running.cancel()
        self._interrupt()

    def join(self, timeout_s: float) -> None:
        self._worker.join(timeout_s)

    @property
    def detours(self) -> list[str]:
        """Why some of the peer's memory is reached by a slower path than the agent's best."""
        return []

    @abstractmethod
    def _copy(self, op: TransferOp, copy: Copy, status: TransferStatus) -> Sums:
        """Do one copy, or launch it. If this raises, it must have stopped touching local memory."""

    def _adopt(self, geometry: Geometry, backend: bytes) -> None:
        """Drop all that depends on the old geometry, and prepare for the new."""
        return

    def _drop(self) -> None:
        """Let go of the peer's memory for good."""
        return

    def _is_stale(self) -> bool:
        """Whether the geometry has changed, where that shows without asking."""
        return False

    def _refresh(self) -> None:
        self._learn(self._ask(Describe(self.geometry.generation), Described))

    def _learn(self, described: Described) -> None:
        if (geometry := described.geometry) is not None:
            self._adopt(geometry, described.backend)
            if geometry.generation != self._card.generation:
                self.regions = geometry.vram_regions
            self.geometry = geometry

    def _ask(self, request: messages.Request, kind: type[_Reply], stripe: int = 0) -> _Reply:
        channel = self._connected(stripe)
        channel.send(request)
        return self._expect(channel, kind)

    def _expect(self, channel: Channel, kind: type[_Reply]) -> _Reply:
        reply = channel.receive(messages.REPLIES)
        if isinstance(reply, Refused):
            raise TransferError(f"{self.name} refused: {reply.reason}")
        if not isinstance(reply, kind):
            raise FrameError(f"expected {kind.__name__}, not {type(reply).__name__}")
        return reply

    def _connected(self, stripe: int = 0) -> Channel:
        if stripe not in self._channels:
            self._channels[stripe] = self._dial(watching=False)
        if self.lost is not None:  # `close` may have come too early to interrupt the new channel
            raise ChannelError(self.lost)
        return self._channels[stripe]

    def _dial(self, watching: bool) -> Channel:
        card, home = self._card, self._home
        target = card.host if card.port is None else (card.host, card.port)
        channel = dial(target, card.life, home.key, home.timeout_s)
        channel.post(Hello(home.name, self._borrower, watching))
        return channel

    def _interrupt(self) -> None:
        for channel in self._channels.copy().values():
            channel.abort()

    def _hang_up(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def _let_go(self) -> None:
        self._hang_up()
        self._drop()

    def _watch(self) -> None:
        with self._watched:
            try:
                while True:
                    self._watched.receive(messages.REPLIES, idle=True)
                    self._jobs.put(messages.Changed())
            except ChannelError as error:
                self.close(f"{self.name} is gone: {error}")

    def _work(self) -> None:
        try:
            while (job := self._jobs.get()) is not None:
                if isinstance(job, Job):
                    self._run(job)
                elif self.lost is None:
                    self._follow_change()
        finally:
            self._let_go()
            self._watched.abort()  # only now: it tells the owner that its chunks are unmapped

    def _follow_change(self) -> None:
        try:
            self._refresh()
        except Exception as error:  # the next transfer tries again, and reports it
            logger.debug("cannot follow the geometry of %s: %s", self.name, error)
            self._hang_up()

    def _run(self, job: Job) -> None:
        status, error = job.status, self.lost
        if not status.begin(self._interrupt):
            return
        self._running = status
        sums: list[Sums] = []
        try:
            if error is None:
                self._execute(job, sums)
        except Exception as cause:
            if not isinstance(cause, KVFerryError):
                logger.exception("a transfer with %s failed", self.name)
            error = self.lost or (
                "the transfer was cancelled" if status.is_cancelled else str(cause)
            )
        self._running = None
        status.finish(sums, error)
        if error is not None or status.is_cancelled:
            self._hang_up()  # we may have left in the middle of an exchange

    def _execute(self, job: Job, sums: list[Sums]) -> None:
        if self._is_stale():
            self._refresh()
        for copy in job.plan:
            if job.status.is_cancelled:
                raise TransferError("the transfer was cancelled")
            if copy.local.size_bytes:
                sums.append(self._copy(job.op, copy, job.status))
        if job.notification is not None:
            for pending in sums:
                pending.wait()
            self._ask(Notify(job.notification), Ok)
