"""All our calls into NIXL."""

import asyncio
import importlib
import os
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from kvferry.errors import KVFerryError
from kvferry.memory import Device, cuda
from kvferry.transport.backend import Home
from kvferry.transport.cutting import NO_EDGES, Table, cut_pairs
from kvferry.transport.descs import MemoryDescs
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.transfer import poll_until

_SHORT_TRANSFER_S = 0.002
_POLL_S = 300e-6
_IDLE_WAKE_US = 200_000
_starting = threading.Lock()


def import_bindings() -> Any:
    """Import NIXL's compiled module. Its Python wrapper would make the progress thread spin."""
    problems = []
    for package in ("nixl_cu13", "nixl_cu12", "nixl"):
        try:
            return importlib.import_module(f"{package}._bindings")
        except ImportError as error:
            problems.append(str(error))
    raise KVFerryError(
        f"NIXL is not available ({problems[0]}): install kvferry with the 'nixl' extra"
    )


@cache
def host_id() -> bytes:
    """An id that is equal for all processes on one running kernel, even across containers."""
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()


class Metadata(Struct, frozen=True):
    """What a peer needs in order to reach our NIXL agent. It travels in `Described.backend`."""

    agent: str
    host_id: bytes
    blob: bytes
    """NIXL's own metadata, which lists the registered memory."""


