"""The side of an agent that owns memory, and answers the peers that dial it."""

import logging
import threading
from collections import deque

from kvferry.errors import KVFerryError
from kvferry.transport import messages
from kvferry.transport.channel import Channel, ChannelError, FrameError
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.messages import Describe, Described, Hello, Notify, Ok, Refused
from kvferry.transport.peer import Home

logger = logging.getLogger(__name__)

MAX_UNREAD_NOTIFICATIONS = 4096


class Service:
    """Answers what every agent is asked. A backend adds the requests that move its bytes."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._described = Described(Geometry())
        self._notifications: deque[tuple[str, bytes]] = deque()
        self._watchers: set[Channel] = set()
        self._lock = threading.Lock()

    def serve(self, channel: Channel) -> None:
        try:
            hello = channel.receive(messages.REQUESTS)
            if not isinstance(hello, Hello):
                raise FrameError(f"expected Hello, not {type(hello).__name__}")
            if hello.watching:
                self._keep_informed(channel, hello)
            while True:
                self._serve_one(channel, hello)
        except FrameError as error:
            logger.warning("dropped a connection: %s", error)
            channel.post(Refused(str(error)))

    def changed(self, geometry: Geometry, backend: bytes = b"") -> None:
        """Tell peers of a new geometry, with what the backend needs to reach it."""
        self._described = Described(geometry, backend)
        for channel in self._watchers.copy():
            channel.post(messages.Changed())

    def take_notifications(self) -> dict[str, list[bytes]]:
        by_sender: dict[str, list[bytes]] = {}
        with self._lock:
            while self._notifications:
                sender, payload = self._notifications.popleft()
                by_sender.setdefault(sender, []).append(payload)
        return by_sender

    def close(self) -> None:
        """Free what the backend holds. No session is left by now."""

    def _answer(self, request: messages.Request, channel: Channel, hello: Hello) -> None:
        if isinstance(request, Describe):
            described = self._described
            assert described.geometry is not None
            is_known = described.geometry.generation == request.known_generation
            if not is_known:
                self._lend(described.geometry, hello)
            channel.send(Described(None) if is_known else described)
        elif isinstance(request, Notify):
            if len(self._notifications) >= MAX_UNREAD_NOTIFICATIONS:
                raise TransferError(f"{MAX_UNREAD_NOTIFICATIONS} notifications are still unread")
            self._notifications.append((hello.name, request.payload))
            channel.send(Ok())
        else:
            raise FrameError(f"this agent does not serve {type(request).__name__}")

    def _lend(self, geometry: Geometry, hello: Hello) -> None:
        """A peer is about to learn of this memory."""

    def _welcome(self, hello: Hello) -> None:
        """A peer has begun to watch us."""

    def _forget(self, hello: Hello) -> None:
        """A peer has gone, and maps none of our memory any more."""

    def _serve_one(self, channel: Channel, hello: Hello) -> None:
        request = channel.receive(messages.REQUESTS, idle=True)
        try:
            self._answer(request, channel, hello)
        except ChannelError:
            raise
        except KVFerryError as error:
            logger.warning("refused a request of %r: %s", hello.name, error)
            channel.send(Refused(str(error)))

    def _keep_informed(self, channel: Channel, hello: Hello) -> None:
        try:
            self._welcome(hello)
            self._watchers.add(channel)
            channel.post(messages.Changed())  # the peer waits for this before it first looks
            channel.receive(messages.REQUESTS, idle=True)
            raise FrameError("a watching channel carries no requests")
        finally:
            self._watchers.discard(channel)
            self._forget(hello)
