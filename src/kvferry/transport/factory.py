"""The three transports, and how to make a stand-alone agent of one."""

from collections.abc import Callable

from kvferry.transport.address import Address
from kvferry.transport.agent import TransferAgent
from kvferry.transport.backend import Backend, Home
from kvferry.transport.key import use_key
from kvferry.transport.local.lender import LocalBackend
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
    """A `local`, `tcp` or `nixl` agent, listening on loopback unless `address` says otherwise.

    Peers must hold the same `key`; the default is this user's. A transfer fails when the peer
    makes no progress for `timeout_s`.
    """
    if backend not in tuple(BACKENDS):
        raise ValueError(f"unknown transport {backend!r}: use one of {', '.join(BACKENDS)}")
    return _Agent(backend, name, use_key(key), Address.or_default(address), timeout_s)
