"""One end of the link between two peers, which carries messages and requests in both directions."""

import array
import asyncio
import contextlib
import itertools
import os
import select
import socket
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from kvferry.transport import frames
from kvferry.transport.frames import MAX_FDS, Decoder, FrameError, FrameParser
from kvferry.transport.geometry import TransferError
from kvferry.transport.handshake import LinkError, progress_within
from kvferry.transport.messages import Refused

_Reply = TypeVar("_Reply")

_READ_BYTES = 1 << 16
_MAX_CALL = (1 << 31) - 1
_FDS_SPACE = socket.CMSG_SPACE(4 * MAX_FDS)
_MAX_UNSENT_BYTES = 4 * frames.MAX_FRAME_BYTES


class LinkSocket:
    """One end of a link. Sending never blocks, and any thread may call `send` and `close`.

    The link can be used while it is still being dialled: messages are queued until `attach` gives
    it a socket. Its `Node` calls `receive`, and calls `dispose` once the link has closed.
    """

    def __init__(
        self,
        decoder: Decoder,
        poller: select.epoll,
        timeout_s: float,
        on_close: "Callable[[LinkSocket], object]",
    ) -> None:
        self.socket: socket.socket | None = None
        self.lost: str | None = None
        """Why the link closed, or None while it is open."""
        self._parser = FrameParser(decoder)
        self._poller = poller
        self._timeout_s = timeout_s
        self._on_close = on_close
        self._sending = threading.Lock()
        self._unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._unsent_bytes = 0
        self._received_fds: deque[int] = deque()
        self._call_numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[tuple[Any, list[int]]]] = {}

    @property
    def is_unix(self) -> bool:
        return self.socket is not None and self.socket.family == socket.AF_UNIX

    def attach(self, sock: socket.socket) -> bool:
        """Give the link its socket. If the link is closed, return False and do not take it over."""
        with self._sending:
            if self.lost is None:
                self.socket = sock
                self._poller.register(sock, select.EPOLLIN | select.EPOLLOUT)
            return self.lost is None

    def send(self, message: object, call: int = 0, fds: Sequence[int] = ()) -> None:
        """Send or queue a message. The link takes ownership of `fds`, and closes them.

        A broken socket raises nothing here. The reader detects it.
        """
        data = frames.frame(message, call, len(fds))
        with self._sending:
            if self.lost is not None:
                close_fds(fds)
                return
            if self.socket is not None and not self._unsent and not fds:
                try:  # fast path: nearly every message is sent whole by this call
                    if not (data := data[self.socket.send(data, socket.MSG_NOSIGNAL) :]):
                        return
                except OSError:
                    pass
            self._unsent.append((memoryview(data), fds))
            self._unsent_bytes += len(data)
            if self.socket is not None and len(self._unsent) == 1 and not self._send_unsent():
                self._poller.modify(self.socket, select.EPOLLIN | select.EPOLLOUT)
        if self._unsent_bytes > _MAX_UNSENT_BYTES:
            self.close("the peer does not read its messages")

    def flush(self) -> None:
        """Send the queued messages, now that the socket has room."""
        with self._sending:
            if self.socket is not None and self._send_unsent():
                self._poller.modify(self.socket, select.EPOLLIN)

    def receive(self) -> Iterator[tuple[Any, int, list[int]]]:
        """Yield each complete message that has arrived, with its call number and descriptors."""
        assert self.socket is not None
        try:
            data, extras, *_ = self.socket.recvmsg(_READ_BYTES, _FDS_SPACE, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return
        except OSError as error:
            raise LinkError(f"the connection broke: {error}") from error
        for _level, _kind, packed in extras:
            self._received_fds.extend(array.array("i", packed))
        if len(self._received_fds) > 2 * MAX_FDS:
            raise FrameError("the peer sent file descriptors that no frame announced")
        if not data:
            self._parser.finish()
            raise LinkError("the peer closed the connection")
        for message, call, num_fds in self._parser.feed(data):
            if (count := len(self._received_fds)) < num_fds:
                raise FrameError(f"got {count} of {num_fds} file descriptors: check ulimit -n")
            yield message, call, [self._received_fds.popleft() for _ in range(num_fds)]

    async def ask(self, request: object, kind: type[_Reply], timeout_s: float = 0) -> _Reply:
        """Send a request, and return its reply. `timeout_s` can only lengthen the usual deadline.

        Raises TransferError if the peer refuses, and LinkError if the link closes or time runs out.
        """
        async with self.asking(request, kind, timeout_s) as (reply, _):
            return reply

    @contextlib.asynccontextmanager
    async def asking(
        self, request: object, kind: type[_Reply], timeout_s: float = 0
    ) -> AsyncIterator[tuple[_Reply, list[int]]]:
        """Like `ask`, but also yield the reply's file descriptors, and close them on exit."""
        if self.lost is not None:
            raise LinkError(self.lost)
        call = next(self._call_numbers) % _MAX_CALL + 1
        self._calls[call] = answer = asyncio.get_running_loop().create_future()
        try:
            self.send(request, call)
            async with progress_within(max(timeout_s, self._timeout_s)):
                reply, fds = await answer
            if reply is None:
                raise LinkError(self.lost)
            yield expect(reply, kind), fds
        finally:
            del self._calls[call]
            if answer.done() and not answer.cancelled():
                close_fds(answer.result()[1])

    def answered(self, call: int, reply: object, fds: list[int]) -> None:
        """On the loop's thread: pass a reply to the task that asked, if it still waits."""
        if (answer := self._calls.get(call)) is None or answer.done():
            close_fds(fds)
        else:
            answer.set_result((reply, fds))

    def close(self, reason: str) -> None:
        with self._sending:
            if self.lost is not None:
                return
            self.lost = reason
            if self.socket is not None:
                with contextlib.suppress(OSError):
                    self.socket.shutdown(socket.SHUT_RDWR)
        self._on_close(self)

    def dispose(self) -> None:
        """Free a closed link's descriptors, and fail the requests that still wait for a reply.

        Call this on the loop's thread, with the node's lock held so that no thread is reading.
        """
        if self.socket is not None:
            self._poller.unregister(self.socket)
            self.socket.close()
        close_fds(self._received_fds)
        while self._unsent:
            close_fds(self._unsent.pop()[1])
        for call in self._calls:
            self.answered(call, None, [])

    def _send_unsent(self) -> bool:
        """Send as much of the queue as the socket takes. Returns whether the queue is empty."""
        assert self.socket is not None
        while self._unsent:
            data, fds = self._unsent[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
            try:
                sent = self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            except OSError:
                # Do not close the link here. The reader first gets the peer's last messages, and
                # then finds the end of the connection.
                with contextlib.suppress(OSError):
                    self.socket.shutdown(socket.SHUT_RDWR)
                sent = len(data)
            close_fds(fds)
            self._unsent_bytes -= sent
            self._unsent.popleft()
            if sent < len(data):
                self._unsent.appendleft((data[sent:], ()))
        return True


def expect(reply: object, kind: type[_Reply]) -> _Reply:
    """Return a reply of the expected kind, or raise if it is a refusal or anything else."""
    if isinstance(reply, Refused):
        raise TransferError(f"the peer refused: {reply.reason}")
    if not isinstance(reply, kind):
        raise FrameError(f"expected {kind.__name__}, not {type(reply).__name__}")
    return reply


def close_fds(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)
