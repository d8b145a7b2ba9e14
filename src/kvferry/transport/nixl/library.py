"""All our calls into NIXL."""

import importlib
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from kvferry.errors import KVFerryError
from kvferry.memory import Device, cuda
from kvferry.transport.cutting import NO_EDGES, Table, cut_pairs
from kvferry.transport.descs import MemoryDescs
from kvferry.transport.geometry import Geometry, TransferError

_IDLE_WAKE_US = 200_000
_starting = threading.Lock()


def import_bindings() -> Any:
    """NIXL's compiled module. Its Python wrapper would set the progress thread spinning."""
    problems = []
    for package in ("nixl_cu13", "nixl_cu12", "nixl"):
        try:
            return importlib.import_module(f"{package}._bindings")
        except ImportError as error:
            problems.append(str(error))
    raise KVFerryError(
        f"NIXL is not available ({problems[0]}): install kvferry with the 'nixl' extra"
    )


def host_id() -> bytes:
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()


class Metadata(Struct, frozen=True):
    """The backend's part of a geometry."""

    agent: str
    host_id: bytes
    blob: bytes


class _Remote:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.blob = b""
        self.users: set[object] = set()


class Nixl:
    """One NIXL agent on UCX. Its errors come out as `TransferError`."""

    def __init__(self, loopback_only: bool) -> None:
        # By default UCX reads another process's GPU memory through the host, unless over NVLink.
        # Without a GPU it would warn that the setting is unused.
        defaults = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"} if cuda.may_have_gpu() else {}
        if loopback_only:
            defaults["UCX_NET_DEVICES"] = "lo"
        self._api = api = import_bindings()
        config = api.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _IDLE_WAKE_US  # it sleeps in poll() until UCX has work, or this long
        config.syncMode = api.NIXL_THREAD_SYNC_RW
        self._name = f"kvferry-{secrets.token_hex(8)}"
        with _errors("start"), _environment(defaults):
            self._agent = api.nixlAgent(self._name, config)
            self._agent.createBackend("UCX", {})
        self._registered: dict[tuple[Device, int, int], Any] = {}
        self._remotes: dict[str, _Remote] = {}
        self._lock = threading.Lock()

    def register(self, geometry: Geometry) -> Metadata:
        """Make NIXL's registrations those of the geometry, one for each chunk."""
        wanted = set()
        for extent in geometry.extents:
            whole = MemoryDescs.on(extent.device, [(extent.start, extent.end - extent.start)]).array
            chunks, _ = cut_pairs(whole, whole, geometry.regions_on(extent.device).table, NO_EDGES)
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

    @contextmanager
    def connected(self, metadata: Metadata, user: object, timeout_s: float) -> Iterator[None]:
        """Have a remote agent loaded as described, and to ourselves.

        NIXL forgets the transfers of an agent that is reloaded, without stopping them.
        """
        with self._lock:
            remote = self._remotes.setdefault(metadata.agent, _Remote())
            remote.users.add(user)
        if not remote.lock.acquire(timeout=timeout_s):
            raise TransferError("an earlier transfer with this peer has not ended")
        try:
            if remote.blob != metadata.blob:
                self._unload(metadata.agent, remote)
                with _errors("load the peer"):
                    self._agent.loadRemoteMD(metadata.blob)
                remote.blob = metadata.blob
            yield
        except TransferError:
            self._unload(metadata.agent, remote)  # NIXL may have, and the next use starts afresh
            raise
        finally:
            remote.lock.release()

    def disconnect(self, agent: str, user: object) -> None:
        with self._lock:
            if remote := self._remotes.get(agent):
                remote.users.discard(user)
                if not remote.users:
                    self._unload(agent, self._remotes.pop(agent))

    def post(
        self, write: bool, local: tuple[Device, Table], remote: tuple[Device, Table], agent: str
    ) -> int:
        """Start a transfer whose pieces each lie in one registration. Poll it until it ends."""
        lists = [self._api.nixlXferDList(self._segment(d), descs) for d, descs in (local, remote)]
        operation = self._api.NIXL_WRITE if write else self._api.NIXL_READ
        with _errors("start a transfer"), cuda.context_for(local[0]):
            handle: int = self._agent.createXferReq(operation, *lists, agent)
            with self._released_on_error(handle):
                self._agent.postXferReq(handle)
        return handle

    def has_ended(self, handle: int) -> bool:
        """Releases the handle at the end, and no sooner: that would not stop the bytes."""
        with _errors("finish a transfer"):
            with self._released_on_error(handle):
                if self._agent.getXferStatus(handle) == self._api.NIXL_IN_PROG:
                    return False
            self._agent.releaseXferReq(handle)
        return True

    def close(self) -> None:
        with self._lock:
            if not self._remotes:  # else a transfer with a stalled peer still needs the agent
                self._agent = None

    def _segment(self, device: Device) -> Any:
        return self._api.VRAM_SEG if device.is_cuda else self._api.DRAM_SEG

    def _unload(self, agent: str, remote: _Remote) -> None:
        if remote.blob:
            remote.blob = b""
            with suppress(Exception):  # NIXL drops a dead peer by itself
                self._agent.invalidateRemoteMD(agent)

    @contextmanager
    def _released_on_error(self, handle: int) -> Iterator[None]:
        try:
            yield
        except Exception:
            with suppress(Exception):
                self._agent.releaseXferReq(handle)
            raise


@contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    """UCX reads its settings as it starts. They must not reach its other users, or our children."""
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
