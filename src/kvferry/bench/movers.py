"""One interface to the systems that `bench transfer` compares: our agents, NIXL and Mooncake."""

import importlib
import importlib.util
import os
import secrets
import socket
import threading
from abc import ABC, abstractmethod
from typing import Any
from unittest import mock

from kvferry.errors import KVFerryError
from kvferry.transport import (
    AgentDesc,
    MemoryDescs,
    TransferOp,
    TransferRequest,
    TransferState,
    make_transfer_agent,
)
from kvferry.transport.nixl.library import import_bindings

_MOONCAKE_BATCH = 2048


class Mover(ABC):
    """Two processes each make one on their own memory. The active side connects to the passive."""

    description: bytes
    """What the other side passes to `connect`."""

    @abstractmethod
    def connect(self, description: bytes) -> None: ...

    @abstractmethod
    def move(self, op: TransferOp, local: MemoryDescs, remote: MemoryDescs) -> None:
        """Return when all the bytes have landed."""

    def set_polling(self, is_on: bool) -> None:
        """The passive side turns this on for its system's turn. Only NIXL needs it."""
        return


class KvferryMover(Mover):
    def __init__(self, memory: MemoryDescs, backend: str) -> None:
        self._agent = make_transfer_agent(backend, "bench")
        self._agent.register_memory(memory)
        self.description = self._agent.get_local_agent_desc().serialize()

    def connect(self, description: bytes) -> None:
        self._agent.load_remote_agent("peer", AgentDesc.deserialize(description))

    def move(self, op: TransferOp, local: MemoryDescs, remote: MemoryDescs) -> None:
        status = self._agent.submit_transfer_requests(TransferRequest(op, local, remote, "peer"))
        if status.wait() is not TransferState.SUCCESS:
            raise KVFerryError(f"the transfer failed: {status.error}")


class NixlMover(Mover):
    """NIXL through its own Python API, with descriptors as arrays and both sides polling flat out.

    A thread of ours polls, because NIXL's own would also spin while other systems are timed.
    """

    def __init__(self, memory: MemoryDescs, tcp_only: bool) -> None:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")  # else reads are 200x slower
        nixl = importlib.import_module(import_bindings().__name__.partition(".")[0])
        settings = {"UCX_TLS": "tcp,cuda_copy"} if tcp_only else {}
        with mock.patch.dict(os.environ, settings):
            config = nixl.nixl_agent_config(enable_prog_thread=False)
            self._agent = nixl.nixl_agent(secrets.token_hex(8), config)
        self._agent.register_memory([(*each, "") for each in memory], memory.type.name)
        self.description = bytes(self._agent.get_agent_metadata())
        self._poller: threading.Thread | None = None

    def connect(self, description: bytes) -> None:
        self._peer = self._agent.add_remote_agent(description)

    def move(self, op: TransferOp, local: MemoryDescs, remote: MemoryDescs) -> None:
        agent = self._agent
        lists = (agent.get_xfer_descs(side.array, side.type.name) for side in (local, remote))
        handle = agent.initialize_xfer(op.name, *lists, self._peer)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        agent.release_xfer_handle(handle)
        if state != "DONE":
            raise KVFerryError(f"NIXL's transfer ended in the state {state}")

    def set_polling(self, is_on: bool) -> None:
        poller, self._poller = self._poller, None
        if poller is not None:
            poller.join()
        if is_on:
            self._poller = threading.Thread(target=self._poll, daemon=True)
            self._poller.start()

    def _poll(self) -> None:
        while self._poller is not None:
            self._agent.get_new_notifs()


class MooncakeMover(Mover):
    def __init__(self, memory: MemoryDescs) -> None:
        if importlib.util.find_spec("mooncake") is None:
            raise KVFerryError("it is not installed")
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise KVFerryError("it listens on every interface, so run in a loopback-only namespace")
        self._engine: Any = importlib.import_module("mooncake.engine").TransferEngine()
        _check(self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        for address, length, _ in memory:
            _check(self._engine.register_memory(address, length))
        self.description = f"127.0.0.1:{self._engine.get_rpc_port()}".encode()

    def connect(self, description: bytes) -> None:
        self._peer = description.decode()

    def move(self, op: TransferOp, local: MemoryDescs, remote: MemoryDescs) -> None:
        transfer = getattr(self._engine, f"batch_transfer_sync_{op.name.lower()}")
        for first in range(0, len(local), _MOONCAKE_BATCH):
            ours, theirs = (
                s.array[first : first + _MOONCAKE_BATCH].T.tolist() for s in (local, remote)
            )
            _check(transfer(self._peer, ours[0], theirs[0], ours[1]))


def make_mover(system: str, memory: MemoryDescs) -> Mover:
    if system.startswith("kvferry-"):
        return KvferryMover(memory, system.removeprefix("kvferry-"))
    if system == "mooncake":
        return MooncakeMover(memory)
    return NixlMover(memory, tcp_only=system == "nixl-tcp")


def _check(code: int) -> None:
    if code < 0:
        raise KVFerryError(f"Mooncake returned {code}")
