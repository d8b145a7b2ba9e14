"""The table of transports, and the function that makes a stand-alone agent."""

from collections.abc import Callable

from kvferry.transport.address import Address
from kvferry.transport.agent import TransferAgent
from kvferry.transport.backend import Backend, Home
from kvferry.transport.key import use_key
from kvferry.transport.local.exporter import LocalBackend
from kvferry.transport.nixl.target import NixlBackend
from kvferry.transport.tcp import TcpBackend

BACKENDS: dict[str, Callable[[Home], Backend]] = {
    backend.name: backend for backend in (LocalBackend, NixlBackend, TcpBackend)
}


class _Agent(TransferAgent):
    def _backend_maker(self) -> Callable[[Home], Backend]:
        return BACKENDS[self.backend]


def make_transfer_agent(
    backend: str,
    name: str,
    *,
    key: bytes | None = None,
    address: Address | None = None,
    timeout_s: float = 10.0,
) -> TransferAgent:
    """Make a `TransferAgent` that is listening for peers. Close it when you are done.

    - `backend` is `"local"` for peers on this host, `"nixl"` for RDMA or TCP through UCX, or
      `"tcp"`, which needs nothing installed.
    - `name` identifies this agent as the sender of notifications. It has at most 256 characters.
    - `key` authenticates peers, which must all have the same one. The default is `load_key()`.
    - `address` says where to listen. The default is loopback, on a port that the system chooses.
    - `timeout_s` is how long a peer may make no progress before a transfer fails.

    Raises `ValueError` for an unknown backend, and `KVFerryError` if the agent cannot listen or
    NIXL is needed and not installed.
    """
    if backend not in tuple(BACKENDS):
        raise ValueError(f"unknown transport {backend!r}: use one of {', '.join(BACKENDS)}")
    return _Agent(backend, name, use_key(key), Address.or_default(address), timeout_s)
