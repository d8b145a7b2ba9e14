"""Serving an app on a socket that is already bound."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import uvicorn
from fastapi import FastAPI

from kvferry.errors import KVFerryError

# Longer than clients keep an idle connection, so that the client is the one to close it.
_KEEP_ALIVE_S = 120


def listen(host: str, port: int) -> socket.socket:
    """Bind now, so that a busy port fails before a model loads. Port 0 picks a free one."""
    if not 0 <= port <= 65_535:
        raise KVFerryError(f"port {port} is not between 0 and 65535")
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    except (socket.gaierror, UnicodeError) as error:
        raise KVFerryError(f"cannot listen on host {host!r}: {error}") from None
    try:
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise KVFerryError(
            f"cannot listen on {host} port {port}: {reason}; choose another --host or --port"
        ) from None
    # Connections inherit this. Without it a streamed token waits for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket, advertised_host: str | None = None) -> str:
    host, port = listener.getsockname()[:2]
    host = (advertised_host or host).strip("[]")
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's, who drains before the socket closes."""
        yield


@contextlib.asynccontextmanager
async def serving(app: FastAPI, listener: socket.socket) -> AsyncIterator[None]:
    """Serve in the background. Leaving closes the listener and disconnects remaining clients."""
    server = _Server(
        uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            backlog=2048,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=5,
        )
    )
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([task], timeout=1)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await task


async def until_stopped(drain: Callable[[], Awaitable[None]]) -> None:
    """Return on SIGINT, or on SIGTERM once `drain` has ended. A second signal cuts that short."""
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, signals.put_nowait, number)
    if await signals.get() == signal.SIGTERM:
        racers = [asyncio.ensure_future(drain()), asyncio.ensure_future(signals.get())]
        try:
            await next(asyncio.as_completed(racers))
        finally:
            for racer in racers:
                racer.cancel()
