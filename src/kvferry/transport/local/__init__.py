"""The agent for peers on one host: it maps their memory, and copies with one kernel launch."""

import secrets
import socket

from kvferry.transport.agent import TransferAgent
from kvferry.transport.local.borrower import LocalPeer
from kvferry.transport.local.lender import LocalService
from kvferry.transport.messages import Card
from kvferry.transport.peer import Peer
from kvferry.transport.regions import VramRegionMap
from kvferry.transport.service import Service


class LocalAgent(TransferAgent):
    backend = "local"

    def _listen(self) -> socket.socket:
        # An abstract name leaves no file behind, however the process ends.
        name = f"\0kvferry-{secrets.token_hex(12)}"
        return socket.create_server(name, family=socket.AF_UNIX, backlog=512)

    def _make_service(self) -> Service:
        return LocalService(self._home)

    def _make_peer(self, name: str, card: Card, regions: VramRegionMap) -> Peer:
        return LocalPeer(self._home, name, card, regions)