class _Remote:
    """A remote NIXL agent, which several of our peers may share."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.blob = b""
        """The metadata that NIXL has loaded for this agent, or empty if none."""
        self.has_failed = False
        self.users: set[object] = set()
        self.moving: set[asyncio.Task[None]] = set()


class Nixl:
    """One NIXL agent on UCX. NIXL's errors are raised as `TransferError`."""

    def __init__(self, home: Home) -> None:
        # The registration cache would keep a chunk's memory after its pool has given it up.
        defaults = {"UCX_RCACHE_ENABLE": "n"}
        if cuda.may_have_gpu():  # without one, UCX would warn that these are unused
            # Without NVLink, UCX would read another process's GPU memory through the host.
            defaults["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
            # This cache is never emptied, so it would keep a dead peer's GPU memory allocated.
            defaults["UCX_CUDA_IPC_CACHE"] = "n"
        if home.address.is_loopback:
            defaults["UCX_NET_DEVICES"] = "lo"
        self._home = home
        self._api = api = import_bindings()
        config = api.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _IDLE_WAKE_US  # it sleeps in poll() until UCX has work, or this long
        config.syncMode = api.NIXL_THREAD_SYNC_RW
        self._name = f"kvferry-{secrets.token_hex(8)}"
        # UCX looks at the current CUDA context as it starts, and this may be on any thread.
        with _errors("start"), _environment(defaults), cuda.context_for(home.device):
            self._agent = api.nixlAgent(self._name, config)
            self._agent.createBackend("UCX", {})
        self._registered: dict[tuple[Device, int, int], Any] = {}
        self._remotes: dict[str, _Remote] = {}

    def register(self, geometry: Geometry) -> Metadata:
        """Update NIXL's registrations to match the geometry, with one for each chunk."""
        wanted = set()
        for extent in geometry.extents:
            whole = MemoryDescs.on(extent.device, [(extent.start, extent.end - extent.start)]).array
            chunks, _ = cut_pairs(whole, whole, geometry.regions.table, NO_EDGES)
            wanted |= {(extent.device, address, length) for address, length, _ in chunks.tolist()}
        with _errors("register memory"):
            for piece in self._registered.keys() - wanted:
                with cuda.context_for(piece[0]):
                    self._agent.deregisterMem(self._registered.pop(piece))
            for piece in sorted(wanted - self._registered.keys(), key=lambda piece: piece[1]):
                device, address, length = piece
                descs = self._api.nixlRegDList(
                    self._segment(device), [(address, length, device.index, "")]
                )
                with cuda.context_for(device):
                    self._agent.registerMem(descs)
                self._registered[piece] = descs
            return Metadata(self._name, host_id(), self._agent.getLocalMD())

    @asynccontextmanager
    async def connected(self, metadata: Metadata, user: object) -> AsyncIterator[None]:
        """Get exclusive use of a remote agent, with this metadata loaded and nothing in flight.

        Earlier transfers must end first, because reloading an agent makes NIXL forget its transfers
        without stopping them.
        """
        remote = self._remotes.setdefault(metadata.agent, _Remote())
        remote.users.add(user)
        async with remote.lock:
            if remote.moving:
                await asyncio.wait(remote.moving, timeout=self._home.timeout_s)
            if any(not task.done() for task in remote.moving):
                raise TransferError("an earlier transfer with this peer has not ended")
            if remote.has_failed or remote.blob != metadata.blob:
                await self._home.loop.socket_work(self._load, metadata, remote)
            yield

    async def disconnect(self, agent: str, user: object) -> None:
        """Remove one user of a remote agent, and unload the agent if that was the last."""
        if remote := self._remotes.get(agent):
            async with remote.lock:
                await asyncio.gather(*remote.moving, return_exceptions=True)
                remote.users.discard(user)
                if not remote.users:
                    await self._home.loop.socket_work(self._unload, agent, remote)
                if not remote.users:
                    self._remotes.pop(agent, None)

    def move(
        self, write: bool, local: tuple[Device, Table], remote: tuple[Device, Table], agent: str
    ) -> asyncio.Task[None]:
        """Start a transfer whose pieces each lie in one registration. Never cancel the task."""
        loop, state, nixl = self._home.loop, self._remotes[agent], self._agent

        def post() -> tuple[int, bool]:
            """Start the transfer, and poll it briefly, because some UCX paths advance only then."""
            lists = [self._api.nixlXferDList(self._segment(d), rows) for d, rows in (local, remote)]
            operation = self._api.NIXL_WRITE if write else self._api.NIXL_READ
            with _errors("start a transfer"), cuda.context_for(local[0]):
                handle = nixl.createXferReq(operation, *lists, agent)
            query = partial(has_ended, handle, nixl.getXferStatus)
            if has_ended(handle, nixl.postXferReq):
                return handle, True
            return handle, poll_until(query, time.monotonic(), _SHORT_TRANSFER_S)

        def has_ended(handle: int, call: Callable[[int], object]) -> bool:
            """Post or poll. Release the handle only at the end, as that would not stop the copy."""
            is_moving = False
            try:
                with _errors("move the bytes"), cuda.context_for(local[0]):
                    is_moving = call(handle) == self._api.NIXL_IN_PROG
            finally:
                if not is_moving:
                    with suppress(Exception):
                        nixl.releaseXferReq(handle)
            return not is_moving

        async def run() -> None:
            try:
                handle, is_done = await loop.socket_work(post)
                while not (is_done or has_ended(handle, nixl.getXferStatus)):
                    await asyncio.sleep(_POLL_S)
            except TransferError:
                # NIXL may have dropped the peer, so the next use reloads it.
                state.has_failed = True
                raise

        task = loop.start(run())
        state.moving.add(task)
        task.add_done_callback(state.moving.discard)
        return task

    def close(self) -> None:
        if not self._remotes:  # else a transfer with a stalled peer still needs the agent
            self._agent = None

    def _segment(self, device: Device) -> Any:
        return self._api.VRAM_SEG if device.is_cuda else self._api.DRAM_SEG

    def _load(self, metadata: Metadata, remote: _Remote) -> None:
        self._unload(metadata.agent, remote)
        with _errors("load the peer"):
            self._agent.loadRemoteMD(metadata.blob)
        remote.blob, remote.has_failed = metadata.blob, False

    def _unload(self, agent: str, remote: _Remote) -> None:
        if remote.blob:
            remote.blob = b""
            with suppress(Exception):  # NIXL drops a dead peer by itself
                self._agent.invalidateRemoteMD(agent)


@contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    """Set default environment variables while UCX starts, which is when it reads them.

    They are removed afterwards, so that they affect neither UCX's other users nor child processes.
    """
    with _starting:
        unset = {name: value for name, value in defaults.items() if name not in os.environ}
        os.environ.update(unset)
        try:
            yield
        finally:
            for name in unset:
                del os.environ[name]


@contextmanager
def _errors(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's exceptions share no base class
        raise TransferError(f"NIXL could not {action}: {error}") from error
