"""One process's end of all its links: it listens, dials, reads messages and serves its memory.

A stand-alone agent has a node, and so does a transceiver. The hand-off's messages travel on the
same links as the transports' own, and the node passes them to its `LinkHandler`.
"""

import asyncio
import atexit
import logging
import os
import secrets
import select
import socket
import threading
import warnings
import weakref
from collections.abc import Callable, Coroutine, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from kvferry.errors import KVFerryError
from kvferry.memory.lifetime import Lifetime
from kvferry.transport import handshake
from kvferry.transport.backend import Answer, Backend, Home
from kvferry.transport.frames import Decoder, FrameError
from kvferry.transport.geometry import TransferError
from kvferry.transport.handshake import LinkError, Place, Purpose, RefusedError
from kvferry.transport.link import LinkSocket, close_fds
from kvferry.transport.messages import Notify, Ok, Refused, Request
from kvferry.transport.tcp import serve_streams

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
_MAX_REQUESTS = 4096
"""The most requests that all peers together may have in progress here."""


class LinkHandler(Protocol):
    """The layer above a node, which gets the messages that are not for a transport.

    Its methods are called with the node's `lock` held.
    """

    def opened(self, link: LinkSocket, /) -> None:
        """A peer has dialled us."""
        return

    def heard(self, link: LinkSocket, message: Any, /) -> None:
        """Handle a message. Raise FrameError if it is unexpected, or TransferError to refuse it."""

    def lost(self, link: LinkSocket, reason: str, /) -> None:
        """A link has closed, whichever side dialled it."""
        return


