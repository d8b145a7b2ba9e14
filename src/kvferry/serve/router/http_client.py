"""A small HTTP/1.1 client for one worker, which keeps its connections open.

Every request and every token passes through here. A general client costs several times as much
per call, and cannot report that a reply has fully arrived before its reader has consumed it.
"""

import asyncio
import errno
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Self, cast
from urllib.parse import quote, urlsplit

import httptools

from kvferry.serve.router.countdown import Countdown

# This is below the 5 s after which vLLM closes an idle connection.
_KEEP_ALIVE_S = 3.0
_MAX_BACKLOG_BYTES = 256 * 2**10
"""When this much of a reply is unread, reading pauses and the rest waits in the worker."""


class WorkerLost(Exception):
    """A worker did not accept a call, or did not finish it. Another worker might."""

    def __init__(self, message: str, *, is_silent: bool = False) -> None:
        super().__init__(message)
        self.is_silent = is_silent
        """Whether nothing came back at all, as from a stopped process or across a partition."""


class NoRoomYet(WorkerLost):
    """The worker is healthy, but its queue is full or the router is out of file descriptors."""


class Call:
    """One request and its reply. Iterate over the call to read the reply's body.

    Closing a call early closes its connection, which makes the worker cancel the request. The
    methods `begin`, `feed` and `end` are for the connection and the client.
    """

    def __init__(self, client: "HttpClient", request: list[bytes], timeout_s: float | None) -> None:
        self.status = 0
        """The HTTP status, or 0 until the reply's headers have arrived."""
        self.is_event_stream = False
        self._on_done_or_backlogged: Callable[[], object] = lambda: None
        self._client = client
        self._loop = asyncio.get_running_loop()
        self._parts: list[bytes] = []
        self._size_bytes = 0
        self._has_ended = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._connection: _Connection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._countdown = Countdown(timeout_s, self._time_out) if timeout_s else None
        if connection := client.take_idle():
            self._send(connection, request)
        else:
            self._connecting = self._loop.create_task(self._connect(request))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        """Return all of the body that has arrived since the last read."""
        while not self._parts:
            if self._has_ended:
                raise self._error or StopAsyncIteration
            self._waiter = self._loop.create_future()
            await self._waiter
        self._waiter = None
        data = b"".join(self._parts)
        if self._size_bytes >= _MAX_BACKLOG_BYTES and self._connection:
            self._connection.transport.resume_reading()
        self._parts.clear()
        self._size_bytes = 0
        return data

    async def wait_for_status(self) -> int:
        while not self.status:
            if self._error:
                raise self._error
            self._waiter = self._loop.create_future()
            await self._waiter
        return self.status

    async def read(self, enough_bytes: float = float("inf")) -> bytes:
        """Read to the end of the body, or until at least `enough_bytes` have been read."""
        data = bytearray()
        while len(data) < enough_bytes and (part := await anext(self, None)):
            data += part
        return bytes(data)

    def when_done_or_backlogged(self, callback: Callable[[], object]) -> None:
        """Call back when the whole reply has arrived, and whenever its reader falls far behind."""
        self._on_done_or_backlogged = callback
        if self._has_ended or self._size_bytes >= _MAX_BACKLOG_BYTES:
            callback()

    def close(self) -> None:
        if not self._has_ended:
            self.end(WorkerLost(f"the call to {self._client.url} was closed"))

    def begin(self, status: int, is_event_stream: bool) -> None:
        self.status, self.is_event_stream = status, is_event_stream
        self._wake()

    def feed(self, part: bytes) -> None:
        self._parts.append(part)
        self._size_bytes += len(part)
        if self._size_bytes >= _MAX_BACKLOG_BYTES and self._connection:
            self._connection.transport.pause_reading()
            if self._waiter is None:  # A reader that is waiting for data is not behind.
                self._on_done_or_backlogged()
        self._wake()

    def end(self, error: Exception | None = None) -> None:
        """End the call, if it is still open. The reader gets what has arrived, and then `error`."""
        if self._has_ended:
            return
        self._has_ended, self._error = True, error
        self._client.open_calls.discard(self)
        for pending in (self._countdown, self._connecting):
            if pending:
                pending.cancel()
        connection, self._connection = self._connection, None
        if connection:
            connection.release(is_reusable=error is None)
        if error is None:
            self._on_done_or_backlogged()
        self._wake()

    async def _connect(self, request: list[bytes]) -> None:
        try:
            connection = await self._client.connect()
        except (OSError, UnicodeError) as error:
            self.end(_lost(self._client.url, error))
        else:
            self._send(connection, request)

    def _send(self, connection: "_Connection", request: list[bytes]) -> None:
        self._connection, self._connecting = connection, None
        connection.send(self, request)

    def _time_out(self) -> None:
        self.end(WorkerLost(f"{self._client.url} does not answer", is_silent=True))

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class HttpClient:
    """The open calls to one URL, and the idle connections that later calls can reuse."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.open_calls: set[Call] = set()
        self.num_reads = 0
        """How many times data has arrived on any connection. A rise shows that the worker lives."""
        self._url_parts = urlsplit(url)
        self._prefix = quote(self._url_parts.path, safe="/%")
        self._idle: deque[tuple[float, _Connection]] = deque()
        self._is_closed = False

    def start(
        self, path: str, headers: Mapping[str, str], body: bytes | None, timeout_s: float | None
    ) -> Call:
        """Start a POST, or a GET if `body` is None. The path and the headers are not escaped."""
        if self._is_closed:
            raise WorkerLost(f"{self.url} has left")
        method = "GET" if body is None else "POST"
        lines = [f"{method} {self._prefix}{path} HTTP/1.1", f"host: {self._url_parts.netloc}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        if body is not None:
            lines += ["content-type: application/json", f"content-length: {len(body)}"]
        call = Call(self, ["\r\n".join([*lines, "", ""]).encode(), body or b""], timeout_s)
        self.open_calls.add(call)
        return call

    def abandon(self) -> None:
        """Make every call in flight raise WorkerLost."""
        for call in list(self.open_calls):
            call.end(WorkerLost(f"lost {self.url}: it stopped answering", is_silent=True))
        while self._idle:
            self._idle.pop()[1].transport.abort()

    def close(self) -> None:
        self._is_closed = True
        self.abandon()

    async def connect(self) -> "_Connection":
        is_secure = self._url_parts.scheme == "https"
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: _Connection(self),
            self._url_parts.hostname or "",
            self._url_parts.port or (443 if is_secure else 80),
            ssl=is_secure or None,
        )
        return connection

    def take_idle(self) -> "_Connection | None":
        stale_s = time.monotonic() - _KEEP_ALIVE_S
        while self._idle and self._idle[0][0] < stale_s:
            self._idle.popleft()[1].transport.abort()
        while self._idle:
            _, connection = self._idle.pop()
            if not connection.transport.is_closing():
                return connection
        return None

    def keep_idle(self, connection: "_Connection") -> None:
        self._idle.append((time.monotonic(), connection))


class _Connection(asyncio.Protocol):
    """Carries one call at a time. The parser calls the methods whose names begin with `on_`."""

    transport: asyncio.Transport

    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._parser = httptools.HttpResponseParser(self)
        self._call: Call | None = None
        self._headers: dict[bytes, bytes] = {}

    def send(self, call: Call, request: list[bytes]) -> None:
        self._call, self._headers = call, {}
        if self.transport.is_closing():
            self.connection_lost(None)
        else:
            self.transport.writelines(request)

    def release(self, *, is_reusable: bool) -> None:
        self._call = None
        # If the worker replied before it had read the whole request, the rest is still unsent.
        is_reusable &= not self.transport.is_closing() and self._parser.should_keep_alive()
        if is_reusable and not self.transport.get_write_buffer_size():
            self.transport.resume_reading()
            self._client.keep_idle(self)
        else:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._client.num_reads += 1
        if self._call is None:
            self.transport.abort()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.transport.abort()
            if self._call:
                self._call.end(WorkerLost(f"{self._client.url} does not speak HTTP: {error}"))

    def connection_lost(self, error: Exception | None) -> None:
        if self._call is None:
            return
        has_length = self._headers.keys() & {b"content-length", b"transfer-encoding"}
        if self._call.status and not has_length and error is None:
            self._call.end()
        else:
            self._call.end(_lost(self._client.url, error))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if self._call and status >= 200:  # A 1xx status precedes the real reply.
            kind = self._headers.get(b"content-type", b"")
            self._call.begin(status, kind.startswith(b"text/event-stream"))

    def on_body(self, part: bytes) -> None:
        if self._call:
            self._call.feed(part)

    def on_message_complete(self) -> None:
        if self._call and self._call.status:
            self._call.end()


def _lost(url: str, error: Exception | None) -> WorkerLost:
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return NoRoomYet(f"cannot call {url}: {error}")
    is_silent = isinstance(error, OSError) and error.errno != errno.ECONNREFUSED
    return WorkerLost(f"lost {url}: {error or 'it closed the connection'}", is_silent=is_silent)
