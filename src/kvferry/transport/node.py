"""One process's end of all its links: it listens, dials, reads messages and serves its memory.

A stand-alone agent is a node, and so is the network side of a transceiver. The hand-off's messages
travel on the same links as the transports' own, and go to the node's `Tenant`.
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
"""That peers may have under way here at once."""


class Tenant(Protocol):
    """The layer above. Its methods are called with the node's `lock` held."""

    def opened(self, link: LinkSocket, /) -> None:
        """A peer has dialled us."""
        return

    def heard(self, link: LinkSocket, message: Any, /) -> None:
        """Raises FrameError if the message is not the tenant's, and TransferError to refuse it."""

    def lost(self, link: LinkSocket, reason: str, /) -> None:
        """A link has closed, whichever side dialled it."""
        return


class Node:
    """Links are read under `lock`, by the loop or by any thread that calls `read_links`."""

    def __init__(
        self,
        home: Home,
        transports: Mapping[str, Callable[[Home], Backend]],
        decoder: Decoder,
        tenant: Tenant,
        lock: AbstractContextManager[object],
    ) -> None:
        self.home = home
        self.life = secrets.token_bytes(handshake.LIFE_BYTES)
        self.backends: dict[str, Backend] = {}
        self.lifetime = Lifetime("agent" if home.is_writable else "transceiver")
        self.other_sockets: list[socket.socket] = []
        """Listeners and the tenant's own sockets, which the node closes with itself."""
        self._transports = dict(transports)
        self._decoder = decoder
        self._tenant = tenant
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
        """Returns the port, which the system chooses if it is given as 0."""
        sock = self.home.address.listen(port)
        self._listen(sock)
        return int(sock.getsockname()[1])

    def listen_on_host(self) -> None:
        """Accept the peers on this host, on the Unix socket that our life names."""
        name = handshake.unix_name(self.life)
        self._listen(socket.create_server(name, family=socket.AF_UNIX, backlog=512))

    def dial(self, place: Place) -> LinkSocket:
        """On any thread. If the peer cannot be reached, the link is lost."""
        link = self._new_link()
        if self.lifetime.is_closed or not self.home.loop.soon(self.serve, self._dial, link, place):
            link.close("this side was closed")
        return link

    def backend(self, name: str) -> Backend:
        """A transport starts when it is first needed, so peers on one host never pay for NIXL."""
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
        return self.backends.get(name) or await self.home.loop.work(self.backend, name)

    def read_links(self) -> None:
        """Deal with what has arrived, on this thread. With nothing there it takes no lock."""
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
        """Deal with all the messages and events that are due, on a caller's thread."""
        self.read_links()
        self.home.loop.look()
        self.home.loop.note_caller(self._poller_fd)

    def serve(self, work: Callable[..., Coroutine[Any, Any, None]], *args: object) -> None:
        """On the loop's thread: start a task that `close` cancels."""
        if not self.lifetime.is_closed:
            task = self.home.loop.start(work(*args))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        """Hang up, wait for copies to end, and stop using the memory."""
        if self.lifetime.is_inherited:
            return
        if self.home.loop.is_own_thread:  # from a callback, which the rest would wait for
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
            self._tenant.lost(link, link.lost or "")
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
                    self._tenant.opened(link)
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
                    self._heard(link, message, call)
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

    def _heard(self, link: LinkSocket, message: Any, call: int) -> None:
        if call or isinstance(message, Request):
            self.home.loop.soon(self.serve, self._answer, link, message, call)
        elif type(message) is Refused:
            link.close(f"the peer hung up: {message.reason}")
        else:
            self._tenant.heard(link, message)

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
            self._tenant.heard(link, request)
        return Ok(), ()


def warn_if_dropped(owner: object, node: Node) -> None:
    """The node's threads outlive an owner that is dropped unclosed, and keep its memory."""
    kind = type(owner).__name__

    def warn() -> None:
        if node.lifetime.is_open:
            warnings.warn(f"a {kind} was dropped without close()", ResourceWarning, stacklevel=1)

    weakref.finalize(owner, warn).atexit = False


_open_nodes: weakref.WeakSet[Node] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """The interpreter is about to free memory that a worker may still be copying."""
    for node in list(_open_nodes):
        node.close()


def _disown_all() -> None:
    """A child that kept its parent's sockets open would hide the parent's death from peers."""
    for node in list(_open_nodes):
        node._close_sockets()
    _open_nodes.clear()


os.register_at_fork(after_in_child=_disown_all)
