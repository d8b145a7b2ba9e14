"""The agent whose bytes NIXL carries: over RDMA, NVLink or EFA where there is any."""

import socket
from typing import Literal

from kvferry.transport.address import Address
from kvferry.transport.agent import TransferAgent
from kvferry.transport.messages import Card
from kvferry.transport.nixl.initiator import NixlPeer
from kvferry.transport.nixl.lanes import Lanes
from kvferry.transport.nixl.library import Nixl
from kvferry.transport.nixl.target import NixlService
from kvferry.transport.peer import Peer
from kvferry.transport.regions import VramRegionMap
from kvferry.transport.service import Service

_MAX_OWN_LANES = 3
"""So many peers can be staged with at once. A stalled one keeps its lane."""


class NixlAgent(TransferAgent):
    """`staging` says when to gather pieces into a plain buffer first: `auto` where it is faster."""

    backend = "nixl"

    def __init__(
        self,
        name: str,
        *,
        key: bytes | None = None,
        address: Address | None = None,
        timeout_s: float = 10.0,
        staging: Literal["auto", "always", "never"] = "auto",
    ) -> None:
        self._nixl = Nixl(loopback_only=(address or Address()).is_loopback)
        self._staging = staging
        super().__init__(name, key=key, address=address, timeout_s=timeout_s)
        self._lanes = Lanes(self._registry, _MAX_OWN_LANES)
        self._service.changed(self._registry.geometry)

    def close(self) -> None:
        super().close()
        self._lanes.close()
        self._nixl.close()

    def _listen(self) -> socket.socket:
        port = self._address.data_port
        return self._address.listen(port + 1 if port else 0)

    def _make_service(self) -> Service:
        return NixlService(self._home, self._nixl)

    def _make_peer(self, name: str, card: Card, regions: VramRegionMap) -> Peer:
        return NixlPeer(self._home, name, card, regions, self._nixl, self._lanes, self._staging)