class Node:
    """Owns the listeners, links and transports of one agent or transceiver.

    Links are read with `lock` held, by the loop or by any other thread that calls `read_links`. So
    a caller that polls gets its messages without waiting for the loop's thread to wake.
    """

    def __init__(
        self,
        home: Home,
        transports: Mapping[str, Callable[[Home], Backend]],
        decoder: Decoder,
        handler: LinkHandler,
        lock: AbstractContextManager[object],
    ) -> None:
        self.home = home
        self.life = secrets.token_bytes(handshake.LIFE_BYTES)
        """A random id, by which peers tell this node from an earlier one at the same address."""
        self.backends: dict[str, Backend] = {}
        self.lifetime = Lifetime("agent" if home.is_writable else "transceiver")
        self.other_sockets: list[socket.socket] = []
        """Listeners and the handler's own sockets. The node closes them when it closes."""
        self._transports = dict(transports)
        self._decoder = decoder
        self._handler = handler
        self._lock = lock
        self._poller = select.epoll()
        self._poller_fd = self._poller.fileno()
        self._links: set[LinkSocket] = set()
        self._by_fd: dict[int, LinkSocket] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._starting = threading.Lock()
        _open_nodes.add(self)
        home.loop.soon(lambda: asyncio.get_running_loop().add_reader(self._poller, self.read_links))

    def listen_on_port(self, port: int) -> int:
        """Accept peers over TCP. Returns the port, which the system chooses if `port` is 0."""
        sock = self.home.address.listen(port)
        self._listen(sock)
        return int(sock.getsockname()[1])

    def listen_on_host(self) -> None:
        """Accept peers on this host, on a Unix socket that is named after `life`."""
        name = handshake.unix_name(self.life)
        self._listen(socket.create_server(name, family=socket.AF_UNIX, backlog=512))

    def dial(self, place: Place) -> LinkSocket:
        """On any thread: return a new link at once, and connect it in the background.

        If the peer cannot be reached, the link closes with the reason.
        """
        link = self._new_link()
        if self.lifetime.is_closed or not self.home.loop.soon(self.serve, self._dial, link, place):
            link.close("this side was closed")
        return link

    def backend(self, name: str) -> Backend:
        """Get a transport, starting it on first use so that peers on one host never start NIXL."""
        if name not in self._transports:
            raise TransferError(f"it was started with --transport {', '.join(self._transports)}")
        with self._starting:
            if name not in self.backends:
                backend = self._transports[name](self.home)
                try:
                    self.home.registry.watch(backend.changed)
                except BaseException:
                    backend.close()
                    raise
                self.backends = {**self.backends, name: backend}
        return self.backends[name]

    async def started_backend(self, name: str) -> Backend:
        """Like `backend`, but a transport starts on a worker, so that the loop is not blocked."""
        return self.backends.get(name) or await self.home.loop.work(self.backend, name)

    def read_links(self) -> None:
        """Handle the messages that have arrived, on this thread. With none, it takes no lock."""
        try:
            ready = self._poller.poll(0, 64)
        except (ValueError, OSError):  # another thread has closed it, before or during the call
            return
        if ready:
            with self._lock:
                for fd, events in ready:
                    if (link := self._by_fd.get(fd)) and link.lost is None:
                        self._read(link, events)

    def catch_up(self) -> None:
        """Handle all arrived messages and ended events now, on the calling thread."""
        self.read_links()
        self.home.loop.poll_events()
        self.home.loop.note_caller(self._poller_fd)

    def serve(self, work: Callable[..., Coroutine[Any, Any, None]], *args: object) -> None:
        """On the loop's thread: start a task that `close` cancels."""
        if not self.lifetime.is_closed:
            task = self.home.loop.start(work(*args))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        """Close all links, wait for copies to end, and deregister the memory."""
        if self.lifetime.is_inherited:
            return
        # A callback has called us. Closing waits for the loop's thread, so it needs another.
        if self.home.loop.is_own_thread:
            threading.Thread(target=self.close, name="kvferry-close").start()
            return
        with self._starting:
            if self.lifetime.is_closed:
                return
            self.lifetime.is_closed = True
        _open_nodes.discard(self)
        for link in self._links.copy():
            link.close("this side was closed")
        self.home.loop.spawn(self._stop_serving)
        self.home.loop.close(self.home.timeout_s)
        self.home.registry.clear()
        for backend in self.backends.values():
            backend.close()

    def _listen(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.other_sockets.append(sock)
        self.home.loop.soon(self.serve, self._accept, sock)

    async def _stop_serving(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        asyncio.get_running_loop().remove_reader(self._poller)
        for link in self._links.copy():
            link.close("this side was closed")
            self._dispose(link)
        self._close_sockets()

    def _close_sockets(self) -> None:
        for sock in (*self.other_sockets, *(link.socket for link in self._links)):
            if sock is not None:
                sock.close()
        self._poller.close()

    def _new_link(self) -> LinkSocket:
        on_close = partial(self.home.loop.soon, self._dispose)
        link = LinkSocket(self._decoder, self._poller, self.home.timeout_s, on_close)
        self._links.add(link)
        return link

    def _attach(self, link: LinkSocket, sock: socket.socket) -> None:
        if link.attach(sock):
            self._by_fd[sock.fileno()] = link
        else:  # the link was closed while it was being dialled
            sock.close()

    async def _dial(self, link: LinkSocket, place: Place) -> None:
        try:
            sock = await self.home.dial(place, Purpose.LINK, "local" in self._transports)
            self._attach(link, sock)
        except LinkError as error:
            link.close(str(error))

    def _dispose(self, link: LinkSocket) -> None:
        if link not in self._links:
            return
        self._links.remove(link)
        with self._lock:
            if link.socket is not None:
                del self._by_fd[link.socket.fileno()]
            link.dispose()
            self._handler.lost(link, link.lost or "")
        for backend in self.backends.values():
            backend.lost(link)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                logger.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(0.1)
                continue
            if len(self._links) + len(self._tasks) >= MAX_CONNECTIONS:
                logger.warning("refused a connection: %d are open already", MAX_CONNECTIONS)
                sock.close()
            else:
                self.serve(self._admit, sock)

    async def _admit(self, sock: socket.socket) -> None:
        home, link = self.home, None
        try:
            if await handshake.admit(sock, self.life, home.key, home.timeout_s) == Purpose.LINK:
                link = self._new_link()
                with self._lock:
                    self._attach(link, sock)
                    self._handler.opened(link)
            else:
                await serve_streams(home, sock)
        except (RefusedError, FrameError) as error:
            logger.warning("refused a connection: %s", error)
        except LinkError as error:
            logger.debug("a connection ended: %s", error)
        finally:
            if link is None:
                sock.close()

    def _read(self, link: LinkSocket, events: int) -> None:
        try:
            if events & select.EPOLLOUT:
                link.flush()
            for message, call, fds in link.receive():
                if call < 0:
                    self.home.loop.soon(link.answered, -call, message, fds)
                else:
                    close_fds(fds)
                    self._dispatch(link, message, call)
                if link.lost is not None:
                    break
        except FrameError as error:
            logger.warning("dropped a connection: %s", error)
            link.send(Refused(str(error)))
            link.close(str(error))
        except LinkError as error:
            link.close(str(error))
        except Exception as error:  # one peer's message must not end the service of all
            logger.exception("a message could not be handled")
            link.close(f"its message could not be handled: {error!r}")

    def _dispatch(self, link: LinkSocket, message: Any, call: int) -> None:
        if call or isinstance(message, Request):
            self.home.loop.soon(self.serve, self._answer, link, message, call)
        elif type(message) is Refused:
            link.close(f"the peer hung up: {message.reason}")
        else:
            self._handler.heard(link, message)

    async def _answer(self, link: LinkSocket, request: object, call: int) -> None:
        try:
            reply, fds = await self._reply_to(link, request)
        except Exception as error:
            if not isinstance(error, KVFerryError | OSError):
                logger.exception("a peer's %s failed", type(request).__name__)
            logger.debug("refused a peer's %s: %s", type(request).__name__, error)
            reply, fds = Refused(str(error)), ()
        if call:
            link.send(reply, -call, fds)
        else:
            close_fds(fds)

    async def _reply_to(self, link: LinkSocket, request: object) -> Answer:
        if len(self._tasks) > _MAX_REQUESTS:
            raise TransferError(f"{_MAX_REQUESTS} requests are under way already")
        if isinstance(request, Request):
            return await (await self.started_backend(request.transport)).answer(link, request)
        if not isinstance(request, Notify):
            raise TransferError(f"{type(request).__name__} is not a request")
        with self._lock:
            self._handler.heard(link, request)
        return Ok(), ()


def warn_if_dropped(owner: object, node: Node) -> None:
    """Warn if `owner` is garbage collected while its node, with its threads, is still open."""
    message = f"the {node.lifetime.name} was dropped without close()"

    def warn() -> None:
        if node.lifetime.is_open:
            warnings.warn(message, ResourceWarning, stacklevel=1)

    weakref.finalize(owner, warn).atexit = False


_open_nodes: weakref.WeakSet[Node] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Close every node at exit, before the interpreter frees memory that a worker is copying."""
    for node in list(_open_nodes):
        node.close()


def _close_inherited_sockets() -> None:
    """In a forked child, close the sockets, which would hide the parent's death from peers."""
    for node in list(_open_nodes):
        node._close_sockets()
    _open_nodes.clear()


os.register_at_fork(after_in_child=_close_inherited_sockets)
