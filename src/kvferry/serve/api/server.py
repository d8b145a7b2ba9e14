"""Serving an app on a socket that is already bound."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvferry.errors import KVFerryError
from kvferry.serve.api.open_files import raise_file_limit

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_MAX_HEADER_BYTES = 64 * 2**10
# Longer than clients keep an idle connection, so that the client is the one to close it.
_KEEP_ALIVE_S = 120
_STALL_S = 300
"""A client that takes no byte of its reply for this long is disconnected."""


def listen(host: str, port: int) -> socket.socket:
    """Bind now, so that a busy port fails before a model loads. Port 0 picks a free one."""
    if not 0 <= port <= 65_535:
        raise KVFerryError(f"port {port} is not between 0 and 65535")
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    except (socket.gaierror, UnicodeError) as error:
        raise KVFerryError(f"cannot listen on host {host!r}: {error}") from None
    try:
        listener = socket.create_server(address[:2], family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise KVFerryError(
            f"cannot listen on {host} port {port}: {reason}; choose another --host or --port"
        ) from None
    # Connections inherit this. Without it, a streamed token waits for the previous one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        with contextlib.suppress(OSError):  # Not every sandbox's kernel has it.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_S * 1000)
    return listener


def url_of(listener: socket.socket, advertised_host: str | None = None) -> str:
    host, port = listener.getsockname()[:2]
    host = (advertised_host or host).strip("[]")
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.asynccontextmanager
async def serving(app: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    """Serve in the background. Leaving closes the listener and disconnects remaining clients.

    A route is cancelled when its client leaves.
    """
    raise_file_limit()
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        logger=logger,
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=_KEEP_ALIVE_S,
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
        shutdown_timeout=0.5,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


def _is_server_error(record: logging.LogRecord) -> bool:
    """aiohttp answers what is not HTTP with a 400, and would also log a traceback for it."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


logger.addFilter(_is_server_error)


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
