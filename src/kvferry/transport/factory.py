"""Makes a transfer agent by its name."""

from kvferry.transport.address import Address
from kvferry.transport.agent import TransferAgent
from kvferry.transport.local import LocalAgent
from kvferry.transport.nixl import NixlAgent
from kvferry.transport.tcp import TcpAgent

BACKENDS: dict[str, type[TransferAgent]] = {
    agent.backend: agent for agent in (LocalAgent, NixlAgent, TcpAgent)
}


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
    if backend not in BACKENDS:
        raise ValueError(f"unknown transport {backend!r}: use one of {', '.join(BACKENDS)}")
    return BACKENDS[backend](name, key=key, address=address, timeout_s=timeout_s)
