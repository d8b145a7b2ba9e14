"""A socket that carries typed, size-limited messages, with a deadline on every wait."""

import contextlib
import select
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import msgspec

from kvferry.errors import KVFerryError

MAX_FRAME_BYTES = 32 << 20

_LENGTH = struct.Struct("<I")
_Message = TypeVar("_Message")


class ChannelError(KVFerryError):
    """The connection is of no more use: it broke, fell silent, or carried nonsense."""


class FrameError(ChannelError):
    """The peer sent something that is not one of our messages."""


def frame(message: object) -> bytes:
    """A little-endian u32 length, then the message in MessagePack."""
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Channel:
    """One thread owns a channel: it receives and closes. Any thread may `post` or `abort`."""

    def __init__(self, sock: socket.socket, timeout_s: float) -> None:
        self.socket = sock
        self.timeout_s = timeout_s
        """How long the peer may make no progress, once it owes us bytes or room for ours."""
        self._backlog = bytearray()
        self._lock = threading.Lock()
        sock.setblocking(False)

    def send(self, message: object) -> None:
        self.write(frame(message))

    def post(self, message: object) -> None:
        """Send without ever waiting. If that fails, the owner finds the channel closed."""
        data = frame(message)
        with self._lock:
            if not self._backlog:
                data = data[self._send_some(data) :]
                if data:
                    threading.Thread(target=self._drain, name="kvferry-drain", daemon=True).start()
            self._backlog += data
            if len(self._backlog) > MAX_FRAME_BYTES:
                self.abort()

    def receive(self, decoder: "msgspec.msgpack.Decoder[_Message]", idle: bool = False) -> _Message:
        """The next message. If `idle`, none is due, so there is no deadline for it to begin."""
        if idle:
            self._poll(select.POLLIN, None)
        (length,) = _LENGTH.unpack(self.read(_LENGTH.size))
        if length > MAX_FRAME_BYTES:
            raise FrameError(f"oversized frame: {length} bytes, the limit is {MAX_FRAME_BYTES}")
        try:
            body = self.read(length)
        except ChannelError as error:
            raise FrameError(f"truncated frame of {length} bytes: {error}") from error
        try:
            return decoder.decode(body)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise FrameError(f"malformed frame: {error}") from error

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[self._io(select.POLLOUT, self.socket.send, view) :]

    def read(self, size: int) -> bytearray:
        data = bytearray()  # grows with what arrives, not with what was announced
        while len(data) < size:
            part = self._io(select.POLLIN, self.socket.recv, min(size - len(data), 1 << 20))
            if not part:
                raise ChannelError("the peer closed the connection")
            data += part
        return data

    def send_fds(self, fds: Sequence[int]) -> None:
        self._io(select.POLLOUT, socket.send_fds, self.socket, [b"\0"], fds)

    def receive_fds(self, count: int) -> list[int]:
        fds: list[int] = self._io(select.POLLIN, socket.recv_fds, self.socket, 1, count)[1]
        if len(fds) != count:
            for fd in fds:
                socket.close(fd)
            raise ChannelError(f"got {len(fds)} of {count} file descriptors: check ulimit -n")
        return fds

    def await_ready(self, event: int) -> None:
        if not self._poll(event, self.timeout_s):
            raise ChannelError(f"the peer made no progress for {self.timeout_s:g} s")

    def abort(self) -> None:
        """Wake the owner with an error. Only the owner closes, lest the descriptor be reused."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            self.abort()
            self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _poll(self, event: int, timeout_s: float | None) -> bool:
        poller = select.poll()
        try:
            poller.register(self.socket, event)
        except ValueError as error:
            raise ChannelError("the connection is closed") from error
        return bool(poller.poll(None if timeout_s is None else timeout_s * 1000))

    def _io(self, event: int, operation: Any, *args: object) -> Any:
        while True:
            try:
                return operation(*args)
            except BlockingIOError:
                self.await_ready(event)
            except OSError as error:
                raise ChannelError(f"the connection broke: {error}") from error

    def _send_some(self, data: bytes | bytearray) -> int:
        try:
            return self.socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            self.abort()
            return len(data)

    def _drain(self) -> None:
        while True:
            try:
                self.await_ready(select.POLLOUT)
            except ChannelError:
                self.abort()
            with self._lock:
                del self._backlog[: self._send_some(self._backlog)]
                if not self._backlog:
                    return
